"""The other columns that belong to a question: those that join the prompt, and those that a warning names."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from rlreason.data.read.columns import CHOICES, CHOSEN_ANSWERS, CONVERSATIONS, PROMPTS, lookup
from rlreason.data.read.files import Row, column_key, is_blank
from rlreason.data.read.prompts import whole_text
from rlreason.problem import Problem

SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")
BARE_QUESTIONS = ("problem", "question.stem", "question", "query", "question_stem", "instruction", "input")
PASSAGES = ("instruction", "background", "context", "passage", "article", "paragraph", "story", "body")
# These may as well give the answer away, or need words around them, so only the user can place them.
_PARTS = {*PROMPTS, *PASSAGES, *SYSTEM_PROMPTS, *CHOICES, "hint", "table", "starter_code"}
_PICTURE_WORDS = {"image", "img", "picture", "figure", "diagram"}
# A column with one of these words in its name describes the row, or holds a solution or tests.
_LABEL_WORDS = {
    *("id", "idx", "index", "uuid", "url", "source", "split", "title", "year", "license", "language", "metadata"),
    *("type", "tag", "level", "difficulty", "subject", "subfield", "topic", "category", "domain", "skill"),
    *("ability", "modality", "unit", "solution", "rationale", "explanation", "reasoning", "cot", "output"),
    *("generation", "completion", "response", "reward", "test", "tool", "kwarg"),
}


def with_passages(question: str, name: str, row: Row, placed: Collection[str]) -> str:
    """The question after the passages that it is about and, in Alpaca's layout, before its input."""
    for other in (*reversed(PASSAGES), *(["input"] if name == "instruction" else [])):
        if other != name and other not in placed and (found := lookup(row, (other,))):
            text = _text(found[1]).strip()
            if text and not _holds(question, text):
                question = f"{question.rstrip()}\n\n{text}" if other == "input" else f"{text}\n\n{question}"
    return question


def left_out(problem: Problem, placed: Collection[str], is_whole: bool) -> Iterator[str]:
    """The filled columns that may belong to the question, and are neither `placed` nor in the prompt."""
    for key, name, is_part in suspects(tuple(problem.columns)):
        if name in placed or (is_whole and not is_part):
            continue
        value = problem.columns[key]
        if is_blank(value) or (isinstance(value, int | float) and not is_part):
            continue
        if not (_text(value) and _holds(whole_text(problem.messages), _text(value))):
            yield key


@functools.lru_cache(maxsize=256)
def suspects(keys: tuple[str, ...]) -> list[tuple[str, str, bool]]:
    """Each column that is no label, with its folded name, and whether that is a usual name for a question's part."""
    found = []
    for key in keys:
        name = column_key(key)
        stem = re.sub(r"s?_?\d*$", "", name)
        words = {word.removesuffix("s") for word in stem.split("_")}
        is_part = name in _PARTS or stem in _PARTS or not words.isdisjoint(_PICTURE_WORDS)
        is_label = not words.isdisjoint(_LABEL_WORDS)
        if (is_part or not is_label) and name not in (*CHOSEN_ANSWERS, *CONVERSATIONS, "extra_info", "entry_point"):
            found.append((key, name, is_part))
    return found


def _text(value: Any) -> str:
    """Empty unless the cell holds a text or a list of them."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else ""


def _holds(text: str, part: str) -> bool:
    """Spacing does not matter. A single word may be in the text by chance, so it counts only as a line of its own."""
    words = part.split()
    if len(words) < 2 and len(part) < 40:
        return part.strip() in map(str.strip, text.splitlines())
    return part in text or "".join(words) in "".join(text.split())
