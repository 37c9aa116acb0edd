"""The least time in which a card could sample a rollout, and train on it."""

from dataclasses import dataclass

import numpy as np

from gpu_checks.workloads import Shape

BYTES_PER_NUMBER = 2  # bfloat16


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class GroupLengths:
    prompt: int
    completions: list[int]


def sampling_floor(shape: Shape, groups: list[GroupLengths], rates: Rates) -> float:
    """Return the seconds to decode all completions at once.

    Each decoding step reads the weights and each live row's keys and values once. With so many rows that multiplying
    takes longer than reading the weights, that time counts instead.
    """
    longest = max(max(group.completions) for group in groups)
    live_rows = np.zeros(longest)
    live_keys = np.zeros(longest)
    for group in groups:
        for length in group.completions:
            live_rows[:length] += 1
            live_keys[:length] += group.prompt + np.arange(length)
    weights = multiplied_weights(shape)
    reading = BYTES_PER_NUMBER * weights / rates.bytes_per_second
    multiplying = 2 * weights * live_rows / rates.flops_per_second
    bytes_per_key = BYTES_PER_NUMBER * shape.layers * 2 * _key_width(shape)
    attending = live_keys * bytes_per_key / rates.bytes_per_second
    return float((np.maximum(reading, multiplying) + attending).sum())


def update_floor(shape: Shape, groups: list[GroupLengths], rates: Rates) -> float:
    """Return the seconds for three products a weight and token, and for attention. A prompt runs once for its group."""
    prompt_tokens = sum(group.prompt for group in groups)
    tokens = sum(sum(group.completions) for group in groups)
    pairs = sum(length * (group.prompt + length / 2) for group in groups for length in group.completions)
    linear = multiplied_weights(shape) * tokens + _block_weights(shape) * prompt_tokens
    attention = 2 * shape.layers * shape.width * pairs
    return 3 * 2 * (linear + attention) / rates.flops_per_second


def multiplied_weights(shape: Shape) -> int:
    """Count the weights of the blocks' matrices and of the head."""
    return _block_weights(shape) + shape.width * shape.vocabulary


def _block_weights(shape: Shape) -> int:
    attention = 2 * shape.width + 2 * _key_width(shape)
    return shape.layers * shape.width * (attention + 3 * shape.intermediate)


def _key_width(shape: Shape) -> int:
    return shape.width // shape.heads * shape.key_heads
