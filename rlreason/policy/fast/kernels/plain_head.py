"""From hidden states to log-probabilities, a slice of the vocabulary at a time."""

from typing import Any

import torch
from torch import Tensor

from rlreason.policy.fast.cpu_linear import linear
from rlreason.policy.fast.float32 import float32_linear
from rlreason.policy.fast.kernels.types import HeadOptions

# The logits in one slice: few enough to stay in a CPU's cache, and enough to keep a GPU busy.
_CPU_LOGITS, _GPU_LOGITS, _NARROWEST_SLICE = 2**20, 2**25, 1024


def sliced_scores(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: HeadOptions) -> Tensor:
    """Return `[tokens, 2]`: each target's log-probability and, if asked for, the entropy there (otherwise 0)."""
    return _SlicedHead.apply(states, weight, bias, targets, options)


def logit_scores(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """The same from whole logits, for the plain path."""
    return _combined(_summary(logits.float(), targets, temperature, with_entropy)[None], with_entropy)


class _SlicedHead(torch.autograd.Function):
    """A slice's logits are dropped at once and recomputed for the backward pass: `[tokens, vocabulary]` never exists.

    Slicing the vocabulary, not the tokens, means that each row of the weight's gradient is written once. The backward
    pass is written out so that it can work in place.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: HeadOptions
    ) -> Tensor:
        ctx.options = options
        slices = _slices(states, weight)
        summaries = states.new_empty(len(slices), 3, len(states), dtype=torch.float32)
        for summary, rows in zip(summaries, slices, strict=True):
            logits = _logits(states, weight, bias, rows, options)
            summary[:] = _summary(logits, targets - rows.start, options.temperature, options.with_entropy)
        scores = _combined(summaries, options.with_entropy)
        ctx.save_for_backward(states, weight, bias, targets, summaries[:, 0].logsumexp(dim=0), scores)
        return scores

    @staticmethod
    def backward(ctx: Any, by_scores: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, mass, scores = ctx.saved_tensors
        scale, cap, temperature, with_entropy, _ = ctx.options
        by_logprob, by_entropy = (by_scores * (scale / temperature)).split(1, dim=1)
        by_states = torch.zeros_like(states, dtype=torch.float32)
        by_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        by_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for rows in _slices(states, weight):
            logits = _logits(states, weight, bias, rows, ctx.options)
            slope = 1 - (logits / cap).square() if cap else None
            logprobs = (logits if temperature == 1 else logits.div_(temperature)).sub_(mass[:, None])
            # By a logit of probability p: log p(target) has the slope [is the target] - p, and H has -p (log p + H).
            factor = by_logprob + by_entropy * (logprobs + scores[:, 1:]) if with_entropy else by_logprob
            places = targets[:, None] - rows.start
            nearest = places.clamp(0, logits.size(-1) - 1)
            by_logits = logprobs.exp_().mul_(-factor).scatter_add_(1, nearest, by_logprob.where(nearest == places, 0))
            by_logits = (by_logits if slope is None else by_logits.mul_(slope)).to(states.dtype)
            by_states += linear(by_logits, weight[rows].to(states.dtype).T)
            if by_weight is not None:
                by_weight[rows] = linear(by_logits.T, states.T)
            if by_bias is not None:
                by_bias[rows] = by_logits.sum(dim=0)
        return by_states, by_weight, by_bias, None, None


def _slices(states: Tensor, weight: Tensor) -> list[slice]:
    width = max((_CPU_LOGITS if states.is_cpu else _GPU_LOGITS) // len(states), _NARROWEST_SLICE)
    return [slice(start, start + width) for start in range(0, len(weight), width)]


def _logits(states: Tensor, weight: Tensor, bias: Tensor | None, rows: slice, options: HeadOptions) -> Tensor:
    product = float32_linear if options.in_float32 else linear
    bias = None if bias is None else bias[rows].to(states.dtype)
    return options.transformed(product(states, weight[rows].to(states.dtype), bias).float())


def _summary(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """`[3, tokens]` for one slice: its log-sum-exp, the target's logit (0 if it is elsewhere), and its own entropy."""
    logits = logits if temperature == 1 else logits / temperature
    nearest = targets.clamp(0, logits.size(-1) - 1)
    chosen = logits.gather(-1, nearest[:, None])[:, 0].where(nearest == targets, 0)
    entropy = _entropy(logits.log_softmax(dim=-1), dim=-1) if with_entropy else torch.zeros_like(chosen)
    return torch.stack([logits.logsumexp(dim=-1), chosen, entropy])


def _combined(summaries: Tensor, with_entropy: bool) -> Tensor:
    masses, chosen, entropies = summaries.unbind(dim=1)  # each [slices, tokens]
    logprobs = chosen.sum(dim=0) - masses.logsumexp(dim=0)
    if not with_entropy:
        return torch.stack([logprobs, torch.zeros_like(logprobs)], dim=-1)
    shares = masses.log_softmax(dim=0)
    return torch.stack([logprobs, _entropy(shares, dim=0) + (shares.exp() * entropies).sum(dim=0)], dim=-1)


def _entropy(logprobs: Tensor, dim: int) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(dim=dim)
