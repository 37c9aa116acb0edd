"""DMPO's term: within each group, match the policy's distribution to a Boltzmann distribution of the scores."""

import math
from typing import Literal

import torch
from torch import Tensor

from rlreason.functional.advantages import tied_groups

Divergence = Literal["mse", "js", "kl"]

_ABSENT = -1e30  # a logit whose probability is exactly 0; -inf would make 0 * log(0) a NaN


def distribution_matching_loss(
    mean_logprobs: Tensor,
    scores: Tensor,
    temperature: float = 1 / 15,
    divergence: Divergence = "mse",
    skip_tied_groups: bool = False,
) -> Tensor:
    """The mean over groups of `D(softmax(scores / temperature), softmax(mean_logprobs))`.

    Args:
        mean_logprobs: `[P, G]`, each completion's mean token log-probability. The gradient flows through these.
        scores: `[P, G]`, rewards or advantages. A completion whose score is NaN is left out of its group.
        temperature: Lower values concentrate the target on the best completions.
        divergence: `mse` (the mean squared difference), `js` (Jensen-Shannon) or `kl` (from target to policy).
        skip_tied_groups: Leave groups with equal scores out of the sum and the count.
    """
    if temperature <= 0:
        raise ValueError(f"The temperature must be above 0, not {temperature}.")
    absent = scores.isnan()
    log_target = (scores.detach().double() / temperature).masked_fill(absent, _ABSENT).log_softmax(dim=-1)
    log_policy = mean_logprobs.double().masked_fill(absent, _ABSENT).log_softmax(dim=-1)
    sizes = (~absent).sum(dim=-1)

    if divergence == "mse":
        per_group = (log_target.exp() - log_policy.exp()).square().sum(dim=-1) / sizes.clamp(min=1)
    elif divergence == "js":
        log_middle = torch.logaddexp(log_target, log_policy) - math.log(2)
        per_group = (_kl(log_target, log_middle) + _kl(log_policy, log_middle)) / 2
    elif divergence == "kl":
        per_group = _kl(log_target, log_policy)
    else:
        raise ValueError(f"Unknown divergence '{divergence}'. Choose mse, js or kl.")

    counted = ~tied_groups(scores) if skip_tied_groups else sizes > 0
    loss = (per_group * counted).sum() / counted.sum().clamp(min=1)
    return loss.to(torch.promote_types(mean_logprobs.dtype, torch.float32))


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)
