"""Samplers: what turns prompts into completions."""

from rlreason.sampling.base import Sampler, SamplingSettings, ValidationSampling
from rlreason.sampling.builtin import BuiltinSampler

SAMPLERS: dict[str, type] = {"builtin": BuiltinSampler}

__all__ = ["BuiltinSampler", "Sampler", "SamplingSettings", "ValidationSampling"]
