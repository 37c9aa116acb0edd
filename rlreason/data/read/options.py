"""The options of a multiple-choice row, in the layouts that data sets give them."""

import contextlib
import functools
import itertools
import json
import re
from ast import literal_eval
from collections.abc import Sequence
from string import ascii_lowercase
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from rlreason.data.read.columns import keys_by_fold, lookup, spelling
from rlreason.data.read.files import is_blank

_NUMBERS = [str(number) for number in range(1, len(LETTERS) + 1)]
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_LABEL = re.compile(r"(?:\(([A-Za-z]|\d+)\)|([A-Za-z]) ?[).:]|(\d+)(?:\)|[.:] ))\s*")
_IN_A_QUESTION = [  # the surest first
    re.compile(r"^[ \t*-]*+\(?([A-Z])[).:]\**", re.MULTILINE),
    re.compile(r"(?<!\S)\(([A-Z])\)"),
    re.compile(r"(?<!\S)(?:(?<=[?:.!] )|(?!A))([A-Z])[).:]"),  # "from A. Then B." lists nothing
]
_IN_A_CELL = [  # the first label opens the cell
    re.compile(r"(?:\A|(?<=[\s,;|])(?!\(?A))\(?([A-Z]) ?[).:]"),
    re.compile(r"(?:\A|(?<=[\s,;|])(?!\(?a))\(?([a-z]) ?[).:]"),
]
_DECORATION = re.compile(r"\\(?:text[a-z]{0,2}|math[a-z]{2})(?![a-z])|[\s().:$*\\{}\[\]~]")


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # what the data calls them, if it does


def read_options(cell: Any) -> Options | None:
    """None unless the cell holds two options or more."""
    if isinstance(cell, str):
        cell = _split(cell.strip())
    labels: Any = []
    if isinstance(cell, dict) and (texts := lookup(cell, ("text",))):
        cell, labels = texts[1], (lookup(cell, ("label",)) or ("", []))[1]
    elif isinstance(cell, dict) and all(len(key) == 1 for key in cell):
        labels, cell = list(cell), list(cell.values())
    elif isinstance(cell, list) and all(lookup(item, ("text", "value")) for item in cell):
        labels = [found[1] for item in cell if (found := lookup(item, ("label", "key")))]
        cell = [found[1] for item in cell if (found := lookup(item, ("text", "value")))]
    if not isinstance(cell, list) or any(isinstance(item, list | dict | bytes) for item in cell):
        return None
    items = ["" if is_blank(item) else spelling(item).strip() for item in cell]
    labels = [str(label).strip().upper() for label in labels] if isinstance(labels, list) else []
    if len(labels) != len(items):
        labels = []
    elif sorted(labels) == list(LETTERS[: len(labels)]):
        labels, items = sorted(labels), [item for _, item in sorted(zip(labels, items, strict=True))]
    while items and not items[-1]:  # a table has as many columns as its longest row needs
        items.pop()
    if len(items) < 2:
        return None
    if own := own_labels(items):
        labels, items = labels or own, [_LABEL.sub("", item, count=1) for item in items]
    return Options(tuple(items), tuple(labels[: len(items)]))


def own_labels(items: Sequence[str]) -> list[str]:
    """The labels with which all the items begin, as in "A)21"."""
    labels = ["".join(found.groups("")).upper() if (found := _LABEL.match(item)) else "" for item in items]
    return labels if labels in (list(LETTERS[: len(items)]), _NUMBERS[: len(items)]) else []


def _split(text: str) -> Any:
    """Options that were saved as one text: JSON, a printed list, "a) 3, b) 4", or one to a line or between bars."""
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
        with contextlib.suppress(ValueError, SyntaxError):  # NumPy prints no commas, so each item is read by itself
            if re.fullmatch(r"\[[\s,]*\]", _QUOTED.sub("", text)):
                return [literal_eval(quoted) for quoted in _QUOTED.findall(text)]
        return None
    items = [item.strip() for item in text.split("\n" if "\n" in text else "|") if item.strip()]
    if "\n" in text or (len(items) > 1 and own_labels(items)):
        return items
    return [option.removesuffix(" |") for option in listed_options(text, _IN_A_CELL)] or items


@functools.lru_cache(maxsize=256)
def option_columns(keys: tuple[str, ...]) -> list[str]:
    """The keys of a row that has a column for each option, such as A to D, or option_1 and option_2."""
    by_fold = keys_by_fold(keys)
    for prefix in ("option_", "option", "choice_", "choice", "op", ""):
        for suffixes in [ascii_lowercase] if prefix in ("op", "") else [ascii_lowercase, ["0", *_NUMBERS], _NUMBERS]:
            names = list(itertools.takewhile(by_fold.__contains__, (prefix + suffix for suffix in suffixes)))
            if len(names) > 1:
                return [by_fold[name] for name in names]
    return []


def listed_options(question: str, listings: Sequence[re.Pattern[str]] = _IN_A_QUESTION) -> tuple[str, ...]:
    """The options that a question itself lists under letters. Of several lists the last counts, as examples precede."""
    for listing in listings:
        runs: list[list[re.Match[str]]] = [[]]
        for label in listing.finditer(question):
            if label[1] in "Aa":
                runs.append([label])
            elif LETTERS.index(label[1].upper()) == len(runs[-1]):
                runs[-1].append(label)
        if run := next((run for run in reversed(runs) if len(run) > 1), None):
            texts = [question[label.end() : following.start()] for label, following in itertools.pairwise(run)]
            texts.append(question[run[-1].end() :].strip().partition("\n")[0])
            if all(stripped := tuple(text.strip().rstrip(" ,;") for text in texts)):
                return stripped
    return ()


def order_shown(question: str, texts: Sequence[str]) -> list[int] | None:
    """The places of the options in the order in which the question lists them under letters, if it does."""
    bare, start = undecorated(question), 0
    for letter, text in zip(LETTERS, texts, strict=False):
        start = bare.find(letter + undecorated(text), start)
        if start < 0 or not re.search(rf"(?<![A-Za-z]){letter}[ *}}]{{0,2}}[-).:\]]", question):  # "ABC" has no label
            break
    else:
        return list(range(len(texts)))
    listed, given = list(map(undecorated, listed_options(question))), list(map(undecorated, texts))
    return [given.index(text) for text in listed] if sorted(listed) == sorted(given) else None


def with_options(question: str, texts: Sequence[str]) -> str:
    lines = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False))
    return f"{question.rstrip()}\n\n{lines}" if question.strip() else lines


def undecorated(text: str) -> str:
    """The text without the spaces, brackets and type styles in which two listings of an option differ."""
    return _DECORATION.sub("", text)
