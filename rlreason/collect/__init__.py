"""From problems to a finished rollout: sampling, scoring and resampling."""

from rlreason.collect.collector import Collector

__all__ = ["Collector"]
