"""Small tensors of rewards, and comparing them."""

import math

import torch

from rlreason.rollout import Rewards

NAN = math.nan


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def rewards_of(values, weights=None, low=0.0, high=1.0):
    values = double(values)
    values = values if values.ndim == 3 else values[..., None]
    ones = torch.ones(values.size(-1), dtype=torch.float64)
    return Rewards(
        values, list("abc")[: len(ones)], double(weights) if weights else ones, ones * double(low), ones * double(high)
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, double(expected), atol=1e-8, rtol=1e-7)
