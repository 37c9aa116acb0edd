"""From hidden states to log-probabilities, a slice of the vocabulary at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlreason.policy.cpu_linear import linear

# The logits in one slice: few enough to stay in a CPU's cache, and enough to keep a GPU busy.
_CPU_LOGITS, _GPU_LOGITS, _NARROWEST_SLICE = 2**20, 2**25, 1024


def head_logits(model: Any, states: Tensor) -> Tensor:
    return _transformed(model.get_output_embeddings()(states), model.config.get_text_config())


def head_scores(model: Any, states: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """`[tokens, 2]`: each target's log-probability and, if asked for, the entropy there (otherwise 0).

    A slice's logits are dropped at once and recomputed for the backward pass, so `[tokens, vocabulary]` never exists.
    Slicing the vocabulary, not the tokens, means that each row of the weight's gradient is written once.
    """
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    width = max((_CPU_LOGITS if states.is_cpu else _GPU_LOGITS) // len(states), _NARROWEST_SLICE)

    def summarise(states: Tensor, weight: Tensor, start: int) -> Tensor:
        logits = linear(states, weight, None if head.bias is None else head.bias[start : start + width])
        return _summary(_transformed(logits, config), targets - start, temperature, with_entropy)

    states = states.float()  # so that the slices' gradients add up in float32
    summaries = [
        checkpoint(summarise, states, weight, index * width, use_reentrant=False, preserve_rng_state=False)
        for index, weight in enumerate(head.weight.split(width))
    ]
    return _combined(torch.stack(summaries), with_entropy)


def logit_scores(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> Tensor:
    """The same from whole logits, for the plain path."""
    return _combined(_summary(logits.float(), targets, temperature, with_entropy)[None], with_entropy)


def _transformed(logits: Tensor, config: Any) -> Tensor:
    """With the scaling or soft cap that the model's own `forward` applies after its output layer."""
    logits = logits.float()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits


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
