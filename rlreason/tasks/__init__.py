"""Generated problems with their checkers. Importing this loads no solver and no drawing library."""

from rlreason.tasks.base import Task
from rlreason.tasks.generation import TASK_NAMES, generate_problems, is_task
from rlreason.tasks.records import problem_from_record

__all__ = ["TASK_NAMES", "Task", "generate_problems", "is_task", "problem_from_record"]
