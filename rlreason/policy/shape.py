"""A model's sizes, counted from its configuration without loading any weights."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from rlreason.errors import import_extra
from rlreason.policy.loading import decoder_blocks, vision_weights
from rlreason.policy.source import ModelSource

_KEEP_KEYS = ("full_attention", "sliding_attention", "chunked_attention", "attention")  # unlike recurrent layers


@dataclass(frozen=True)
class ModelShape:
    """All of these count numbers, not bytes."""

    weights: int  # tied ones count once
    frozen_vision: int  # those of them that `freeze_vision` freezes
    linear: int  # those that NF4 would pack
    block: int  # those of the largest decoder block
    outside_blocks: int
    adapter: int  # the weights of the run's adapter or, if it has none, of one of rank 16
    layers: int
    width: int  # of the hidden states
    mlp_width: int
    cache_per_token: int  # keys and values, over all layers


def model_shape(source: ModelSource) -> ModelShape:
    loader: Any = AutoModelForImageTextToText if source.sees_images else AutoModelForCausalLM
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        model = loader.from_config(deepcopy(source.config), trust_remote_code=source.trust_remote_code)
    config, blocks = source.config.get_text_config(), [_count(b.parameters()) for b in decoder_blocks(model)]
    head = model.get_output_embeddings()
    linear = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}
    width = model.get_input_embeddings().weight.size(-1)
    return ModelShape(
        weights=_count(model.parameters()),
        frozen_vision=_count(vision_weights(model)) if source.sees_images and source.freeze_vision else 0,
        linear=_count(layer.weight for layer in linear.values()),
        block=max(blocks, default=0),
        outside_blocks=_count(model.parameters()) - sum(blocks),
        adapter=_adapter_weights(source, linear, set(model.get_decoder().modules())),
        layers=len(blocks),
        width=width,
        mlp_width=size if isinstance(size := getattr(config, "intermediate_size", None), int) else 4 * width,
        cache_per_token=_cache_per_token(config, len(blocks), width),
    )


def _count(weights: Iterable[Any]) -> int:
    return sum(weight.numel() for weight in weights)


def _adapter_weights(source: ModelSource, linear: dict[str, Any], language: set[nn.Module]) -> int:
    rank, targets = (source.lora.rank, source.lora.target_modules) if source.lora else (16, None)
    if source.is_adapter:
        stored = import_extra("peft", "lora").PeftConfig.from_pretrained(source.name)
        rank, targets = stored.r, None if isinstance(stored.target_modules, str) else stored.target_modules
    endings = tuple(f".{target}" for target in targets or [])
    adapted = [m for name, m in linear.items() if (f".{name}".endswith(endings) if endings else m in language)]
    return rank * sum(sum(layer.weight.shape) for layer in adapted)


def _cache_per_token(config: Any, layers: int, width: int) -> int:
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    if kinds := getattr(config, "layer_types", None):
        layers = sum(kind in _KEEP_KEYS for kind in kinds)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * layers * key_heads * (getattr(config, "head_dim", None) or width // heads)
