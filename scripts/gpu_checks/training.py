"""Short runs through the real Trainer."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer, seed_everything

from gpu_checks.bench import Bench
from gpu_checks.workloads import Workload, alternating
from rlreason import ProblemData, ReasoningModule, Rollout
from rlreason.callbacks import GRPO, Checkpoints
from rlreason.sampling import Sample

# The most by which log-probabilities may differ, on average.
TOLERANCES = {"32-true": 1e-4, "bf16-mixed": 0.05}


class Run(Callback):
    """Records what a run did."""

    def __init__(self, bench: Bench, module: ReasoningModule, precision: str) -> None:
        self.bench = bench
        self.module = module
        self.precision = precision
        self.rollouts: list[Rollout] = []
        self.seconds: list[float] = []
        self.update_seconds: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self._started = self.bench.clock()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        returned = time.perf_counter()
        ended = self.bench.clock()
        rollout = outputs["rollout"]
        self.rollouts.append(rollout)
        self.seconds.append(ended - self._started)
        self.update_seconds.append(rollout.metrics["time/update"] + ended - returned)  # with the kernels still queued

    @property
    def samples(self) -> list[Sample]:
        """The completions of all steps."""
        return [sample for rollout in self.rollouts for group in rollout.groups for sample in group.samples]

    @property
    def gap(self) -> float:
        """The difference between the sampler's log-probabilities and the trainer's, in the worst step."""
        return max(rollout.metrics["sampler/logprob_gap"] for rollout in self.rollouts)

    def faults(self) -> list[str]:
        """Say what fell back, and whether the sampler and the trainer disagree."""
        found = fallbacks(self.module.policy, self.precision)
        if not self.gap <= TOLERANCES[self.precision]:
            found.append(f"The sampler's log-probabilities are off by {self.gap:.3g}.")
        return found


def fallbacks(policy: Any, precision: str) -> list[str]:
    """Say which parts of the fast path were not taken."""
    parts = dict(policy.fallbacks)
    if precision == "32-true":
        parts.pop("packed attention", None)  # FlashAttention has no float32
    found = [f"'{part}' fell back: {reason}." for part, reason in parts.items()]
    if not policy.fast:
        found.append("The model did not take the fast path.")
    return found


def train(
    bench: Bench,
    workload: Workload,
    steps: int,
    *,
    precision: Any = "bf16-mixed",
    callbacks: Sequence[Callback] = (),
    folder: Path | None = None,
    ckpt_path: Path | None = None,
    **options: Any,
) -> Run:
    """Train with GRPO and default settings, but for `options`, which go to `ReasoningModule`."""
    if precision != "32-true":
        bench.need_bfloat16()
    model = bench.model(workload)
    seed_everything(0, verbose=False)
    module = ReasoningModule(
        model, [alternating], group_size=workload.group_size, max_new_tokens=workload.max_new_tokens, **options
    )
    run = Run(bench, module, precision)
    trainer = Trainer(
        accelerator=bench.device,
        devices=1,
        precision=precision,
        max_steps=steps,
        logger=False,
        enable_checkpointing=any(isinstance(each, Checkpoints) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder or bench.folder(),
        callbacks=[GRPO(), run, *callbacks],
    )
    data = ProblemData(bench.data(workload), prompts_per_step=workload.prompts)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return run
