"""A cell as a gold answer, and telling a worked solution from the beginning of a reply."""

import re
from collections.abc import Iterable
from typing import Any

from rlreason.data.read.columns import spelling
from rlreason.data.read.files import is_blank
from rlreason.rewards.answers import last_boxed

_STATES_ANSWER = re.compile(r"(?:answer(?: is\b|\**:)|<answer>)[\s:*$\\({]*+(?!boxed)[\w-]", re.IGNORECASE)
_FINISHED = re.compile(r"(?:(?<!\.)[.!\u3002]|[\d$)\]}]|```|</\w+>)[*\"']{0,3}\n*\Z")
_ANNOUNCES = re.compile(r"\D{0,60}\b(?:let me|let's|let us|I will|I'll|step by step)\b\D{0,80}", re.IGNORECASE)


def read_gold(value: Any) -> str:
    """Empty if the cell holds no answer."""
    if isinstance(value, dict) and "target" in value:
        value = value["target"]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = "" if is_blank(value) else spelling(value).strip()
    marked = marked_answer(text)
    return text if marked is None else marked


def marked_answer(solution: str) -> str | None:
    """The final answer of a worked solution: what follows #### on its last line, or else its last box."""
    _, mark, tail = solution.rstrip().rpartition("####")
    if mark and "\n" in tail.strip():  # a Markdown heading
        mark = ""
    text = tail if mark else solution
    if "\\" in text and (boxed := last_boxed(text)) is not None:
        return boxed.strip()
    return tail.strip() if mark else None


def is_beginning(reply: str, golds: Iterable[str]) -> bool:
    """Whether an assistant's turn only begins a reply. In doubt it is a solution, which the model must not see."""
    if marked_answer(reply) or _STATES_ANSWER.search(reply) or any(mentions(reply, gold) for gold in golds):
        return False
    return not _FINISHED.search(reply) or bool(_ANNOUNCES.fullmatch(reply))


def mentions(text: str, answer: str) -> bool:
    if len(answer) > 1:  # "a" is a word, and "A" an option
        text, answer = text.casefold(), answer.casefold()
    return answer in text and bool(re.search(rf"(?<!\w)(?<!\d\.){re.escape(answer)}(?!\w|\.\d)", text))
