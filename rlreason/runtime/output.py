"""Printing that cannot end a run. Ctrl-C also ends the `tee` that reads it, and a terminal can hang up."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any


@contextmanager
def unbreakable_output() -> Iterator[None]:
    out: Any = _Unbreakable(sys.stdout)
    err: Any = _Unbreakable(sys.stderr)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        out.flush()  # if Python's own last flush fails, it changes the exit status
        err.flush()


def discard(stream: Any) -> None:
    """Send all further output of `stream` nowhere, including what it has buffered."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


class _Unbreakable:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda: self._stream.flush())

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            if self._stream:  # None if the program was started without it
                action()
        except OSError:
            discard(self._stream)
