"""The built-in NP-hard tasks, and users' own."""

import inspect

from rlreason.errors import RLReasonError
from rlreason.imports import import_object
from rlreason.tasks.base import Task
from rlreason.tasks.colouring import Colouring
from rlreason.tasks.cuts import Bisection, MaximumCut
from rlreason.tasks.meetings import MeetingSchedule
from rlreason.tasks.selection import Knapsack, SetCover, SubsetSum
from rlreason.tasks.tours import LongestCycle, TravellingSalesman
from rlreason.tasks.vertex_sets import Clique, DominatingSet, FeedbackVertexSet, IndependentSet, VertexCover

TASKS: dict[str, Task] = {
    task.name.casefold(): task
    for task in (
        TravellingSalesman(),
        LongestCycle(),
        Colouring(),
        Clique(),
        IndependentSet(),
        Bisection(),
        SetCover(),
        SubsetSum(),
        Knapsack(),
        MeetingSchedule(),
        VertexCover(),
        DominatingSet(),
        FeedbackVertexSet(),
        MaximumCut(),
    )
}


def import_task(reference: str) -> Task:
    """A user's task, checked as far as is possible without solving."""
    kind = import_object(reference)
    if not (inspect.isclass(kind) and issubclass(kind, Task)):
        raise RLReasonError(f"'{reference}' is not a task. Make it a subclass of rlreason.tasks.Task.")
    attributes = [name for name in ("name", "statement", "example", "levels") if not hasattr(kind, name)]
    if missing := attributes + sorted(kind.__abstractmethods__):
        raise RLReasonError(f"The task '{reference}' is incomplete. Define: {', '.join(missing)}.")
    task = kind()
    question, text = task.example
    if (answer := task.parse(text)) is None or task.evaluate(task.read(question), answer) is None:
        raise RLReasonError(
            f"The task '{reference}' rejects its own example, '{text}'. Mend the example or the checks."
        )
    return task
