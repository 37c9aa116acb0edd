from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.functional import reinforce_advantages
from rlreason.rollout import Rewards


class Reinforce(AdvantageCallback):
    """REINFORCE with the group mean as its baseline: `A = r - mean`. A group with equal rewards gets exactly 0."""

    def advantages(self, rewards: Rewards) -> Tensor:
        return reinforce_advantages(rewards.total)
