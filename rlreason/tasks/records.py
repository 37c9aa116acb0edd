"""The record layout of NP-Bench (Li et al., arXiv 2510.16476)."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlreason.errors import RLReasonError, suggestion
from rlreason.problem import Problem
from rlreason.tasks.catalogue import TASKS
from rlreason.tasks.checker import task_problem
from rlreason.tasks.selection import IMPOSSIBLE


def problem_from_record(row: Mapping[str, Any], origin: str) -> Problem | None:
    """The problem in a `{prompt, question, task_type, ground_truth}` record, or None if the row is not one."""
    name, question = row.get("task_type"), row.get("question")
    if not isinstance(name, str) or "question" not in row:
        return None
    task = TASKS.get(name.strip().casefold())
    if task is None:
        # Other data sets use these two column names too, with a question in words.
        if isinstance(question, Mapping) or str(question).lstrip().startswith('{"'):
            known = [task.name for task in TASKS.values()]
            raise RLReasonError(f"{origin}: there is no task_type '{name}'. {suggestion(name, known)}")
        return None
    reference = _reference(row.get("ground_truth"), origin)
    try:
        question = json.loads(question) if isinstance(question, str) else question
        if not isinstance(question, Mapping):
            raise ValueError("it is not a JSON object")
        question = {key: value for key, value in question.items() if key != "ground_truth"}
        problem = task_problem(task, question, origin, reference=reference)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise RLReasonError(
            f"{origin}: the question is not a {task.name} instance ({cause}). "
            f"Write it like {json.dumps(task.example[0])}."
        ) from error
    return replace(problem, prompt=row.get("prompt") or problem.prompt, columns=dict(row))


def _reference(given: Any, origin: str) -> float | None:
    if given is None or str(given).strip().casefold() in ("", "nan", IMPOSSIBLE.casefold()):
        return None
    try:
        if 0 <= (value := float(str(given))) < math.inf:
            return value
    except ValueError:
        pass
    raise RLReasonError(
        f"{origin}: ground_truth must be the best objective, a number of 0 or more, not {str(given)[:40]!r}. "
        "Leave it out to have the instance solved."
    )
