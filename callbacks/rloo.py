from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.functional import rloo_advantages
from rlreason.rollout import Rewards


class RLOO(AdvantageCallback):
    """REINFORCE leave-one-out: `A = r` minus the mean of the group's other rewards. Equal rewards give exactly 0."""

    def advantages(self, rewards: Rewards) -> Tensor:
        return rloo_advantages(rewards.total)
