"""The interface of a generated optimisation task."""

from abc import ABC


class Task(ABC):
    name: str
