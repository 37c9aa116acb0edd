"""Running a user's code so that hanging, or leaving the working directory, cannot cost the run."""

import asyncio
import contextlib
import functools
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rlreason.errors import RLReasonError

_SIGNAL = signal.SIGVTALRM  # SIGALRM stays free for the reward: Math-Verify uses it


class Overdue(BaseException):
    """Not an Exception, so that a reward's own `except Exception` lets it through."""


@contextlib.contextmanager
def guarded(what: str, seconds: float | None) -> Iterator[None]:
    try:
        with contextlib.chdir(Path.cwd()), time_limit(seconds):
            yield
    except Overdue as overdue:
        raise RLReasonError(
            f"{what} did not finish in {seconds:g} seconds. Mend it, or raise model.reward_timeout."
        ) from overdue


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """The code stays on the calling thread. Python can interrupt only the main one, so only that has the limit."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline, finished = time.monotonic() + seconds, threading.Event()
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if time.monotonic() >= deadline and not finished.is_set():
            interrupted = True
            raise Overdue

    def wake() -> None:
        while not finished.wait(max(deadline - time.monotonic(), min(seconds, 1))):  # again, if the code caught it
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    # The thread ends a wait. The kernel's timer ends work that keeps that thread from running, such as a regex.
    previous, waker = signal.signal(_SIGNAL, interrupt), threading.Thread(target=wake, daemon=True)
    waker.start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
        yield
    finally:
        finished.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        waker.join()
        signal.signal(_SIGNAL, previous if callable(previous) else signal.SIG_IGN)  # by default a late one would kill
    if interrupted:  # the code caught it and went on, so its values are not to be trusted
        raise Overdue


@functools.cache
def event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop for each process, as async clients bind to theirs; in a thread, as a notebook already runs one."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # they stop the loop before a task hands them on
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop
