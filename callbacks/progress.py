import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm


class Progress(ProgressBar):
    """One bar for the whole run, with the reward and the time left."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self._bar: Any = None

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *values: Any, **_: Any) -> None:
        if self.is_enabled:
            tqdm.write(" ".join(map(str, values)))
            sys.stdout.flush()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.max_steps if trainer.max_steps >= 0 else None
        self._bar = tqdm(
            total=total, initial=trainer.global_step, unit="step", smoothing=0.05, disable=not self.is_enabled
        )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        rollout = outputs["rollout"]
        reward = rollout.rewards.total.nanmean()
        length = rollout.lengths.double().mean()
        self._bar.set_postfix(reward=f"{reward:.3f}", length=f"{length:.0f}", refresh=False)
        self._bar.update()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        if trainer.state.fn == "validate" and self.is_enabled:
            tqdm.write(f"{batch.set_name}: {batch.start + len(batch.problems)} problems done", file=sys.stderr)

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
