"""Where an episode's code runs: on a thread of its own, or in turn on the caller's. Every call has a time limit."""

import asyncio
import ctypes
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from rlreason.errors import RLReasonError, require
from rlreason.rewards.time_limit import Overdue, event_loop, time_limit

T = TypeVar("T")

_GRACE_SECONDS = 1.0  # for a thread or the event loop to come free after a timeout


class InTurn:
    """For tools that cannot run side by side."""

    _loop: asyncio.AbstractEventLoop | None = None  # where the latest call ran, if it was async

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Begin some work that is made of calls."""
        future: Future[T] = Future()
        future.set_result(work())
        return future

    def call(self, function: Callable[[], Any], seconds: float | None) -> Any:
        """Run a user's function, which may be async. Raises `Overdue` if it takes too long."""
        self._loop = None
        try:
            return self._limited(lambda: self._finished(function()), seconds)
        except Overdue:
            if self._loop:
                _require_free(self._loop)
            raise

    def close(self) -> None:
        """No more calls will come."""

    def _limited(self, work: Callable[[], T], seconds: float | None) -> T:
        with time_limit(seconds):
            return work()

    def _finished(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        self._loop = loop = event_loop(os.getpid())
        # A coroutine goes as it is, so that its task bears its name.
        future = asyncio.run_coroutine_threadsafe(result if inspect.iscoroutine(result) else _awaited(result), loop)
        try:
            while not future.done():  # in short waits, between which the call can be broken off
                with suppress(TimeoutError):
                    future.exception(0.05)  # an interrupted `wait` would leave the future in a cycle
            return future.result()
        finally:
            future.cancel()
            del future  # as in OwnThread._limited


class OwnThread(InTurn):
    """All calls run on one thread, since such things as an SQLite connection belong to the thread that made them."""

    def __init__(self) -> None:
        self._thread: _Thread | None = None
        self._is_closed, self._lock = False, threading.Lock()  # a step that fails closes it from another thread

    def start(self, work: Callable[[], T]) -> Future[T]:
        timekeeper = _Thread()
        future = timekeeper.submit(work)
        timekeeper.close()
        return future

    def _limited(self, work: Callable[[], T], seconds: float | None) -> T:
        with self._lock:
            require(not self._is_closed, "The step has ended.")
            self._thread = thread = self._thread or _Thread()
            future = thread.submit(work)
        try:
            if not wait([future], seconds).not_done:
                return future.result()
        finally:
            del future  # with its exception's traceback it would form a cycle, which keeps the environment alive
        thread.break_off()
        if not thread.answers():
            thread.close()
            self._thread = None
        raise Overdue

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if thread := self._thread:
                thread.close()


class _Thread(threading.Thread):
    """Unlike an executor's, it does not keep the program from ending while a call hangs."""

    def __init__(self) -> None:
        super().__init__(name="rlreason-episode", daemon=True)
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((work, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def break_off(self) -> None:
        """Raise in the thread when it next runs Python code. An endless loop would slow the rest of the run."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(Overdue))

    def answers(self) -> bool:
        """Whether it is soon free for more work."""
        self.submit(lambda: None)  # an interruption that comes after the work has ended falls on this one
        return not wait([self.submit(lambda: None)], _GRACE_SECONDS).not_done

    def run(self) -> None:
        while True:
            with suppress(Overdue):  # it may come just after the work has ended
                for work, future in iter(self._jobs.get, None):
                    try:
                        future.set_result(work())
                    except BaseException as error:
                        future.set_exception(error)
                    del work, future  # as in OwnThread._limited
                return


def _require_free(loop: asyncio.AbstractEventLoop) -> None:
    """Code that blocks the loop cannot be cancelled, and other episodes would be given timeouts for it."""
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    if not answered.wait(_GRACE_SECONDS) and (task := asyncio.current_task(loop)):
        event_loop.cache_clear()  # a later run in this process needs a loop that works
        raise RLReasonError(
            f"The async function {getattr(task.get_coro(), '__qualname__', task)} blocks the event loop that all "
            "episodes share, and a call ran out of time. Make it a plain def, or use asyncio.to_thread."
        )


async def _awaited(result: Awaitable[T]) -> T:
    return await result
