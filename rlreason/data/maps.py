"""Functions for `--data.map`. Those for one data set return any other row as it is."""

import json
import re
from typing import Any

from rlreason.data.read.files import Row
from rlreason.data.read.options import leading_labels, read_options


def skywork_or1(row: Row) -> Row:
    """Unwrap a ground truth that is a list of one answer, saved as JSON text."""
    holder = row.get("reward_model")
    truth = holder.get("ground_truth") if isinstance(holder, dict) else None
    if not isinstance(truth, str) or not truth.startswith('["'):
        return row
    try:
        [answer] = json.loads(truth)
    except (ValueError, RecursionError):
        return row
    return row | {"reward_model": row["reward_model"] | {"ground_truth": answer}}


def asdiv(row: Row) -> Row:
    """Drop the unit from an answer such as "9 (apples)"."""
    found = "solution_type" in row and re.fullmatch(r"(.*\d) \([A-Za-z][A-Za-z /]+\)\s*", str(row.get("answer")))
    return row | {"answer": found[1]} if found else row


def aqua(row: Row) -> Row:
    """Drop the first label of options that have two, such as "A)A)21"."""
    options = read_options(row.get("options"))
    return row | {"options": list(options.texts)} if options and leading_labels(options.texts) else row


def rows_in_array(document: dict[str, Any]) -> list[Row]:
    """Return the rows of a JSON file such as {"version": 1, "data": [row, ...]}."""
    arrays = [value for value in document.values() if value and isinstance(value, list)]
    if len(arrays) != 1:
        raise ValueError(f"the object holds {len(arrays)} arrays, and not one")
    return [row for row in arrays[0] if row is not None]


def rows_by_name(document: dict[str, Row]) -> list[Row]:
    """Return the rows of a JSON file such as {"first": row, "second": row}."""
    return list(document.values())


def rows_by_column(document: dict[str, dict[str, Any]]) -> list[Row]:
    """Return the rows of a JSON file that pandas wrote, such as {"question": {"0": cell, "1": cell}}."""
    indices = dict.fromkeys(index for cells in document.values() for index in cells)
    return [{name: cells.get(index) for name, cells in document.items()} for index in indices]
