"""Means with confidence intervals. It needs no torch, so that reports start quickly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval. With a single value the interval is NaN."""

    mean: float
    low: float
    high: float


def mean_with_interval(values: Sequence[float], weights: Sequence[float] | None = None) -> Estimate:
    """With Student's t interval."""
    from scipy.special import stdtrit  # only here, so that training without validation needs no SciPy

    x = np.asarray(values, dtype=np.float64)
    w = np.ones_like(x) if weights is None else np.asarray(weights, dtype=np.float64)
    w = w / w.sum()
    mean, count = float(w @ x), len(x)
    half = float(stdtrit(count - 1, 0.975) * np.linalg.norm(w * (x - mean)) * (count / max(count - 1, 1)) ** 0.5)
    return Estimate(mean, mean - half, mean + half)
