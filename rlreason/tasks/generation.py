"""From a task's name to a lazy sequence of problems."""

from collections.abc import Sequence
from typing import Any, Literal

from rlreason.problem import Problem
from rlreason.tasks.arithmetic import operand_pairs, sum_problem

TASK_NAMES = ("arithmetic",)


def is_task(name: str) -> bool:
    return name.casefold() in TASK_NAMES


def generate_problems(
    task: str,
    *,
    split: Literal["train", "val"],
    level: str | None = None,
    size: int | None = None,
    seed: int = 0,
    vision: bool = False,
    **task_options: Any,
) -> Sequence[Problem]:
    pairs = operand_pairs(split, size, seed, **{"low": 2, "high": 39} | task_options)
    return [sum_problem(a, b, f"arithmetic, {split} problem {index}") for index, (a, b) in enumerate(pairs)]
