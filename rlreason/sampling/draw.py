"""Choosing tokens, with noise that depends only on a completion's seed and the token's position in it."""

import hashlib
import math

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlreason.sampling.base import SamplingSettings

_CPU_LOGITS = 2**20  # handled at once, so that the temporaries stay in the cache
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def completion_seeds(*key: int | str, count: int) -> list[int]:
    """Unrelated 63-bit seeds for the completions of the group that `key` names."""
    digests = (hashlib.blake2b(repr((*key, index)).encode(), digest_size=8).digest() for index in range(count))
    return [int.from_bytes(digest) >> 1 for digest in digests]


def draw(logits: Tensor, seeds: Tensor, position: int, settings: SamplingSettings) -> tuple[Tensor, Tensor]:
    """One token for each row of `[B, vocabulary]` logits, and its log-probability at the sampling temperature."""
    rows = max(_CPU_LOGITS // logits.size(-1), 1) if logits.is_cpu else len(logits)
    tokens, logprobs = [], []
    for part, part_seeds in zip(logits.float().split(rows), seeds.split(rows), strict=True):
        scores = (part if settings.temperature in (0, 1) else part / settings.temperature).log_softmax(dim=-1)
        greedy = settings.temperature == 0
        tokens.append(
            scores.argmax(dim=-1) if greedy else _gumbel_max(_truncated(scores, settings), part_seeds, position)
        )
        logprobs.append(scores.gather(-1, tokens[-1][:, None])[:, 0])
    return torch.cat(tokens), torch.cat(logprobs)


def _truncated(logprobs: Tensor, settings: SamplingSettings) -> Tensor:
    if settings.top_k:
        logprobs = TopKLogitsWarper(settings.top_k)(None, logprobs)
    if settings.top_p < 1:
        logprobs = TopPLogitsWarper(settings.top_p)(None, logprobs)
    return logprobs


def _gumbel_max(logprobs: Tensor, seeds: Tensor, position: int) -> Tensor:
    """Pick a block of the vocabulary, then a token in it. That is exact, and takes 2 sqrt(V) random numbers, not V.

    Inverting the cumulative distribution would take just one, but there rounding in a likely token's probability
    moves the boundaries of all the unlikely ones, so the samples would depend on the batch.
    """
    width = math.isqrt(logprobs.size(-1) - 1) + 1
    blocks = pad(logprobs, (0, width * width - logprobs.size(-1)), value=-torch.inf).exp_().view(-1, width, width)
    block_noise, token_noise = _gumbel(seeds, position, 2 * width).chunk(2, dim=-1)
    block = (blocks.sum(dim=-1).log() + block_noise).argmax(dim=-1)
    within = (blocks[torch.arange(len(blocks), device=block.device), block].log() + token_noise).argmax(dim=-1)
    return block * width + within


def _gumbel(seeds: Tensor, position: int, count: int) -> Tensor:
    """`[B, count]` from SplitMix64, which can jump to any place in its stream and so needs no state."""
    counters = torch.arange(position * count, (position + 1) * count, device=seeds.device) + 1
    bits = seeds[:, None] + counters * _GOLDEN_RATIO
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    uniform = (_shifted(bits ^ _shifted(bits, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """A logical shift: torch's own copies the sign bit."""
    return (bits >> places) & ((1 << (64 - places)) - 1)
