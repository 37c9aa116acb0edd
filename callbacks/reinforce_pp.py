import torch
from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.errors import require
from rlreason.functional import reinforce_advantages, standardize
from rlreason.rollout import Rewards


class ReinforcePlusPlus(AdvantageCallback):
    """REINFORCE++ (Hu et al., arXiv 2501.03262): `r - kl_weight * KL`, standardised over the whole step.

    A completion has one advantage, so its whole KL counts at every token and the statistics are over completions; its
    authors' code weighs them by length. A step whose values are all equal gets exactly 0.

    Args:
        baseline: Remove each group's mean reward first, which is REINFORCE++-baseline.
        kl_weight: The penalty on a completion's log(policy / reference), summed over its tokens.
    """

    def __init__(self, baseline: bool = False, kl_weight: float = 0.0) -> None:
        require(kl_weight >= 0, f"REINFORCE++'s kl_weight must be 0 or more, not {kl_weight}.")
        self.baseline = baseline
        self.kl_weight = kl_weight
        self.needs_kl = kl_weight > 0

    def advantages(self, rewards: Rewards) -> Tensor:
        values = rewards.total
        if self.baseline:
            values = reinforce_advantages(values).masked_fill(values.isnan(), torch.nan)
        return standardize(values if rewards.kl is None else values - self.kl_weight * rewards.kl)
