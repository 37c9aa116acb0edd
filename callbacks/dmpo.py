from typing import Literal

import torch
from torch import Tensor

from rlreason.advantage import AdvantageCallback, AdvantageWrapper
from rlreason.callbacks.grpo import GRPO
from rlreason.errors import require
from rlreason.functional import distribution_matching_loss, grpo_advantages, tied_groups
from rlreason.functional.matching import Divergence
from rlreason.rollout import Rewards


class DMPO(AdvantageWrapper):
    """Distribution-Matching Policy Optimization (Li et al., arXiv 2605.19461).

    Adds `weight * D(softmax(r / temperature), softmax(s))` to the policy loss, averaged over groups, where `s` holds
    the mean token log-probabilities of a group's completions. A group with equal rewards is pulled towards uniform.

    Args:
        estimator: The estimator for the policy loss; GRPO by default.
        weight: The weight of the matching term.
        temperature: Of the target. Lower values concentrate it on the best completions.
        divergence: `mse` as in the paper, `js` as offered by its authors' code, or the forward `kl`.
        target: Build the target from `rewards`, as in the paper, or GRPO's `advantages`, as in its authors' code.
        skip_tied_groups: Leave groups with equal rewards out of the term, which also saves running them.
        policy_loss: False trains on the matching term alone.
        logprobs: `s` is the `mean` over tokens, as in the paper, or the `sum`. Matching means asks for probabilities
            in proportion to `exp(length * r / temperature)`, so a longer completion has a colder target.
    """

    def __init__(
        self,
        estimator: AdvantageCallback | None = None,
        weight: float = 2.0,
        temperature: float = 1 / 15,
        divergence: Divergence = "mse",
        target: Literal["rewards", "advantages"] = "rewards",
        skip_tied_groups: bool = False,
        policy_loss: bool = True,
        logprobs: Literal["mean", "sum"] = "mean",
    ) -> None:
        super().__init__(estimator or GRPO())
        require(weight > 0 and temperature > 0, "DMPO's weight and temperature must be above 0.")
        require(target in ("rewards", "advantages"), f"DMPO's target is rewards or advantages, not '{target}'.")
        require(logprobs in ("mean", "sum"), f"DMPO's logprobs is mean or sum, not '{logprobs}'.")
        own_loss = self.group_loss_name != AdvantageCallback.group_loss_name
        require(not own_loss, f"DMPO cannot wrap an estimator with a group loss of its own ({self.group_loss_name}).")
        self.weight = weight
        self.temperature = temperature
        self.divergence = divergence
        self.target = target
        self.skip_tied_groups = skip_tied_groups
        self.uses_policy_loss = policy_loss
        self.group_loss_name = "dmpo"
        self.logprobs = logprobs

    def advantages(self, rewards: Rewards) -> Tensor:
        return super().advantages(rewards)

    def groups_with_loss(self, rewards: Rewards) -> Tensor:
        return ~tied_groups(rewards.total) if self.skip_tied_groups else ~rewards.total.isnan().all(dim=1)

    def group_loss(self, mean_logprobs: Tensor, rewards: Rewards) -> Tensor:
        scores = rewards.total
        if self.target == "advantages":
            scores = grpo_advantages(scores).masked_fill(scores.isnan(), torch.nan)
        logprobs = mean_logprobs
        if self.logprobs == "sum":
            assert rewards.lengths is not None
            logprobs = mean_logprobs * rewards.lengths
        return self.weight * distribution_matching_loss(
            logprobs, scores, self.temperature, self.divergence, self.skip_tied_groups
        )
