"""Sums of two numbers: a task that a very small model learns in minutes."""

from random import Random

from rlreason.errors import RLReasonError
from rlreason.problem import Problem

MAX_OPERANDS = 1000  # every pair is listed
VAL_SIZE = 200


def operand_pairs(split: str, size: int | None, seed: int, low: int, high: int) -> list[tuple[int, int]]:
    """The split's pairs in a seeded order. The split ignores the seed, and keeps a + b with b + a."""
    if not (type(low) is type(high) is int and 0 < high - low < MAX_OPERANDS):
        raise RLReasonError(
            f"arithmetic needs whole numbers low < high, less than {MAX_OPERANDS} apart, not {low!r} and {high!r}."
        )
    unordered = [(a, b) for a in range(low, high + 1) for b in range(a, high + 1)]
    Random(0).shuffle(unordered)
    held_out = max(1, len(unordered) // 5)
    chosen = unordered[:held_out] if split == "val" else unordered[held_out:]
    pairs = chosen + [(b, a) for a, b in chosen if a != b]
    Random(seed).shuffle(pairs)
    if size is None:
        return pairs[:VAL_SIZE] if split == "val" else pairs
    if size > len(pairs):
        raise RLReasonError(
            f"arithmetic from {low} to {high} has {len(pairs)} {split} problems, not {size}. Lower size or raise high."
        )
    return pairs[:size]


def sum_problem(a: int, b: int, origin: str) -> Problem:
    prompt, answer = f"What is {a} + {b}?", str(a + b)
    return Problem(prompt, answer, columns={"prompt": prompt, "answer": answer, "a": a, "b": b}, origin=origin)
