"""Rewards: built-in ones and users' functions in TRL's convention. Nothing here needs torch."""

from rlreason.rewards.reward import Reward
from rlreason.rewards.scorer import Scorer

__all__ = ["Reward", "Scorer"]
