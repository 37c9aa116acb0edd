"""The form of a respelt answer: its lists, brackets and relations, down to single values."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from rlreason.rewards.answers import closing, outside_brackets
from rlreason.rewards.maths.notation import is_word, squeezed, words
from rlreason.rewards.maths.units import hedges, split_unit

LISTS = (";", "or", "and", ",", "±", "set")  # the kinds of group whose order does not count

_SEPARATORS = {
    ";": ";",
    "or": r"(?:,\s*)?(?:(?<![a-zA-Z\\])(?i:or)(?![a-zA-Z])|或)",
    "and": r"(?:,\s*)?(?<![a-zA-Z\\])(?i:and)(?![a-zA-Z])",
    ",": ",",
}
_GREEK = "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi|omega|ell"
_NAME = re.compile(
    r"(?:m?\\(?:angle|triangle|Delta|max|min)\s*)?"
    r"(?:[A-Z]{1,4}|[a-zα-ω]|\\det|\\(?:overline|vec|bar|hat)\{\w+\}|\\(?i:(?:var)?(?:" + _GREEK + ")))"
    r"(?:_(?:\w|\{[^{}]*\}))?(?:\^\{-1\}|'+)?(?:\(-?[^()+-]*\))?"
)
_MATRIX = re.compile(r"(-?[^+&-]*?)\s*\\begin\{[pb]?matrix\}((?:(?!\\begin).)*)\\end\{[pb]?matrix\}")
_SET_BUILDER = re.compile(r"\s*([a-zA-Z])\s*(?:∈\s*\\mathbb\{R\}\s*)?[|:](.*\1.*)")
_LABELLED = re.compile(r"([a-zA-Z][a-zA-Z\s]{2,}):([^:]*\d[^:]*)")
_BOUND = re.compile(r"(?i)\b(?:than|at\s+(?:least|most))$")
_MOST_SIGNS = 3  # each ± doubles the values


@dataclass(frozen=True)
class Term:
    text: str
    value: str
    unit: str


@dataclass(frozen=True)
class Bracketed:
    kind: str  # one of LISTS, a pair of brackets such as "[)", "∪", "∖", "matrix" or "row"
    items: tuple[Form, ...]


@dataclass(frozen=True)
class Chain:
    """Such as `x = 4` or `1 < x ≤ 2`. One that falls, such as `2 ≥ x > 1`, is turned round."""

    signs: str
    items: tuple[Form, ...]


Form = Term | Bracketed | Chain


def read(text: str) -> Form:
    text = text.strip()
    for kind, separator in _SEPARATORS.items():
        if len(parts := _split(text, separator)[::2]) > 1:
            return Bracketed(kind, tuple(item for part in parts for item in _members(read(part), kind)))
    if text.startswith(r"\{") and text.endswith(r"\}") and closing(text, 1) == len(text) - 1:
        if builder := _SET_BUILDER.fullmatch(text[2:-2]):
            return read(builder[2])
        inside = read(text[2:-2])
        return Bracketed(
            "set", inside.items if isinstance(inside, Bracketed) and inside.kind in LISTS[:-1] else (inside,)
        )
    if 0 < text.count("±") + text.count("∓") <= _MOST_SIGNS and r"\{" not in text:
        return Bracketed("±", tuple(map(read, _with_each_sign(text))))
    if len(parts := _split(text.removeprefix("≈"), "[=<>≤≥≠≈∈]")) > 1:
        return _chain("".join(parts[1::2]).replace("∈", "="), tuple(map(read, parts[::2])))
    if (labelled := _LABELLED.fullmatch(text)) and words(labelled[1]) and is_name(label := read(labelled[1])):
        return Chain("=", (label, read(labelled[2])))
    for kind in "∪∖":
        if len(parts := _split(text, kind)[::2]) > 1:
            return Bracketed(kind, tuple(map(read, parts)))
    if text.startswith(("(", "[", "{")) and closing(text, 0) == len(text) - 1:
        brackets, parts = text[0] + text[-1], _split(text[1:-1], "[,;]")[::2]
        if brackets == "{}" or (brackets == "()" and len(parts) == 1):
            return read(text[1:-1])
        if len(parts) > 1:
            return Bracketed("()" if brackets == "[]" and len(parts) > 2 else brackets, tuple(map(read, parts)))
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(*matrix.groups())
    return Term(squeezed(text), *split_unit(text.removeprefix("≈").strip()))


def is_name(form: Form) -> bool:
    """Whether it only names what follows an equals sign, as `x_1`, `AB`, `f(2)` and `Area` do."""
    if not isinstance(form, Term) or form.unit:
        return False
    parts = form.value.split()
    is_phrase = all(part.isalpha() and is_word(part) for part in parts)
    is_phrase = is_phrase and not (hedges(form.value) or _BOUND.search(form.value))
    return bool(parts) and (is_phrase or bool(_NAME.fullmatch("".join(parts))))


def unknowns(form: Form) -> list[str]:
    """The names in a list such as `x = 1, y = 2`, where each value belongs to another unknown; else none."""
    items = form.items if isinstance(form, Bracketed) and form.kind in LISTS else ()
    firsts = [item.items[0] for item in items if isinstance(item, Chain) and item.signs[0] in "=≈"]
    names = [first.text for first in firsts if isinstance(first, Term) and is_name(first)]
    return names if len(set(names)) == len(items) > 1 else []


def terms(form: Form) -> list[Term]:
    return [form] if isinstance(form, Term) else [term for item in form.items for term in terms(item)]


def _split(text: str, separator: str) -> list[str]:
    """The parts, and the separators between them, that lie outside all brackets."""
    parts, start = [], 0
    for match in outside_brackets(text, rf"(?P<open>[(\[{{]|\\begin)|(?P<close>[)\]}}]|\\end)|{separator}"):
        if not match.lastgroup:
            parts += [text[start : match.start()], match[0]]
            start = match.end()
    return [*parts, text[start:]]


def _members(part: Form, joined_by: str) -> tuple[Form, ...]:
    """`1, 2 or ±3` is one list, but `x = 1, y = 2 or x = 2, y = 1` is a list of two."""
    if not isinstance(part, Bracketed):
        return (part,)
    goes_on = part.kind == "," and (joined_by == "and" or (joined_by == "or" and not unknowns(part)))
    return part.items if goes_on or part.kind == "±" else (part,)


def _with_each_sign(text: str) -> list[str]:
    if "∓" in text:  # which ties the signs together
        return [text.translate(str.maketrans("±∓", signs)) for signs in ("+-", "-+")]
    first, *others = text.split("±")
    choices = itertools.product("+-", repeat=len(others))
    return [first + "".join(sign + part for sign, part in zip(signs, others, strict=True)) for signs in choices]


def _chain(signs: str, items: tuple[Form, ...]) -> Form:
    if set(signs) <= set(">≥"):
        return Chain(signs[::-1].translate(str.maketrans(">≥", "<≤")), items[::-1])
    match signs, items:
        case "=", (Bracketed("()", names), Bracketed("()", values)) if len(names) == len(values) and all(
            map(is_name, names)
        ):
            return Bracketed("and", tuple(Chain("=", pair) for pair in zip(names, values, strict=True)))
    return Chain(signs, items)


def _matrix(factor: str, body: str) -> Bracketed:
    """A column is a vector, like `(1, 2)`."""
    factor = re.sub(r"\\(?:cdot|times)$", "", "-1" if factor == "-" else factor)
    rows = [
        tuple(read(rf"({factor})\cdot({entry})" if factor else entry) for entry in row.split("&"))
        for row in body.strip().removesuffix(r"\\").split(r"\\")
    ]
    if all(len(row) == 1 for row in rows):
        return Bracketed("()", tuple(row[0] for row in rows))
    return Bracketed("matrix", tuple(Bracketed("row", row) for row in rows))
