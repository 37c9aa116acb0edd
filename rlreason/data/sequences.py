"""Views of problems that generate nothing until it is asked for, and the order in which training takes them."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from rlreason.problem import Problem
from rlreason.tasks.sequences import LazyProblems


def select(problems: Sequence[Problem], indices: Sequence[int]) -> Sequence[Problem]:
    return LazyProblems(functools.partial(_selected, problems, indices), range(len(indices)))


def _selected(problems: Sequence[Problem], indices: Sequence[int], index: int) -> Problem:
    return problems[indices[index]]


def concatenate(parts: Sequence[Sequence[Problem]]) -> Sequence[Problem]:
    if len(parts) == 1:
        return parts[0]
    return LazyProblems(functools.partial(_across, parts), range(sum(map(len, parts))))


def _across(parts: Sequence[Sequence[Problem]], index: int) -> Problem:
    for part in parts:
        if index < len(part):
            break
        index -= len(part)
    return part[index]


def interleave(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """Which source fills a position of the stream, and how many positions that source filled before.

    The first source takes evenly spaced positions, as many as its share; the others divide the rest in the same way.
    """
    exact = [Fraction(weight) for weight in weights]
    for source in range(len(exact)):
        share = exact[source] / sum(exact[source:])
        before, after = (math.floor(count * share + Fraction(1, 2)) for count in (position, position + 1))
        if after > before:
            break
        position -= before
    return source, before
