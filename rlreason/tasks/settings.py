"""Checking a user's level and options against a task's own."""

from collections.abc import Mapping
from typing import Any

from rlreason.errors import RLReasonError, suggestion

MAX_SETTING = 1000


def choose_level(task: str, level: Any, levels: Mapping[str, Any]) -> str:
    for known in levels:
        if known.casefold() == str(level).casefold():
            return known
    raise RLReasonError(f"{task} has no level '{level}'. {suggestion(str(level), levels)}")


def check_names(task: str, options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in options:
        if name not in known:
            advice = suggestion(name, [*known, "size", "seed"])
            raise RLReasonError(f"{task} has no option '{name}'. {advice}")


def like(task: str, name: str, given: Any, default: Any) -> Any:
    """A built-in task's option in the form of its default: a count, a share, or a range of counts or factors."""
    if isinstance(default, tuple):
        ends = tuple(given) if isinstance(given, list | tuple) else (given, given)
        kinds = (int, type(default[0]))
        if len(ends) == 2 and all(type(end) in kinds for end in ends) and 1 <= ends[0] <= ends[1] <= MAX_SETTING:
            return ends
        wanted = f"a number from 1 to {MAX_SETTING}, or a range like {list(default)}"
    elif isinstance(default, float):
        if type(given) in (int, float) and 0 <= given < 1:
            return given
        wanted = f"a share from 0 to below 1, like {default}"
    else:
        if type(given) is int and 1 <= given <= MAX_SETTING:
            return given
        wanted = f"a whole number from 1 to {MAX_SETTING}, like {default}"
    raise RLReasonError(f"{task} cannot take {name}={given!r}. Give {wanted}.")
