import warnings
from typing import Any

from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.errors import require
from rlreason.functional import bnpo_advantages, bnpo_weights
from rlreason.functional.advantages import bnpo_moments, corrected_bnpo_fit
from rlreason.rollout import Rewards

_HEAVY = 50  # the mean weight is about 1 where the fitted density suits the groups


class BNPO(AdvantageCallback):
    """Beta Normalization Policy Optimization (Xiao, Zhang and Cao, arXiv 2506.02864).

    `A = (r - p) / BetaPdf(p; alpha, beta)`, where `p` is the group's mean reward, rescaled to [0, 1]. Each step fits
    Beta(a, b) to all its groups' means and takes `alpha = 1 + a/3`, `beta = 1 + b/3`. With one group, or equal means,
    there is nothing to fit and both are 1, which is REINFORCE with baseline. TRL's `loss_type="bnpo"` is unrelated.

    Args:
        max_weight: The cap on `1 / BetaPdf`. Set about 10 to keep a group far from the rest from swamping a step.
        alpha: A fixed value in place of the fitted one.
        beta: A fixed value in place of the fitted one.
        pooled_steps: Correct the fit for the noise of small groups, and pool it over about this many steps. The
            default, 0, is the paper's fit.
    """

    needs_range = True
    _warned = False

    def __init__(
        self, max_weight: float = 1e6, alpha: float | None = None, beta: float | None = None, pooled_steps: int = 0
    ) -> None:
        positive = all(value is None or value > 0 for value in (max_weight, alpha, beta))
        require(positive, "BNPO's max_weight, alpha and beta must be above 0.")
        require(pooled_steps >= 0, f"BNPO's pooled_steps must be 0 or more, not {pooled_steps}.")
        self.max_weight = max_weight
        self.alpha = alpha
        self.beta = beta
        self.pooled_steps = pooled_steps
        self._moments: dict[str, Tensor] = {}

    def advantages(self, rewards: Rewards) -> Tensor:
        if self.pooled_steps:
            earlier = self._moments.get(_key(rewards), 0.0) * (1 - 1 / self.pooled_steps)
            self._moments[_key(rewards)] = earlier + bnpo_moments(rewards.total, *rewards.total_range)
        settings = self._settings(rewards)
        advantages = bnpo_advantages(*settings)
        self._warn_if_swamped(advantages, bnpo_weights(*settings)[0])
        return advantages

    def metrics(self, rewards: Rewards) -> dict[str, float]:
        weights, alpha, beta = bnpo_weights(*self._settings(rewards))
        return {"bnpo/alpha": alpha, "bnpo/beta": beta, "bnpo/max_weight": weights.max().item()}

    def state_dict(self) -> dict[str, Any]:
        return {"moments": dict(self._moments)} if self.pooled_steps else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._moments = dict(state_dict["moments"])

    def _settings(self, rewards: Rewards) -> tuple[Tensor, Tensor, Tensor, float, float | None, float | None]:
        alpha, beta = corrected_bnpo_fit(self._moments[_key(rewards)]) if self.pooled_steps else (None, None)
        return rewards.total, *rewards.total_range, self.max_weight, self.alpha or alpha, self.beta or beta

    def _warn_if_swamped(self, advantages: Tensor, weights: Tensor) -> None:
        heavy = weights > _HEAVY
        share = advantages[heavy].abs().sum() / advantages.abs().sum()
        if share > 0.5 and not self._warned:
            self._warned = True
            warnings.warn(
                f"BNPO gives {heavy.sum()} of {len(weights)} groups {share:.2%} of a step's advantage, with weights up "
                f"to {weights.max():.3g}. Set advantage.max_weight to about 10.",
                stacklevel=1,
            )


def _key(rewards: Rewards) -> str:
    """Return the name of the rewards' pooled fit. Inside `Decomposed`, each reward has a fit of its own."""
    return "+".join(rewards.names)
