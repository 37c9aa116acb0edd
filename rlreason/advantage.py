"""The base class of algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import final

import torch
from lightning.pytorch import Callback
from torch import Tensor

from rlreason.errors import require
from rlreason.rollout import Rewards


class AdvantageCallback(Callback, ABC):
    """Turns a whole step's rewards into advantages, and may add a loss on each group's sequence scores.

    It sees no ranks, models or micro-batches: every rank calls it with the same global tensors. A run has exactly one.
    What else it needs from the step, it declares by the attributes below.
    """

    needs_range = False  # stop the run when a reward leaves its declared range
    needs_greedy = False  # fill `Rewards.greedy`
    needs_kl = False  # fill `Rewards.kl`
    uses_policy_loss = True  # False trains on `group_loss` alone
    group_loss_name = "group"  # logged as NAME/loss and NAME/gradient_ratio

    @abstractmethod
    def advantages(self, rewards: Rewards) -> Tensor:
        """`[P, G]`: one finite advantage for each completion."""

    @final
    def checked_advantages(self, rewards: Rewards) -> Tensor:
        advantages, shape = self.advantages(rewards), list(rewards.total.shape)
        name = f"{type(self).__name__}.advantages"
        require(
            isinstance(advantages, Tensor) and list(advantages.shape) == shape, f"{name} must return {shape} values."
        )
        require(advantages.isfinite().all(), f"{name} is not finite. Check groups with equal or missing (NaN) rewards.")
        return advantages

    def metrics(self, rewards: Rewards) -> dict[str, float]:
        """Figures to log for this step."""
        return {}

    def groups_with_loss(self, rewards: Rewards) -> Tensor:
        """`[P]`: the groups on which `group_loss` depends. Other groups are run only if they have an advantage."""
        return torch.zeros(len(rewards.values), dtype=torch.bool)

    def group_loss(self, mean_logprobs: Tensor, rewards: Rewards) -> Tensor:
        """A scalar to add to one optimiser step's loss. It must be a sum of terms that each depend on one group.

        Args:
            mean_logprobs: `[P, G]`, each completion's mean token log-probability under the current weights.
            rewards: Those of the step, with NaN for completions that this optimiser step leaves out.
        """
        raise NotImplementedError(f"{type(self).__name__} has groups_with_loss, so it must define group_loss too.")


class AdvantageWrapper(AdvantageCallback):
    """An algorithm built around another. Whatever it does not override comes from the inner one."""

    def __init__(self, estimator: AdvantageCallback) -> None:
        self.estimator = estimator
        self.needs_range = estimator.needs_range
        self.needs_greedy = estimator.needs_greedy
        self.needs_kl = estimator.needs_kl
        self.uses_policy_loss = estimator.uses_policy_loss
        self.group_loss_name = estimator.group_loss_name

    @abstractmethod
    def advantages(self, rewards: Rewards) -> Tensor:
        return self.estimator.advantages(rewards)

    def metrics(self, rewards: Rewards) -> dict[str, float]:
        return self.estimator.metrics(rewards)

    def groups_with_loss(self, rewards: Rewards) -> Tensor:
        return self.estimator.groups_with_loss(rewards)

    def group_loss(self, mean_logprobs: Tensor, rewards: Rewards) -> Tensor:
        return self.estimator.group_loss(mean_logprobs, rewards)


def the_advantage(callbacks: Sequence[Callback]) -> AdvantageCallback:
    found = [callback for callback in callbacks if isinstance(callback, AdvantageCallback)]
    require(
        len(found) == 1,
        f"A run needs exactly one advantage callback and has {len(found)}. Choose it with --advantage or, in Python, "
        "Trainer(callbacks=[rlreason.callbacks.BNPO()]). Combine them by wrapping: DMPO(Decomposed(BNPO())).",
    )
    return found[0]
