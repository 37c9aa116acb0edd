"""Recording a decoding step as a CUDA graph, which replays all its kernels in one call."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rlreason.policy.fast.kernels.check import compare

Step = Callable[[], None]

_ROOM_TO_RECORD = 4 * 2**30  # bytes; torch cannot return cached memory to the device during a recording


class Recorder:
    """Records steps that work in place. All its graphs share one pool of memory for their temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.forget()

    def forget(self) -> None:
        """Drop all graphs, and their pool with them. They go together: freeing one frees cuBLAS's space for all."""
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, step: Step) -> Step:
        """Run the step once, which builds its kernels, and return a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        with self._own_stream():
            step()
            if torch.cuda.mem_get_info(self._device)[0] < _ROOM_TO_RECORD:
                torch.cuda.empty_cache()
            # Not `torch.cuda.graph`, which would free all the memory that the update has cached, each time.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._graphs.append(graph)
        return graph.replay

    def check(self, step: Step, results: Sequence[Tensor], states: Sequence[Tensor]) -> None:
        """Raise unless a replay on new inputs gives the step's `results`. Those and `states` are left as they were."""
        with _restored([*results, *states]):
            step()
            with _refusing_to_wait():  # a failed recording can leave the device in a bad state
                step()
            expected = [result.clone() for result in results]
        with _restored([*results, *states]):
            self.record(step)()
            for actual, wanted in zip(results, expected, strict=True):
                compare(actual[None], wanted[None], 1e-3)

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)


@contextmanager
def _restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    copies = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Inside, an operator that reads from the device raises."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
