"""The other columns that belong to a question: those that join the prompt, and those that a warning names."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from rlreason.data.read.columns import CHOICES, CHOSEN_ANSWERS, lookup
from rlreason.data.read.files import Row, column_key, is_blank

SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")
BARE_QUESTIONS = ("problem", "question.stem", "question", "query", "question_stem", "instruction", "input")
_PASSAGES = ("instruction", "background", "context", "passage", "article", "paragraph", "story", "body")
# These may as well give the answer away, or need words around them, so only the user can place them.
_DOUBTFUL = re.compile(
    "|".join([*SYSTEM_PROMPTS, *CHOICES])
    + rf"|(?:{'|'.join(_PASSAGES)}|input|hint|table|premise|hypothesis|fact|evidence|support|document|sentence|rule"
    r"|schema|starter_code|candidate|distractor|incorrect_answer|wrong_answer|ending|mc\d_target|target_score)s?_?\d?"
    r"|(?:option|choice)_?[a-j\d]|answer_?[a-e]|sol\d"
)
_PICTURE = re.compile(r"(?:image|img|picture|figure|diagram|decoded_image)s?(?:_?\d|_path|_file|_url)?")
# Words in the names of columns that hold solutions, tests or notes about a row, or that a chat template is given.
_ASIDE = re.compile(
    r"answer|solution|rationale|expla[in]|reason|thought|think|trace|trajector|generation|completion|response|reply"
    r"|output|proof|analysis|chosen|rejected|reference|truth|rubric|test|verif|message|conversation|concat"
    r"|source|title|topic|subject|categor|domain|skill|licen[cs]e|canary|comment|note|feedback|formula|equation|tools"
    r"|(?:^|_)(?:cot|exp|steps?|code|program|id|url|type|tags?|meta|metadata|original|raw|lecture)(?:_|$)"
)


def may_be_among(keys: tuple[str, ...], prompt_name: str) -> bool:
    """Whether a column besides the prompt's has a name that belongs to a question."""
    return any(
        _DOUBTFUL.fullmatch(name) or _PICTURE.fullmatch(name) for name in map(column_key, keys) if name != prompt_name
    )


def with_passages(question: str, name: str, row: Row, placed: Collection[str]) -> str:
    """The question after the passages that it is about and, in Alpaca's layout, before its input."""
    for other in (*reversed(_PASSAGES), *(["input"] if name == "instruction" else [])):
        if other != name and other not in placed and (found := lookup(row, (other,))):
            text = _text(found[1]).strip()
            if text and not _holds(question, text):
                question = f"{question.rstrip()}\n\n{text}" if other == "input" else f"{text}\n\n{question}"
    return question


def left_out(row: Row, shown: str, placed: Collection[str], by_content: bool) -> Iterator[str]:
    """The columns that seem to belong to the question, by name or by holding sentences, and are not in `shown`."""
    for key, name, by_name in _suspects(tuple(row)):
        if name not in placed and (by_name or by_content) and not is_blank(value := row[key]):
            text = _text(value)
            if (by_name or _is_prose(text)) and not (text and _holds(shown, text)):
                yield key


def unused_pictures(row: Row) -> list[str]:
    return [key for key in _picture_columns(tuple(row)) if not is_blank(row[key])]


@functools.lru_cache(maxsize=256)
def _picture_columns(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if _PICTURE.fullmatch(column_key(key))]


@functools.lru_cache(maxsize=256)
def _suspects(keys: tuple[str, ...]) -> list[tuple[str, str, bool]]:
    named = ((key, column_key(key), bool(_DOUBTFUL.fullmatch(column_key(key)))) for key in keys)
    return [each for each in named if each[2] or not (_ASIDE.search(each[1]) or each[1] in CHOSEN_ANSWERS)]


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


def _is_prose(text: str) -> bool:
    words = len(re.findall(r"[^\W\d_]{2,}\s", text[:1000])) + len(re.findall("[\u4e00-\u9fff]", text[:1000])) // 2
    return words >= 8 or (words >= 2 and text.rstrip().endswith((".", "?", ":", "\u3002")))
