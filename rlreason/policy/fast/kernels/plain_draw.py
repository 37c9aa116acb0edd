"""Choosing tokens, with noise that depends only on a completion's seed and the token's position in it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

_CPU_LOGITS = 2**20  # handled at once, so that the temporaries stay in the cache
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def plain_draw(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return a token for each row of `[rows, vocabulary]` logits, and its log-probability at that temperature."""
    rows = max(_CPU_LOGITS // logits.size(-1), 1) if logits.is_cpu else len(logits)
    tokens, logprobs = [], []
    for part, part_seeds, part_positions in zip(
        logits.split(rows), seeds.split(rows), positions.split(rows), strict=True
    ):
        scores = (part.float() if temperature == 1 else part.float() / temperature).log_softmax(-1)
        tokens.append(_gumbel_max(scores, part_seeds, part_positions))
        logprobs.append(scores.gather(-1, tokens[-1][:, None])[:, 0])
    return torch.cat(tokens), torch.cat(logprobs)


def _gumbel_max(logprobs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Pick a block of the vocabulary, then a token in it. That is exact, and takes 2 sqrt(V) random numbers, not V.

    Inverting the cumulative distribution would take just one, but there rounding in a likely token's probability
    moves the boundaries of all the unlikely ones, so the samples would depend on the batch.
    """
    width = math.ceil(logprobs.size(-1) ** 0.5)
    blocks = pad(logprobs, (0, width * width - logprobs.size(-1)), value=-torch.inf).exp_().view(-1, width, width)
    block_noise, token_noise = _gumbel(seeds, positions, 2 * width).chunk(2, dim=-1)
    block = (blocks.sum(dim=-1).log() + block_noise).argmax(dim=-1)
    within = (blocks[torch.arange(len(blocks), device=block.device), block].log() + token_noise).argmax(dim=-1)
    return block * width + within


def _gumbel(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """`[B, count]` from SplitMix64, which can jump to any place in its stream and so needs no state."""
    counters = positions[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    bits = seeds[:, None] + counters * _GOLDEN_RATIO
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    uniform = (_shifted(bits ^ _shifted(bits, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """A logical shift: torch's own copies the sign bit."""
    return (bits >> places) & ((1 << (64 - places)) - 1)
