"""Running the update beside the sampling of the next rollout."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Self

import torch

from rlreason.rollout import Rollout
from rlreason.runtime.distributed import all_have_failed, gather

Figures = dict[str, float]


class Update:
    """Runs and times one update: at once or, inside `with`, on a thread of its own, which the block's end waits for.

    While that thread runs, only it may call collectives, so that none can pair up wrongly.
    """

    def __init__(self, device: torch.device) -> None:
        self.figures: Figures = {}  # the update's, once it has ended
        self._device = device
        self._thread: ThreadPoolExecutor | None = None
        self._has_failed_everywhere = False

    def start(self, update: Callable[[Rollout], Figures], rollout: Rollout) -> None:
        if self._thread:
            self._running: Future[None] = self._thread.submit(self._run_on_thread, update, rollout)
        else:
            self._run(update, rollout)

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1, "rlreason-update")
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        assert self._thread
        sampled = time.perf_counter()
        self._thread.shutdown()
        if failure:
            return
        if self._has_failed_everywhere:  # otherwise another rank may be stuck in its update
            gather(self._running.result)
        self._running.result()
        self.figures["time/wait_for_update"] = time.perf_counter() - sampled

    def _run_on_thread(self, update: Callable[[Rollout], Figures], rollout: Rollout) -> None:
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():  # a thread's own
                self._run(update, rollout)
        except Exception:
            self._has_failed_everywhere = all_have_failed()  # at once, as the ranks may sample for minutes more
            raise

    def _run(self, update: Callable[[Rollout], Figures], rollout: Rollout) -> None:
        started = time.perf_counter()
        self.figures = update(rollout) | {"time/update": time.perf_counter() - started}
