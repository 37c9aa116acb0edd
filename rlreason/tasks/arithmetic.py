"""Sums of two numbers: a task that a very small model learns in minutes."""

from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

from rlreason.errors import RLReasonError
from rlreason.problem import Problem
from rlreason.tasks.sequences import LazyProblems
from rlreason.tasks.settings import check_names

DEFAULTS = {"low": 2, "high": 39}
MAX_OPERANDS = 1000  # every pair is listed
VAL_SIZE = 200


def arithmetic_problems(
    split: str, level: str | None, size: int | None, seed: int, options: dict[str, Any]
) -> Sequence[Problem]:
    if level is not None:
        raise RLReasonError(f"arithmetic has no levels, so not '{level}'. Set its options low and high instead.")
    check_names("arithmetic", options, DEFAULTS)
    pairs = _operand_pairs(split, **DEFAULTS | options)
    Random(seed).shuffle(pairs)
    if size is not None and size > len(pairs):
        raise RLReasonError(f"arithmetic has {len(pairs)} {split} problems, not {size}. Lower size or raise high.")
    pairs = pairs[: size or (VAL_SIZE if split == "val" else None)]
    return LazyProblems(partial(_problem, pairs, split), range(len(pairs)))


def _operand_pairs(split: str, low: int, high: int) -> list[tuple[int, int]]:
    """A fifth of the pairs is held out, the same for every seed, and a + b goes with b + a."""
    if not (type(low) is type(high) is int and 0 < high - low < MAX_OPERANDS):
        raise RLReasonError(
            f"arithmetic needs whole numbers low < high, less than {MAX_OPERANDS} apart, not {low!r} and {high!r}."
        )
    unordered = [(a, b) for a in range(low, high + 1) for b in range(a, high + 1)]
    Random(0).shuffle(unordered)
    held_out = max(1, len(unordered) // 5)
    chosen = unordered[:held_out] if split == "val" else unordered[held_out:]
    return chosen + [(b, a) for a, b in chosen if a != b]


def _problem(pairs: list[tuple[int, int]], split: str, index: int) -> Problem:
    a, b = pairs[index]
    prompt, answer = f"What is {a} + {b}?", str(a + b)
    columns = {"prompt": prompt, "answer": answer, "a": a, "b": b}
    return Problem(prompt, answer, columns, origin=f"arithmetic, {split} problem {index}")
