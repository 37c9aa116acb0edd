import logging
import signal
import threading
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from rlreason.advantage_state import snapshot
from rlreason.errors import RLReasonError, require
from rlreason.runtime.checkpoint import partial_path, publish, remove
from rlreason.runtime.distributed import on_rank_zero, summed

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Checkpoints(ModelCheckpoint):
    """Saves between steps: at intervals, at the end, on SIGTERM or Ctrl-C, and when a reward or the sampler fails.

    If the Trainer has another ModelCheckpoint that saves every so many steps and monitors nothing, its interval wins.

    Args:
        every_n_steps: Rollouts between checkpoints.
        keep: How many of the newest to keep; null keeps all.
    """

    def __init__(self, every_n_steps: int = 50, keep: int | None = 2) -> None:
        require(every_n_steps > 0 and (keep is None or keep > 0), "checkpoints.every_n_steps and keep must be above 0.")
        super().__init__(save_top_k=0)  # only its way of finding `ckpt_path="last"` is used
        self.every_n_steps, self.keep = every_n_steps, keep
        self._signal = 0
        self._saved_step: int | None = None

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return {str(Path(trainer.default_root_dir, "checkpoints", "last.ckpt"))}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._folder = Path(trainer.default_root_dir, "checkpoints")
        others = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c is not self]
        self._scheduled = all(other.monitor or not other._every_n_train_steps for other in others)
        self._links_last = not any(other.save_last for other in others)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require(
            trainer.global_step or not any(self._folder.glob("step=*.ckpt")),
            f"{self._folder} holds another run's checkpoints. Resume from the last, or choose another folder.",
        )
        self._saved_step = trainer.global_step
        self._mark_boundary(trainer)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._request_stop)  # Lightning puts the earlier handlers back at its teardown

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._stop_if_asked(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._mark_boundary(trainer)
        if self._scheduled and trainer.global_step % self.every_n_steps == 0:
            self._save(trainer)
        self._stop_if_asked(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = (getattr(other, "_last_global_step_saved", 0) for other in trainer.checkpoint_callbacks)
        if self._scheduled or trainer.global_step not in saved:
            self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        """Saving takes all ranks, and weights that are between two steps."""
        everywhere = isinstance(exception, RLReasonError) and (exception.on_all_ranks or trainer.world_size == 1)
        try:
            if everywhere and self._saved_step is not None and not pl_module.is_mid_update:
                self._save_at_boundary(trainer)
        finally:
            pl_module.teardown("stopped")  # Lightning would not, so the sampler's engine would live on

    def state_dict(self) -> dict[str, Any]:
        return {}

    def _request_stop(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._signal:
            logger.info("\nStopping with a checkpoint after this step. Press Ctrl-C again to stop without one.")
        self._signal = number

    def _stop_if_asked(self, trainer: Trainer) -> None:
        """A signal may reach only one rank."""
        received = summed(
            torch.tensor([int(self._signal == number) for number in _SIGNALS]), trainer.strategy.root_device
        )
        if received.any():
            self._signal = 0
            self._save_at_boundary(trainer)
            logger.info(f"\nStopped after step {trainer.global_step}. Go on with --ckpt_path last.")
            # Lightning's launcher kills the first process if another one fails, so only that one reports the signal.
            raise SystemExit(128 + _SIGNALS[int(received.argmax())] if trainer.local_rank == 0 else 0)

    def _mark_boundary(self, trainer: Any) -> None:
        """Lightning calls checkpoint callbacks last, so the estimator has seen all of this step."""
        self._boundary = trainer.global_step, snapshot(trainer.lightning_module.advantage)

    def _save_at_boundary(self, trainer: Trainer) -> None:
        """A resumed run repeats an unfinished step, so the estimator must not have learnt from it already."""
        step, restore = self._boundary
        if step == trainer.global_step:
            restore()
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.global_step != self._saved_step:
            path = self._folder / f"step={trainer.global_step:06d}.ckpt"
            self._saved_step = trainer.global_step  # first, so that a save that fails is not tried again
            trainer.save_checkpoint(path)
            self.last_model_path = str(path)
            on_rank_zero(lambda: self._tidy(path))

    def _tidy(self, newest: Path) -> None:
        for leftover in self._folder.glob(".*.ckpt.*"):
            remove(leftover)
        if self._links_last:
            link = self._folder / "last.ckpt"
            partial_path(link).symlink_to(newest.name)
            publish(link)
        earlier = sorted(path for path in self._folder.glob("step=*.ckpt") if path.name <= newest.name)
        for path in earlier[: -self.keep] if self.keep else []:
            remove(path)
