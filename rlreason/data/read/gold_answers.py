"""A cell as a gold answer, and the option that a gold answer names."""

import re
from collections.abc import Iterable
from string import ascii_uppercase as LETTERS
from typing import Any

from rlreason.data.read.columns import ANSWER_FORMS, spelling
from rlreason.data.read.files import is_blank
from rlreason.data.read.options import Options, undecorated
from rlreason.errors import RLReasonError
from rlreason.rewards.answers import last_boxed, plain_number, tidy

_LETTER = re.compile(r"(?:option )?\(?([a-z])(?:\s?[).:]\s*(.*))?", re.IGNORECASE | re.DOTALL | re.ASCII)
_SEVERAL = re.compile(r"""[\["'(]*+[A-Z](?:(?:[\s,;"'()]|and)*+[A-Z])++[\]"')]*""")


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


def place_of(gold: str, options: Options, form: str) -> int | None:
    """The place of the option that the gold answer names, if it is read in one of the `ANSWER_FORMS`."""
    texts, place = options.texts, -1
    if form == "text":
        for same in (str, lambda text: tidy(text).casefold(), lambda text: plain_number(text) or text):
            if (wanted := same(gold)) in (candidates := [same(text) for text in texts]):
                return candidates.index(wanted)
    elif form != "letter":
        is_numbered = any(map(str.isdigit, options.labels))  # then the data's own numbers hold, as its letters would
        if not is_numbered and (number := re.fullmatch(r"(\d{1,2})(?:\.0+)?", gold)):
            place = int(number[1]) - int(form[-1])
    elif gold in options.labels:
        place = options.labels.index(gold)
    elif letter := _LETTER.fullmatch(tidy(gold)):
        labels = options.labels if letter[1].upper() in options.labels else LETTERS
        place = labels.index(letter[1].upper())
        if letter[2] and not (place < len(texts) and undecorated(letter[2]) == undecorated(texts[place])):  # "E. coli"
            return None
    return place if 0 <= place < len(texts) else None


def choose_form(rows: Iterable[tuple[str, Options, str]]) -> str:
    """The form that fits most of a source's gold answers, each with its options and origin. One row cannot tell."""
    places: dict[str, list[int | None]] = {form: [] for form in ANSWER_FORMS}
    seen = []
    for gold, options, origin in rows:
        seen.append((gold, origin))
        for form, found in places.items():
            found.append(place_of(gold, options, form))
    misses = {form: found.count(None) for form, found in places.items()}
    best, *rivals = [form for form in ANSWER_FORMS if misses[form] == min(misses.values())]
    for index, (gold, origin) in enumerate(seen if rivals else []):
        readings = {form: place for form in (best, *rivals) if (place := places[form][index]) is not None}
        if len(set(readings.values())) > 1:
            meanings = " or ".join(f"option {LETTERS[place]} ({form})" for form, place in readings.items())
            raise RLReasonError(
                f"{origin}: the gold answer {gold!r:.40} may mean {meanings}, and no other row tells which; "
                f"set --data.answer_form {' or '.join(readings)}."
            )
    return best


def chosen_place(gold: str, options: Options, form: str) -> tuple[int, str] | None:
    """The place and the form that gave it. Letters and texts may be mixed in, but a stray number is not guessed at."""
    others = ["letter"] if form.startswith("index") and plain_number(gold) is not None else ["letter", "text"]
    found = ((place_of(gold, options, each), each) for each in (form, *others))
    return next(((place, each) for place, each in found if place is not None), None)


def names_several(gold: str, options: Options) -> bool:
    return bool(_SEVERAL.fullmatch(gold)) and set(re.findall("[A-Z]", gold)) <= set(LETTERS[: len(options.texts)])
