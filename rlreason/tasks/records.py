"""The record layout of NP-Bench (Li et al., arXiv 2510.16476)."""

from collections.abc import Mapping
from typing import Any

from rlreason.errors import RLReasonError
from rlreason.problem import Problem


def problem_from_record(row: Mapping[str, Any], origin: str) -> Problem | None:
    """The problem in a `{prompt, question, task_type, ground_truth}` record, or None if the row is not one."""
    if "task_type" not in row or "question" not in row:
        return None
    raise RLReasonError(f"{origin}: there is no task '{row['task_type']}'.")
