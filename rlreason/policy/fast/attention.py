"""Taking over a model's attention call, and reading from it what kind of attention each layer has.

The model's own layers run unchanged. Only the attention call is ours, through transformers' `AttentionInterface`:
a forward pass that is given a `layout` lets that decide which tokens see which, and any other pass is ordinary.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from rlreason.policy.fast.kernels.types import Kind, LayerShape, Reach
from rlreason.policy.fast.layout import attend

IMPLEMENTATIONS = {"sdpa": "rlreason", "eager": "rlreason_unfused"}  # ours, by what it uses for an ordinary pass
# The `layer_types` that keep keys and values.
ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid", "hybrid_sliding"}

_HARMLESS_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "return_dict", "is_causal"}


class UnsupportedError(Exception):
    """The model does something that the fast path does not. The message completes "because ..."."""


def _attention(
    ordinary: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    handle: Tensor | None = options.pop("layout", None)
    if handle is None:
        if witness := options.pop("witness", None):
            sizes = query.size(1), key.size(1), key.size(3), value.size(3)
            shape = LayerShape(*sizes, _reach(module, options), options.get("s_aux") is not None)
            witness(shape, attention_mask, key, value)
        return ordinary(module, query, key, value, attention_mask, **options)
    scale = options.pop("scaling", None) or query.size(-1) ** -0.5
    kind = Kind(scale, _reach(module, options), options.pop("s_aux", None))
    unknown = [name for name in options.keys() - _HARMLESS_OPTIONS - {"sliding_window"} if _is_set(options[name])]
    if unknown:
        raise UnsupportedError(f"its attention uses {', '.join(unknown)}")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _retempered(module, query, handle[None])
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(handle, query, key, value, kind)[None], None


def _reach(module: Any, options: dict[str, Any]) -> Reach:
    """From what the layer passes, or else from the configuration. The probe compares it with the model's own mask."""
    if options.get("sliding_window"):
        return Reach(options["sliding_window"])
    if not hasattr(module, "configured_reach"):  # once, or a compiled block would depend on its layer's number
        module.configured_reach = _configured_reach(module, options)
    return module.configured_reach


def _configured_reach(module: Any, options: dict[str, Any]) -> Reach:
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None)
    layer_type = layer_types[module.layer_idx] if layer_types else None
    if layer_type == "chunked_attention":
        return Reach(module.config.attention_chunk_size, chunked=True)
    if layer_type == "sliding_attention" or (layer_type is None and "sliding_window" not in options):
        return Reach(getattr(config, "sliding_window", None) or None)
    return Reach()


def _is_set(option: object) -> bool:
    return option is not None and option is not False


def _retempered(module: Any, query: Tensor, indices: Tensor) -> Tensor:
    """Llama 4 sharpens late queries by their place in the row, which in our layouts is not their place in the text."""

    def factor(places: Tensor) -> Tensor:
        return ((places + 1.0) / module.floor_scale).floor().log1p() * module.attn_scale + 1

    correction = factor(indices) / factor(torch.arange(query.size(2), device=query.device))
    return (query * correction[:, None, :, None]).to(query.dtype)


def _own_eager_attention(module: Any, *arguments: Any, **options: Any) -> Any:
    """Each family's file has its own, with whatever the fused kernels lack."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *arguments, **options)


AttentionInterface.register(IMPLEMENTATIONS["sdpa"], partial(_attention, sdpa_attention_forward))
AttentionMaskInterface.register(IMPLEMENTATIONS["sdpa"], sdpa_mask)
AttentionInterface.register(IMPLEMENTATIONS["eager"], partial(_attention, _own_eager_attention))
AttentionMaskInterface.register(IMPLEMENTATIONS["eager"], eager_mask)
