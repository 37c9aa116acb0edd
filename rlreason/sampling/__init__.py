"""Samplers: what turns prompts into completions."""

from rlreason.sampling.base import Sampler, SamplingSettings, ValidationSampling
from rlreason.sampling.builtin import BuiltinSampler
from rlreason.sampling.vllm_colocated import VLLMSampler
from rlreason.sampling.vllm_server import VLLMServerSampler

SAMPLERS: dict[str, type] = {"builtin": BuiltinSampler, "vllm": VLLMSampler, "vllm_server": VLLMServerSampler}

__all__ = ["BuiltinSampler", "Sampler", "SamplingSettings", "VLLMSampler", "VLLMServerSampler", "ValidationSampling"]
