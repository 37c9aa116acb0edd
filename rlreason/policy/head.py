"""From hidden states to log-probabilities, a few tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK_TOKENS = 256


def head_logits(model: Any, states: Tensor) -> Tensor:
    """The model's output layer with the scaling or soft cap that its own `forward` applies afterwards."""
    config = model.config.get_text_config()
    logits = model.get_output_embeddings()(states).float()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits


def token_logprobs(
    head: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> Tensor:
    """`[tokens, 2]`: each target's log-probability and, if asked for, the entropy there (otherwise 0).

    A chunk's logits are dropped at once and recomputed for the backward pass, so `[tokens, vocabulary]` never exists.
    """

    def score(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
        logits = head(chunk)
        logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(dim=-1)
        chosen = logprobs.gather(-1, chunk_targets[:, None])[:, 0]
        entropy = -(logprobs.exp() * logprobs).sum(dim=-1) if with_entropy else torch.zeros_like(chosen)
        return torch.stack([chosen, entropy], dim=-1)

    chunks = zip(states.split(_CHUNK_TOKENS), targets.split(_CHUNK_TOKENS), strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
