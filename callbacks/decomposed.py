import torch
from torch import Tensor

from rlreason.advantage import AdvantageCallback, AdvantageWrapper
from rlreason.callbacks.bnpo import BNPO
from rlreason.functional import standardize
from rlreason.rollout import Rewards


class Decomposed(AdvantageWrapper):
    """Advantage decomposition (Xiao, Zhang and Cao, arXiv 2506.02864).

    The estimator runs on each reward alone, with that reward's range, and `A` is the weighted mean of the results.
    A reward that is equal within a group, or does not apply, adds 0 there. An estimator with state is called
    once for each reward, and tells them apart by `rewards.names`.

    Args:
        estimator: The estimator to run on each reward; BNPO by default.
        standardize: Also standardise the result over the step, as GDPO does.
    """

    def __init__(self, estimator: AdvantageCallback | None = None, standardize: bool = False) -> None:
        super().__init__(estimator or BNPO())
        self.standardize = standardize

    def advantages(self, rewards: Rewards) -> Tensor:
        parts = [rewards.weights[k] * self.estimator.checked_advantages(rewards.only(k)) for k in _weighted(rewards)]
        mean = torch.stack(parts).sum(dim=0) / rewards.weights.abs().sum()
        return standardize(mean.masked_fill(rewards.total.isnan(), torch.nan)) if self.standardize else mean

    def metrics(self, rewards: Rewards) -> dict[str, float]:
        return {
            f"{key}/{rewards.names[k]}": value
            for k in _weighted(rewards)
            for key, value in self.estimator.metrics(rewards.only(k)).items()
        }


def _weighted(rewards: Rewards) -> list[int]:
    return rewards.weights.nonzero().flatten().tolist()
