"""Driving the optimiser through Lightning, whose `global_step` must count rollouts and not optimiser steps."""

from contextlib import nullcontext
from dataclasses import dataclass

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn

from rlreason.learn.optimization import Optimization, check_weights


@dataclass
class Optimizer:
    """The torch optimiser itself is the Trainer's, so that checkpoints and callbacks find it."""

    module: LightningModule
    settings: Optimization
    weights: list[nn.Parameter]
    # The weights are those of no whole step, and must not be saved. The module's `on_before_optimizer_step` sets it.
    is_mid_update: bool = False

    def set_rate(self) -> float:
        trainer = self.module.trainer
        return self.settings.set_rate(trainer.optimizers[0], trainer.global_step, trainer.max_steps)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Add the loss's gradient. The ranks average their gradients only after the last one."""
        strategy = self.module.trainer.strategy
        defers_sync = isinstance(strategy, ParallelStrategy) and not is_last
        with strategy.block_backward_sync() if defers_sync else nullcontext():  # type: ignore[attr-defined]
            self.module.manual_backward(loss)

    def clip(self) -> float:
        return self.settings.clip(self.weights)

    def step(self) -> None:
        """Take a step that is not the rollout's last. It goes around Lightning's wrapper, which would count it."""
        trainer = self.module.trainer
        trainer.strategy.optimizer_step(trainer.optimizers[0], closure=lambda: None)
        self.zero_grad()

    def last_step(self) -> None:
        """Take the rollout's last step, which advances `global_step`."""
        self.module.optimizers().step()  # type: ignore[union-attr]
        self.zero_grad()
        check_weights(self.weights)
        self.is_mid_update = False

    def zero_grad(self) -> None:
        self.module.trainer.optimizers[0].zero_grad()
