"""Reading a model's answer. Patterns decide what is an answer; the text is never evaluated."""

import re
from collections import deque

MAX_ANSWER_CHARACTERS = 20_000

_MARKER = re.compile(r"answer[* ]{0,3}:", re.IGNORECASE)
_OPENING = re.compile(r"(?:```[a-z]*\n|[\s*`$])*+")
_CLOSING = " \t\r\n*`$."


def _list_of(item: str) -> str:
    items = rf"\s*+(?:{item}\s*+(?:,\s*+{item}\s*+)*+,?\s*+)?"
    return rf"(?:\[{items}\]|\({items}\))"


_ID = "(?:0|[1-9][0-9]{0,8})"
_IDS = re.compile(_list_of(_ID))
_ROWS = re.compile(_list_of(_IDS.pattern))


def after_marker(completion: str) -> str:
    """All that follows the last `Answer:`; empty if there is none."""
    last = deque(_MARKER.finditer(completion), maxlen=1)
    return completion[last[0].end() :] if last else ""


def split_answer(completion: str) -> tuple[str, str]:
    """The final answer without its Markdown and full stop, and the remarks on later lines.

    The answer runs to the end of the first line on which its square brackets are closed.
    """
    tail = after_marker(completion)[: MAX_ANSWER_CHARACTERS + 1]
    lines = _OPENING.sub("", tail, count=1).splitlines()
    depth = 0
    for count, line in enumerate(lines, start=1):
        depth += line.count("[") - line.count("]")
        if depth <= 0:
            answer = " ".join(lines[:count]).rstrip(_CLOSING)
            if answer.startswith("\\boxed{"):
                answer = answer.removeprefix("\\boxed{").removesuffix("}").strip()
            return answer, "\n".join(lines[count:]).strip(_CLOSING)
    return "", ""


def parse_ids(text: str) -> list[int] | None:
    """A list such as `[0, 2, 1]`."""
    return _numbers(text) if _IDS.fullmatch(text) else None


def parse_rows(text: str) -> list[list[int]] | None:
    """A list of lists, such as `[[0, 3], [1, 2]]` or `[(0, 1, 540)]`."""
    return [_numbers(row) for row in _IDS.findall(text[1:-1])] if _ROWS.fullmatch(text) else None


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", text)]
