"""The other columns that belong to a question: those that join the prompt, and those that a warning names."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from rlreason.data.read.columns import CHOICES, CHOSEN_ANSWERS, CONVERSATIONS, PROMPTS, lookup
from rlreason.data.read.files import Row, column_key, is_blank
from rlreason.data.read.prompts import whole_text
from rlreason.problem import Problem

SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")
_BARE_QUESTIONS = ("problem", "question.stem", "question", "query", "question_stem", "instruction", "input")
PASSAGES = ("instruction", "background", "context", "passage", "article", "paragraph", "story", "body")
_USUAL_PARTS = {*PROMPTS, *PASSAGES, *SYSTEM_PROMPTS, *CHOICES, "hint", "table", "starter_code"}
_PICTURE_WORDS = {"image", "img", "picture", "figure", "diagram"}
_NEVER_SHOWN = {*CHOSEN_ANSWERS, *CONVERSATIONS, "extra_info", "entry_point"}
# A column with one of these words in its name describes the row, or holds a solution or tests.
_LABEL_WORDS = {
    *("id", "idx", "index", "uuid", "url", "source", "split", "title", "year", "license", "language", "metadata"),
    *("type", "tag", "level", "difficulty", "subject", "subfield", "topic", "category", "domain", "skill"),
    *("ability", "modality", "unit", "solution", "rationale", "explanation", "reasoning", "cot", "output"),
    *("generation", "completion", "response", "reward", "test", "tool", "kwarg"),
}


class Candidate(NamedTuple):
    """A column that may belong to the question."""

    key: str  # as the row spells it
    name: str  # normalised
    is_usual_part: bool  # its name is one that parts of a question usually have


def add_context(problem: Problem, prompt_name: str, in_template: Collection[str]) -> None:
    """Add the row's passages and system prompt to the problem, except those that the template shows."""
    if isinstance(problem.prompt, str) and prompt_name in _BARE_QUESTIONS:
        problem.prompt = _with_passages(problem.prompt, prompt_name, problem.columns, in_template)
    system = lookup(problem.columns, SYSTEM_PROMPTS)
    if not system or system.name in in_template or problem.messages[0]["role"] == "system":
        return
    if isinstance(system.value, str) and system.value.strip():
        problem.system_prompt = system.value


def _with_passages(question: str, prompt_name: str, row: Row, in_template: Collection[str]) -> str:
    """Put the question after the passages that it is about and, in Alpaca's layout, before its input."""

    def missing_text(name: str) -> str:
        cell = lookup(row, (name,))
        if not cell or name == prompt_name or name in in_template:
            return ""
        text = _text(cell.value).strip()
        return "" if _holds(question, text) else text

    for name in reversed(PASSAGES):
        passage = missing_text(name)
        if passage:
            question = f"{passage}\n\n{question}"
    given_input = missing_text("input") if prompt_name == "instruction" else ""
    return f"{question.rstrip()}\n\n{given_input}" if given_input else question


def columns_not_shown(problem: Problem, used: Collection[str], prompt_is_whole: bool) -> Iterator[str]:
    """Yield the filled columns that may belong to the question, and are neither `used` nor in the prompt."""
    for column in candidates(tuple(problem.columns)):
        if column.name in used or (prompt_is_whole and not column.is_usual_part):
            continue
        value = problem.columns[column.key]
        if is_blank(value) or (isinstance(value, int | float) and not column.is_usual_part):
            continue
        text = _text(value)
        if not text or not _holds(whole_text(problem.messages), text):
            yield column.key


@functools.lru_cache(maxsize=256)
def candidates(keys: tuple[str, ...]) -> list[Candidate]:
    """Return every column that is not known, by its name, to be a label or an answer."""
    found = []
    for key in keys:
        name = column_key(key)
        stem = re.sub(r"s?_?\d*$", "", name)  # "hints" and "hint_2" are hints
        words = {word.removesuffix("s") for word in stem.split("_")}
        is_usual_part = name in _USUAL_PARTS or stem in _USUAL_PARTS or not words.isdisjoint(_PICTURE_WORDS)
        is_label = not is_usual_part and not words.isdisjoint(_LABEL_WORDS)
        if not is_label and name not in _NEVER_SHOWN:
            found.append(Candidate(key, name, is_usual_part))
    return found


def _text(value: Any) -> str:
    """Return the text of a cell that holds a text or a list of them, and otherwise nothing."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else ""


def _holds(text: str, part: str) -> bool:
    """Tell whether `part` is in `text`, whatever its spacing.

    A single word may be there by chance, so it counts only as a line of its own.
    """
    words = part.split()
    if len(words) < 2 and len(part) < 40:
        return part.strip() in map(str.strip, text.splitlines())
    return part in text or "".join(words) in "".join(text.split())
