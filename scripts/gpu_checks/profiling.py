"""The kernels in which sampling and the update spend their time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpu_checks.bench import Bench, Figures

TOP = 20


class ProfileLastStep(Callback):
    """Profiles a run's last step in two parts: until the sampler has done, and the rest."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.parts: Figures = {}

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step < trainer.max_steps - 1:
            return
        serving = module.sampler.serving

        @contextmanager
        def profiled(*args: Any, **kwargs: Any) -> Iterator[None]:
            self._start()
            with serving(*args, **kwargs):
                yield
            self.parts["sampling"] = self._stop()
            self._start()

        module.sampler.serving = profiled

    def on_train_batch_end(self, *_: Any) -> None:
        if self.parts:
            self.parts["update"] = self._stop()

    def _start(self) -> None:
        self._profiler = profile(activities=[getattr(ProfilerActivity, self.bench.device.upper())])
        self._profiler.start()
        self._started = self.bench.clock()

    def _stop(self) -> Figures:
        wall = self.bench.clock() - self._started
        self._profiler.stop()
        nanoseconds: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        device = getattr(DeviceType, self.bench.device.upper())
        # `key_averages` would take minutes over the million kernels of a rollout.
        for event in self._profiler.profiler.kineto_results.events():
            if event.device_type() == device:
                nanoseconds[event.name()] += event.duration_ns()
                calls[event.name()] += 1
        top = [
            {"kernel": name[:160], "seconds": spent / 1e9, "calls": calls[name]}
            for name, spent in nanoseconds.most_common(TOP)
        ]
        return {"wall_seconds": wall, "kernel_seconds": nanoseconds.total() / 1e9, "calls": calls.total(), "top": top}
