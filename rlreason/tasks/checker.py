"""From a task and a question to a problem with its prompt and its checker."""

import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from rlreason.problem import Message, Problem, Verdict
from rlreason.tasks.answers import split_answer
from rlreason.tasks.base import Task
from rlreason.tasks.references import Reference, find_reference

INSTRUCTION = 'End with "Answer:" and your answer.'
INFEASIBLE = Verdict(feasible=False, quality=0.0, solution=None)


@dataclass
class TaskChecker:
    rules: Task
    question: Any
    instance: Any
    origin: str
    given_reference: float | None = None

    @property
    def task(self) -> str:
        return self.rules.name

    @property
    def category(self) -> str:
        return self.rules.category

    @cached_property
    def reference(self) -> Reference:
        if self.given_reference is not None:
            return Reference(self.given_reference, proved=False)
        return find_reference(self.rules, self.question, self.origin)

    def judge(self, completion: str) -> Verdict:
        text, _ = split_answer(completion)
        answer = self.rules.parse(text) if text else None
        value = None if answer is None else self.rules.evaluate(self.instance, answer)
        if value is None:
            return INFEASIBLE
        return Verdict(feasible=True, quality=self._quality(value), solution=self.rules.canonical(answer))

    def well_formed(self, completion: str) -> bool:
        text, remarks = split_answer(completion)
        return bool(text) and not remarks and self.rules.parse(text) is not None

    def _quality(self, value: float) -> float:
        best = self.reference.value
        numerator, denominator = (value, best) if self.rules.maximize else (best, value)
        if numerator > denominator:
            warnings.warn(
                f"{self.origin}: an answer of {value} beats the reference, {best}. It scores 1.", stacklevel=2
            )
        return numerator / denominator if numerator < denominator else 1.0


def _prompt(task: Task, instance: Any, vision: bool, example_as_turn: bool) -> str | list[Message]:
    example, answer = task.describe(task.read(task.example[0])), f"Answer: {task.example[1]}"
    shown = f"See the picture. {task.legend}".strip() if vision else task.describe(instance)
    if not example_as_turn:
        return f"{task.statement}\n\nExample:\n{example}\n{answer}\n\nProblem:\n{shown}\n{INSTRUCTION}"
    return [
        {"role": "user", "content": f"{task.statement}\n{example}"},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": f"<image>{shown}" if vision else shown},
    ]


def task_problem(
    task: Task,
    question: Any,
    origin: str,
    *,
    vision: bool = False,
    example_as_turn: bool = False,
    reference: float | None = None,
) -> Problem:
    instance = task.read(question)
    prompt = _prompt(task, instance, vision, example_as_turn)
    return Problem(
        prompt,
        columns={"prompt": prompt, "question": question, "task_type": task.name, "ground_truth": reference},
        origin=origin,
        images=(partial(task.draw, instance),) if vision else (),
        checker=TaskChecker(task, question, instance, origin, reference),
    )
