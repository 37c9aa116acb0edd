"""Samplers: what turns prompts into completions."""

from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource
from rlreason.rollout import Prompt, Sample
from rlreason.sampling.auto import AutoSampler
from rlreason.sampling.base import Request, Sampler, SamplingSettings, ValidationSampling
from rlreason.sampling.builtin import BuiltinSampler
from rlreason.sampling.vllm.colocated import VLLMSampler
from rlreason.sampling.vllm.server import VLLMServerSampler

SAMPLERS: dict[str, type] = {
    "auto": AutoSampler,
    "builtin": BuiltinSampler,
    "vllm": VLLMSampler,
    "vllm_server": VLLMServerSampler,
}

__all__ = [
    "AutoSampler",
    "BuiltinSampler",
    "ModelSource",
    "Policy",
    "Prompt",
    "Request",
    "Sample",
    "Sampler",
    "SamplingSettings",
    "VLLMSampler",
    "VLLMServerSampler",
    "ValidationSampling",
]
