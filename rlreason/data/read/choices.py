"""Multiple choice: which option a gold answer names, and the options under letters in the prompt."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase as LETTERS

from rlreason.data.read.columns import ANSWER_FORMS
from rlreason.data.read.options import Options, listed_options
from rlreason.errors import RLReasonError
from rlreason.rewards.answers import plain_number, tidy

_LETTER = re.compile(r"(?:option )?\(?([a-z])(?:\s?[).:]\s*(.*))?", re.IGNORECASE | re.DOTALL | re.ASCII)
_SEVERAL = re.compile(r"""[\["'(]*+[A-Z](?:(?:[\s,;"'()]|and)*+[A-Z])++[\]"')]*""")
_DECORATION = re.compile(r"\\(?:text[a-z]{0,2}|math[a-z]{2})(?![a-z])|[\s().:$*\\{}\[\]~]")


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
        if letter[2] and not (place < len(texts) and _bare(letter[2]) == _bare(texts[place])):  # "E. coli"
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


def order_shown(question: str, texts: Sequence[str]) -> list[int] | None:
    """The places of the options in the order in which the question lists them under letters, if it does."""
    bare, start = _bare(question), 0
    for letter, text in zip(LETTERS, texts, strict=False):
        start = bare.find(letter + _bare(text), start)
        if start < 0 or not re.search(rf"(?<![A-Za-z]){letter}[ *}}]{{0,2}}[-).:\]]", question):  # "ABC" has no label
            break
    else:
        return list(range(len(texts)))
    listed, given = list(map(_bare, listed_options(question))), list(map(_bare, texts))
    return [given.index(text) for text in listed] if sorted(listed) == sorted(given) else None


def with_options(question: str, texts: Sequence[str]) -> str:
    lines = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False))
    return f"{question.rstrip()}\n\n{lines}" if question.strip() else lines


def _bare(text: str) -> str:
    """The text without the spaces, brackets and type styles in which two listings of an option differ."""
    return _DECORATION.sub("", text)
