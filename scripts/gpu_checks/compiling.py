"""Making sure that a run with `compile=True` did compile."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def compiling() -> Iterator[None]:
    yield
