"""Strict readers for the parts of a question. Each raises ValueError with a phrase that says what is wrong."""

import reprlib
from collections.abc import Mapping
from typing import Any

MAX_NUMBER = 10**12  # sums of these stay within the solver's 64 bits


def whole(value: Any) -> int:
    """A whole number that is not negative, which JSON keys and some files spell as text or as 5.0."""
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_NUMBER or value % 1:
        raise ValueError(f"{reprlib.repr(value)} is not a whole number from 0 to {MAX_NUMBER:,}")
    return int(value)


def wholes(values: Any) -> list[int]:
    if not isinstance(values, list | tuple):
        raise ValueError(f"{reprlib.repr(values)} is not a list")
    return [whole(value) for value in values]


def by_id(table: Any) -> dict[int, Any]:
    """A JSON object whose keys are ids, in their order. Parquet fills in the other rows' keys with nulls."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{reprlib.repr(table)} is not an object with ids as keys")
    return {whole(key): table[key] for key in sorted(table, key=whole) if table[key] is not None}


def numbered(values: Any) -> dict[str, Any]:
    """The JSON object that gives each value an id, counting from 0."""
    return {str(key): value for key, value in enumerate(values)}


def listed(values: Any) -> str:
    return ", ".join(map(str, values)) or "none"
