from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.errors import require
from rlreason.functional import grpo_advantages
from rlreason.rollout import Rewards


class GRPO(AdvantageCallback):
    """Group Relative Policy Optimization.

    `A = (r - mean) / (std + epsilon)` within each group. A group with equal rewards gets exactly 0.

    Args:
        epsilon: Added to the standard deviation.
    """

    def __init__(self, epsilon: float = 1e-6) -> None:
        require(epsilon >= 0, f"GRPO's epsilon must be 0 or more, not {epsilon}.")
        self.epsilon = epsilon

    def advantages(self, rewards: Rewards) -> Tensor:
        return grpo_advantages(rewards.total, self.epsilon)
