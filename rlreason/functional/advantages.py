"""From rewards `[P, G]` to advantages `[P, G]`, computed in float64 and returned in the rewards' floating dtype."""

import math

import torch
from torch import Tensor


def tied_groups(rewards: Tensor) -> Tensor:
    """`[P]`: whether a group's rewards are all equal. Compared directly, as their computed spread may not be 0."""
    lowest, highest = _extremes(rewards.double(), dim=-1)
    return (lowest >= highest).squeeze(-1)


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `[P, G, K]` rewards, as `[P, G]`; NaN where no reward applies.

    A reward that is missing for part of a group counts as its mean over the rest, so it favours nobody.
    """
    values = rewards.double()[..., weights != 0]
    group_means = values.nanmean(dim=1, keepdim=True).clamp(*_extremes(values, dim=1))  # exact for equal rewards
    total = (values.where(~values.isnan(), group_means) * weights[weights != 0]).nansum(dim=-1)
    return _like(total.masked_fill(values.isnan().all(dim=-1), math.nan), rewards)


def reinforce_advantages(rewards: Tensor) -> Tensor:
    """`r - mean`: REINFORCE with the group mean as baseline, and Dr. GRPO."""
    return _like(_centred(rewards), rewards)


def rloo_advantages(rewards: Tensor) -> Tensor:
    """`r` minus the mean of the group's other rewards."""
    count = _count(rewards)
    return _like(_centred(rewards) * count / (count - 1).clamp(min=1), rewards)


def grpo_advantages(rewards: Tensor, epsilon: float = 1e-6) -> Tensor:
    """`(r - mean) / (std + epsilon)` within each group, with the unbiased standard deviation."""
    centred = _centred(rewards)
    std = (centred.square().sum(dim=-1, keepdim=True) / (_count(rewards) - 1).clamp(min=1)).sqrt()
    return _like(centred / (std + epsilon).masked_fill(std == 0, 1), rewards)


def standardize(values: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Mean 0 and standard deviation 1 over the whole step, as in REINFORCE++ and GDPO."""
    return grpo_advantages(values.reshape(1, -1), epsilon).view(values.shape)


def bnpo_advantages(
    rewards: Tensor,
    low: float | Tensor = 0.0,
    high: float | Tensor = 1.0,
    max_weight: float = 1e6,
    alpha: float | None = None,
    beta: float | None = None,
) -> Tensor:
    """`(r - p) / BetaPdf(p; alpha, beta)`, with `r` rescaled to [0, 1] and `p` its group's mean.

    See `bnpo_weights` for the arguments.
    """
    weights, _, _ = bnpo_weights(rewards, low, high, max_weight, alpha, beta)
    return _like(_centred(_rescaled(rewards, low, high)) * weights[:, None], rewards)


def bnpo_weights(
    rewards: Tensor,
    low: float | Tensor = 0.0,
    high: float | Tensor = 1.0,
    max_weight: float = 1e6,
    alpha: float | None = None,
    beta: float | None = None,
) -> tuple[Tensor, float, float]:
    """BNPO's weight for each group, `[P]` in float64 and 0 for a tied group, with the alpha and beta behind it.

    Args:
        rewards: `[P, G]`, all the groups of one step.
        low: The lowest possible reward; a number, or `[P, 1]`.
        high: The highest possible reward; a number, or `[P, 1]`.
        max_weight: The cap on a group's weight.
        alpha: A fixed value in place of the fitted one.
        beta: A fixed value in place of the fitted one.
    """
    means = _rescaled(rewards, low, high).nanmean(dim=-1)
    fitted_alpha, fitted_beta = _fit_beta(means[~means.isnan()])
    alpha, beta = fitted_alpha if alpha is None else alpha, fitted_beta if beta is None else beta
    log_normaliser = math.lgamma(alpha) + math.lgamma(beta) - math.lgamma(alpha + beta)
    log_density = torch.xlogy(alpha - 1, means) + torch.xlogy(beta - 1, 1 - means) - log_normaliser
    return (-log_density).exp().clamp(max=max_weight).masked_fill(tied_groups(rewards), 0), alpha, beta


def _fit_beta(means: Tensor) -> tuple[float, float]:
    """Fit Beta(a, b) to the group means by moments; return the variance-minimising `1 + a/3` and `1 + b/3`."""
    if len(means) < 2 or means.max() - means.min() <= 1e-6:
        return 1.0, 1.0
    mean, variance = means.mean().item(), means.var().item()
    concentration = max(mean * (1 - mean) / variance - 1, 0.0)
    return 1 + mean * concentration / 3, 1 + (1 - mean) * concentration / 3


def _rescaled(rewards: Tensor, low: float | Tensor, high: float | Tensor) -> Tensor:
    scaled = (rewards.double() - low) / (high - low)
    if torch.as_tensor(high <= low).any() or ((scaled < -1e-6) | (scaled > 1 + 1e-6)).any():
        raise ValueError(f"BNPO needs rewards between low={low} and high={high}. Pass the rewards' true range.")
    return scaled.clamp(0, 1)


def _centred(rewards: Tensor) -> Tensor:
    values = rewards.double()
    centred = values - values.nanmean(dim=-1, keepdim=True)
    return centred.masked_fill(values.isnan() | tied_groups(values)[..., None], 0)


def _count(rewards: Tensor) -> Tensor:
    return (~rewards.isnan()).sum(dim=-1, keepdim=True)


def _extremes(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    missing = values.isnan()
    return (
        values.masked_fill(missing, math.inf).amin(dim, keepdim=True),
        values.masked_fill(missing, -math.inf).amax(dim, keepdim=True),
    )


def _like(result: Tensor, rewards: Tensor) -> Tensor:
    return result.to(torch.promote_types(rewards.dtype, torch.float32))
