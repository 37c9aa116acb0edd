"""The interface of a generated optimisation task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

from rlreason.tasks.answers import parse_ids

if TYPE_CHECKING:
    from PIL.Image import Image

LEVELS = ("tiny", "easy", "medium", "hard", "bench")
Levels = Mapping[str, Mapping[str, Any]]
Span = tuple[int, int]  # both ends included


class Task(ABC):
    """A family of problems whose answers differ in quality.

    `generate` makes a *question*, which is plain JSON. `read` turns it into the *instance* that the other methods take.
    """

    name: ClassVar[str]
    statement: ClassVar[str]  # the goal, and what the answer must look like
    example: ClassVar[tuple[Any, str]]  # a small question and the text of its best answer
    levels: ClassVar[Levels]  # for each level, the keyword arguments of `generate`
    maximize: ClassVar[bool] = True
    category: ClassVar[str] = "other"
    version: ClassVar[int] = 1  # part of the cache key: raise it after a change to `solve` or `evaluate`
    vision_levels: ClassVar[Levels] = {}  # for tasks that implement `draw`
    legend: ClassVar[str] = ""  # how to read the picture

    @abstractmethod
    def generate(self, rng: Random, *args: Any, **settings: Any) -> Any:
        """A question, with all its randomness taken from `rng`."""

    def read(self, question: Any) -> Any:
        """The instance. Raises ValueError for a malformed question."""
        return question

    @abstractmethod
    def describe(self, instance: Any) -> str:
        """The instance as the prompt shows it."""

    def draw(self, instance: Any) -> Image:
        """The instance as a picture, which takes the place of the description."""
        raise NotImplementedError(f"{type(self).__name__} has vision_levels, so it needs a draw method")

    def parse(self, text: str) -> Any:
        """The answer that a model's text spells, or None. By default it is a list of whole numbers."""
        return parse_ids(text)

    @abstractmethod
    def evaluate(self, instance: Any, answer: Any) -> float | None:
        """The objective, which is never negative, or None if the answer is infeasible."""

    def canonical(self, answer: Any) -> Hashable:
        """A value that is equal for feasible answers that spell the same solution."""
        return repr(answer)

    @abstractmethod
    def solve(self, instance: Any) -> tuple[Any, bool]:
        """The best answer that a deterministic effort finds, and whether it is proved optimal."""


def by_level(**settings: Sequence[Any]) -> Levels:
    """Levels from a table that gives each setting's values, from tiny to bench."""
    rows = zip(*settings.values(), strict=True)
    return {level: dict(zip(settings, row, strict=True)) for level, row in zip(LEVELS, rows, strict=True)}
