"""The base class of algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, final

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
        found = list(advantages.shape) if isinstance(advantages, Tensor) else type(advantages).__name__
        require(found == shape, f"{name} must return {shape} values in a tensor, not {found}.")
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
    """An algorithm built around another. Whatever it does not override goes to the inner one, Lightning's hooks too.

    To pass on a hook that you override, call `super()` in it. The inner one's state is saved in either case.
    """

    def __init__(self, estimator: AdvantageCallback) -> None:
        self.estimator = estimator
        for name in ("needs_range", "needs_greedy", "needs_kl", "uses_policy_loss", "group_loss_name"):
            if getattr(self, name) == getattr(AdvantageCallback, name):  # otherwise the wrapper declares its own
                setattr(self, name, getattr(estimator, name))

    @abstractmethod
    def advantages(self, rewards: Rewards) -> Tensor:
        return self.estimator.checked_advantages(rewards)

    def metrics(self, rewards: Rewards) -> dict[str, float]:
        return self.estimator.metrics(rewards)

    def groups_with_loss(self, rewards: Rewards) -> Tensor:
        return self.estimator.groups_with_loss(rewards)

    def group_loss(self, mean_logprobs: Tensor, rewards: Rewards) -> Tensor:
        return self.estimator.group_loss(mean_logprobs, rewards)

    def state_dict(self) -> dict[str, Any]:
        state = self.estimator.state_dict()
        return {self.estimator.state_key: state} if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state := state_dict.get(self.estimator.state_key):
            self.estimator.load_state_dict(state)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("log", "log_dict"):  # the Trainer gives these to its callbacks
            setattr(self.estimator, name, value)


def _passed_on(hook: str) -> Callable[..., None]:
    def pass_on(self: AdvantageWrapper, *args: Any, **kwargs: Any) -> None:
        getattr(self.estimator, hook)(*args, **kwargs)

    return pass_on


for _hook in vars(Callback):
    if _hook.startswith("on_") or _hook in ("setup", "teardown"):
        setattr(AdvantageWrapper, _hook, _passed_on(_hook))


def the_advantage(callbacks: Sequence[Callback]) -> AdvantageCallback:
    found = [callback for callback in callbacks if isinstance(callback, AdvantageCallback)]
    require(
        len(found) == 1,
        f"A run needs exactly one advantage callback and has {len(found)}. Choose it with --advantage or, in Python, "
        "Trainer(callbacks=[rlreason.callbacks.BNPO()]). Combine them by wrapping: DMPO(Decomposed(BNPO())).",
    )
    return found[0]
