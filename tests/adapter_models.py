"""Tiny mixtures of experts, hybrids and windowed models, for the tests of adapters."""

from unittest.mock import patch

import tiny_models
import torch

from rlreason.policy.encoder import PromptEncoder
from rlreason.policy.model import Policy
from rlreason.policy.source import ModelSource

SIZES = tiny_models.SIZES | {"head_dim": 32}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"sliding_window": 8, "layer_types": ("sliding_attention", "full_attention")}
DELTA_NET = {"layer_types": ("linear_attention", "full_attention"), "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
GEMMA_4 = SIZES | WINDOWS | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
# In qwen3_next the shared expert is as wide as the experts are many, as in the real one, so it has a router's shape.
MIXTURES = {
    "qwen3_moe": ("qwen3_moe", SIZES | ROUTED | {"num_experts": 4}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        SIZES | ROUTED | DELTA_NET | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    ),
    "qwen3_next": ("qwen3_next", SIZES | ROUTED | DELTA_NET | {"num_experts": 8, "shared_expert_intermediate_size": 8}),
    "gpt_oss": ("gpt_oss", SIZES | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "granite_hybrid": (
        "granitemoehybrid",
        tiny_models.SIZES
        | MAMBA
        | {"num_attention_heads": 2}
        | {"num_local_experts": 4, "shared_intermediate_size": 32, "layer_types": ("mamba", "attention")},
    ),
    "llama4": ("llama4_text", SIZES | {"num_local_experts": 4, "intermediate_size": 96, "intermediate_size_mlp": 64}),
    "deepseek_v3": (
        "deepseek_v3",
        tiny_models.SIZES
        | ROUTED
        | LATENT
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "glm4_moe": ("glm4_moe", SIZES | ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA_4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
}
DENSE = {
    "lfm2": ("lfm2", tiny_models.SIZES | {"num_attention_heads": 2, "layer_types": ("conv", "full_attention")}),
    "falcon_h1": ("falcon_h1", SIZES | MAMBA | {"mamba_d_ssm": 128}),
    "mamba": tiny_models.ARCHITECTURES["mamba"],
    "gemma4": ("gemma4_text", GEMMA_4 | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 128}),
    "mistral": ("mistral", SIZES | {"sliding_window": 8}),
}
TOKENS = torch.arange(5, 30)[None]


def family(tiny, name, **changes):
    """The folder of a tiny model of that family."""
    with patch.dict(tiny_models.ARCHITECTURES, {f"adapted_{name}": (MIXTURES | DENSE)[name]}):
        return tiny(f"adapted_{name}", **changes)


def load(folder, lora=None, precision="32-true", **options):
    source = ModelSource(str(folder), lora, **options)
    source.check()
    return Policy(PromptEncoder(source), torch.device("cpu"), precision, fast_path=False)


@torch.no_grad()
def shake(policy, size=0.05):
    generator = torch.Generator().manual_seed(0)
    for weight in policy.trainable().values():
        weight += size * torch.randn(weight.shape, generator=generator)
    return policy


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits
