"""The GPU's forms of the draw and of the head."""

import math
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.functional import linear

from rlreason.policy.fast.float32 import float32_linear
from rlreason.policy.fast.kernels import triton_logits as kernels
from rlreason.policy.fast.kernels.types import MOST_LOGITS, HeadOptions

_PROGRAM_LOGITS = 2048


def fused_draw(logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """`plain_draw` in one read of the logits."""
    blocks = _Blocks(logits.contiguous(), temperature)
    tokens = blocks.choose(seeds.contiguous(), positions.contiguous())
    return tokens, blocks.score(tokens)[:, 0]


def fused_scores(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: HeadOptions) -> Tensor:
    """`sliced_scores` in one read of the logits forward, and one backward."""
    bias = None if bias is None else bias.to(states.dtype)
    return _FusedHead.apply(states, weight.to(states.dtype), bias, targets, options)


class _Blocks:
    """Some rows of logits, with the summaries of their blocks."""

    def __init__(self, logits: Tensor, temperature: float) -> None:
        rows, vocabulary = logits.shape
        width = math.ceil(vocabulary**0.5)
        lanes = triton.next_power_of_2(width)
        self._logits = logits
        self._masses = logits.new_empty(rows, width, dtype=torch.float32)
        self._entropies = torch.empty_like(self._masses)
        self._options = float(temperature), vocabulary, width, lanes
        blocks = max(_PROGRAM_LOGITS // lanes, 1)
        grid = rows, triton.cdiv(width, blocks)
        kernels.summarise_blocks[grid](logits, self._masses, self._entropies, *self._options, blocks)

    def choose(self, seeds: Tensor, positions: Tensor) -> Tensor:
        tokens = torch.empty_like(seeds)
        kernels.choose_tokens[len(tokens),](self._logits, self._masses, seeds, positions, tokens, *self._options)
        return tokens

    def score(self, tokens: Tensor) -> Tensor:
        scores = self._masses.new_empty(len(tokens), 3)
        kernels.score_tokens[len(tokens),](self._logits, self._masses, self._entropies, tokens, scores, *self._options)
        return scores


class _FusedHead(torch.autograd.Function):
    """Takes some thousand tokens at a time, and makes their logits again for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: HeadOptions
    ) -> Tensor:
        scores = states.new_empty(len(states), 3, dtype=torch.float32)
        for rows in _slices(states, weight):
            scores[rows] = _Blocks(_logits(states[rows], weight, bias, options), options.temperature).score(
                targets[rows]
            )
        if not options.with_entropy:
            scores[:, 1] = 0
        ctx.options = options
        ctx.save_for_backward(states, weight, bias, targets, scores)
        return scores[:, :2].clone()

    @staticmethod
    def backward(ctx: Any, by_scores: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, scores = ctx.saved_tensors
        options = ctx.options
        by_scores = (by_scores * (options.scale / options.temperature)).contiguous()
        if not options.with_entropy:
            by_scores[:, 1] = 0
        by_states = torch.empty_like(states)
        by_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _slices(states, weight):
            logits = _logits(states[rows], weight, bias, options)
            is_reused = logits.dtype == states.dtype and not options.cap
            by_logits = logits if is_reused else torch.empty_like(logits, dtype=states.dtype)
            tensors = logits, targets[rows], scores[rows], by_scores[rows], by_logits
            grid = len(logits), triton.cdiv(len(weight), _PROGRAM_LOGITS)
            kernels.logit_gradients[grid](*tensors, float(options.temperature), len(weight), _PROGRAM_LOGITS)
            if options.cap:
                by_logits *= logits.div_(options.cap).square_().neg_().add_(1)
            by_states[rows] = by_logits @ weight
            if by_weight is not None:
                by_weight += by_logits.T @ states[rows]
            if by_bias is not None:
                by_bias += by_logits.sum(dim=0)
            del logits, by_logits, tensors  # before the next ones are made
        return by_states, by_weight, by_bias, None, None


def _slices(states: Tensor, weight: Tensor) -> list[slice]:
    size = max(MOST_LOGITS // len(weight) // 128, 1) * 128  # whole tiles of a matrix product
    return [slice(start, start + size) for start in range(0, len(states), size)]


def _logits(states: Tensor, weight: Tensor, bias: Tensor | None, options: HeadOptions) -> Tensor:
    product = float32_linear if options.in_float32 else linear
    return options.transformed(product(states, weight, bias))
