"""A cell as a gold answer, and the option that a gold answer names."""

import re
from collections.abc import Iterable
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from rlreason.data.read.columns import ANSWER_FORMS, spelling
from rlreason.data.read.files import is_blank
from rlreason.data.read.options import Options, undecorated
from rlreason.errors import RLReasonError
from rlreason.rewards.answers import last_boxed, plain_number, tidy

_LETTER = re.compile(r"(?:option )?\(?([a-z])(?:\s?[).:]\s*(.*))?", re.IGNORECASE | re.DOTALL | re.ASCII)
_SEVERAL = re.compile(r"""[\["'(]*+[A-Z](?:(?:[\s,;"'()]|and)*+[A-Z])++[\]"')]*""")


class ChosenOption(NamedTuple):
    place: int
    form: str  # the one of `ANSWER_FORMS` in which the gold answer names it


def read_gold(value: Any) -> str:
    """Return the gold answer in a cell, which is empty if there is none."""
    if isinstance(value, dict) and "target" in value:
        value = value["target"]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = "" if is_blank(value) else spelling(value).strip()
    marked = marked_answer(text)
    return text if marked is None else marked


def marked_answer(solution: str) -> str | None:
    """Return the final answer of a worked solution: what follows #### on its last line, or else its last box."""
    _, mark, tail = solution.rstrip().rpartition("####")
    is_marked = bool(mark) and "\n" not in tail.strip()  # on an earlier line it is a Markdown heading
    text = tail if is_marked else solution
    boxed = last_boxed(text) if "\\" in text else None
    if boxed is not None:
        return boxed.strip()
    return tail.strip() if is_marked else None


def option_index(gold: str, options: Options, form: str) -> int | None:
    """Return the place of the option that the gold answer names, if it is read in one of the `ANSWER_FORMS`."""
    if form == "text":
        place = _index_by_text(gold, options.texts)
    elif form == "letter":
        place = _index_by_letter(gold, options)
    else:
        place = _index_by_number(gold, options, first=int(form.removeprefix("index_from_")))
    return place if place is not None and 0 <= place < len(options.texts) else None


def _index_by_text(gold: str, texts: tuple[str, ...]) -> int | None:
    """Compare exactly, then without typesetting and case, then as numbers."""
    for normalise in (str, lambda text: tidy(text).casefold(), lambda text: plain_number(text) or text):
        candidates = [normalise(text) for text in texts]
        wanted = normalise(gold)
        if wanted in candidates:
            return candidates.index(wanted)
    return None


def _index_by_letter(gold: str, options: Options) -> int | None:
    if gold in options.labels:
        return options.labels.index(gold)
    match = _LETTER.fullmatch(tidy(gold))
    if not match:
        return None
    letter = match[1].upper()
    place = options.labels.index(letter) if letter in options.labels else LETTERS.index(letter)
    if place >= len(options.texts):
        return None
    if match[2] and undecorated(match[2]) != undecorated(options.texts[place]):  # "E. coli" is not option E
        return None
    return place


def _index_by_number(gold: str, options: Options, first: int) -> int | None:
    if any(map(str.isdigit, options.labels)):  # then the data's own numbers hold, as its letters would
        return None
    number = re.fullmatch(r"(\d{1,2})(?:\.0+)?", gold)
    return int(number[1]) - first if number else None


def choose_form(rows: Iterable[tuple[str, Options, str]]) -> str:
    """Return the form that fits most of a source's gold answers, each given with its options and its origin."""
    readings = []
    for gold, options, origin in rows:
        places = {form: option_index(gold, options, form) for form in ANSWER_FORMS}
        readings.append((gold, origin, {form: place for form, place in places.items() if place is not None}))
    fits = {form: sum(form in found for _, _, found in readings) for form in ANSWER_FORMS}
    best_forms = [form for form in ANSWER_FORMS if fits[form] == max(fits.values())]
    for gold, origin, found in readings:
        rivals = {form: found[form] for form in best_forms if form in found}
        if len(set(rivals.values())) > 1:
            meanings = " or ".join(f"option {LETTERS[place]} ({form})" for form, place in rivals.items())
            raise RLReasonError(
                f"{origin}: the gold answer {gold!r:.40} may mean {meanings}, and no other row tells which; "
                f"set --data.answer_form {' or '.join(rivals)}."
            )
    return best_forms[0]


def chosen_option(gold: str, options: Options, form: str) -> ChosenOption | None:
    """Read a gold answer in the source's form, or else as a letter or a text. Among indices, a number is no text."""
    forms = [form, "letter"]
    if not form.startswith("index") or plain_number(gold) is None:
        forms.append("text")
    for each in forms:
        place = option_index(gold, options, each)
        if place is not None:
            return ChosenOption(place, each)
    return None


def names_several(gold: str, options: Options) -> bool:
    """Tell whether the gold answer is a list of the options' letters, such as "A, C"."""
    letters = set(re.findall("[A-Z]", gold))
    return bool(_SEVERAL.fullmatch(gold)) and letters <= set(LETTERS[: len(options.texts)])
