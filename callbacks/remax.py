import torch
from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.functional import total_rewards
from rlreason.rollout import Rewards


class ReMax(AdvantageCallback):
    """ReMax (Li et al., arXiv 2310.10505): `A = r` minus the reward of the prompt's greedy completion.

    A group with equal rewards still has a gradient if the greedy completion scored otherwise. Where no reward applies
    to the greedy completion, the group gets 0.
    """

    needs_greedy = True

    def advantages(self, rewards: Rewards) -> Tensor:
        assert rewards.greedy is not None
        totals = total_rewards(torch.cat([rewards.greedy[:, None], rewards.values], dim=1), rewards.weights)
        return (totals[:, 1:] - totals[:, :1]).nan_to_num(0)
