"""Running the update beside the sampling of the next rollout."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch

from rlreason.rollout import Rollout
from rlreason.runtime.distributed import all_have_failed, failing_together

Figures = dict[str, float]


class UpdateRunner:
    """Runs and times one update: at once, or on a thread of its own, which `join` waits for.

    While that thread runs, only it may call collectives, so that none can pair up wrongly.
    """

    def __init__(self, device: torch.device, on_thread: bool = False) -> None:
        self.figures: Figures = {}  # the update's, once it has ended
        self.seconds = 0.0
        self._device = device
        self._thread = ThreadPoolExecutor(1, "rlreason-update") if on_thread else None
        self._has_failed_everywhere = False

    def start(self, update: Callable[[Rollout], Figures], rollout: Rollout) -> None:
        if self._thread:
            self._running: Future[None] = self._thread.submit(self._run_on_thread, update, rollout)
        else:
            self._run(update, rollout)

    def join(self) -> None:
        """Wait for the update, and raise its error: on all ranks together, unless another may be stuck in its own."""
        sampled = time.perf_counter()
        self.close()
        if self._has_failed_everywhere:
            failing_together(self._running.result)
        self._running.result()
        self.figures["time/wait_for_update"] = time.perf_counter() - sampled

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def _run_on_thread(self, update: Callable[[Rollout], Figures], rollout: Rollout) -> None:
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():  # a thread's own
                self._run(update, rollout)
        except Exception:
            self._has_failed_everywhere = all_have_failed()  # at once, as the ranks may sample for minutes more
            raise

    def _run(self, update: Callable[[Rollout], Figures], rollout: Rollout) -> None:
        started = time.perf_counter()
        self.figures = update(rollout)
        self.seconds = time.perf_counter() - started
