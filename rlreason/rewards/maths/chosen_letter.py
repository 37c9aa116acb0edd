"""Multiple choice: which one letter an answer chooses."""

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from rlreason.rewards.answers import LONGEST_MATHS, answer_key, plain_number, tidy
from rlreason.rewards.maths.notation import as_text, respell, squeezed
from rlreason.rewards.maths.units import hedges

_LEAD_IN = re.compile(r"(?i)(?:the\s+)?(?:correct\s+)?(?:(?:option|choice|answer)\b(?:\s+is\b)?\s*:?\s*)+")
_LETTERED = re.compile(
    r"(?:[(\[]\s*(?P<inside>[A-Za-z])\s*[)\]]|(?P<bare>[A-Za-z])(?![^\s.:)]))(?P<mark>\s*[.:)]|\s+-\s)?(?P<text>.*)"
)
_BRACKETED_LETTER = re.compile(r"\([A-E]\)(?!\W*- )")  # a dash may as well be a minus
_OTHER_LETTERS = re.compile(r"(?<![\w\\°])[A-J]+(?!\w)|(?<![\w\\])\(?[a-j]\)|^[a-j](?:\W+[a-j])*$")


class Choice(NamedTuple):
    letter: str
    text: str = ""  # what came with the letter, and must yet prove equal to that option's text


def chosen_option(answer: str, options: Sequence[str]) -> Choice | None:
    """Read a letter, a letter with some text, or the text of exactly one option."""
    if len(answer) > LONGEST_MATHS:
        return None
    letters = string.ascii_uppercase[: len(options)]
    options = options[:26]
    letter, text, _ = _parse_letter(answer)
    if letter and letter in letters and not text:
        return Choice(letter)
    if spelt_out := _options_spelt(answer, options):
        return Choice(letters[spelt_out[0]]) if len(spelt_out) == 1 else None
    if not letter or letter.upper() not in letters:
        return None
    letter = letter.upper()
    if named := _options_spelt(text, options) or _options_spelt(re.sub(r"^\((.*)\)$", r"\1", text), options):
        return Choice(letter) if letters.index(letter) in named else None
    return Choice(letter, text)


def labelled_choice(answer: str) -> Choice | None:
    """Read `C`, `(C)` or `C. 7` in a row without options. The text may name no second letter and may not hedge."""
    letter, text, is_label = _parse_letter(answer)
    if not letter or letter not in "ABCDEFGHIJ":
        return None
    if text and (not is_label or hedges(text) or _OTHER_LETTERS.search(text)):
        return None
    return Choice(letter, text)


def names_a_letter(answer: str, options: Sequence[str]) -> bool:
    return any(letter in string.ascii_uppercase[: len(options)] for letter in re.findall(r"\b[A-Z]\b", answer))


def without_letter(answer: str) -> str:
    """Return the 12 of `(C) 12`, for a question that lists options and has a value as its gold answer."""
    choice = labelled_choice(answer) if _BRACKETED_LETTER.search(answer[:20]) else None
    return choice.text if choice and choice.text[:1] not in "([" else answer


def _parse_letter(answer: str) -> tuple[str, str, bool]:
    """Return the leading letter, the text after it, and whether the letter is marked as its label. Empty if none."""
    text = respell(answer) if len(answer) <= LONGEST_MATHS else ""
    lead_in = _LEAD_IN.match(text)
    match = _LETTERED.fullmatch(text[lead_in.end() if lead_in else 0 :])
    if not match:
        return "", "", False
    text = tidy(match["text"])
    goes_on = re.match(r"[+*/^_=<>,;!]|\\(?:cdot|times)", text)  # as a formula does, and so may "A - 2"
    is_marked = match["inside"] or (match["mark"] and "-" not in match["mark"])
    return match["inside"] or match["bare"], text, bool(is_marked and not goes_on)


def _options_spelt(text: str, options: Sequence[str]) -> list[int]:
    """The options that have this text. Case is ignored only if none has it exactly."""
    if not text:
        return []
    spellings = [respell(tidy(spelling)[:LONGEST_MATHS]) for spelling in (text, *options)]
    for simplified in (squeezed, _value_or_text):
        wanted, *offered = map(simplified, spellings)
        if found := [index for index, option in enumerate(offered) if option == wanted]:
            return found
    return []


def _value_or_text(text: str) -> str:
    return as_text(text) if plain_number(text) is None else answer_key(text)
