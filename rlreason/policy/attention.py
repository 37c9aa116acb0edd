"""Taking over a model's attention call, and reading from it what kind of attention each layer has.

The model's own layers run unchanged. Only the attention call is ours, through transformers' `AttentionInterface`:
a forward pass that is given a `layout` lets it decide which tokens see which, and any other pass is ordinary.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

Index = TypeVar("Index", int, Tensor)

IMPLEMENTATIONS = {"sdpa": "rlreason", "eager": "rlreason_unfused"}  # ours, by what it uses for an ordinary pass
# The `layer_types` that keep keys and values.
ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid", "hybrid_sliding"}

_HARMLESS_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "return_dict", "is_causal"}


class UnsupportedError(Exception):
    """The model does something that the fast path does not. The message completes "because ..."."""


class Reach(NamedTuple):
    """How far back a layer's tokens see: all the way, a window of `size` tokens, or to the start of their chunk."""

    size: int | None = None
    chunked: bool = False

    def first(self, index: Index) -> Index:
        """The earliest token that the one at `index` sees. It is negative where a window starts before the text."""
        if not self.size:
            return index * 0
        return index - (index % self.size if self.chunked else self.size - 1)

    def kept(self, tokens: int) -> int:
        """How many of so many tokens can still be seen."""
        return min(tokens, self.size or tokens)


class Kind(NamedTuple):
    """How one layer attends."""

    scale: float
    reach: Reach
    sinks: Tensor | None  # [heads]: a score that takes its share of each softmax, and has no value


class Layout(Protocol):
    """How the tokens of one forward pass belong together. Its methods are called once for each layer, in order."""

    @property
    def indices(self) -> Tensor:
        """`[batch, tokens]`: how many tokens precede each one in its own sequence."""
        ...

    def attend(self, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> Tensor:
        """All `[batch, heads, tokens, head size]`."""
        ...

    def recur(self, mixer: Any, hidden: Tensor) -> Tensor:
        """Run a recurrent layer, which is a `Mixer`, on `[batch, tokens, hidden size]`."""
        ...


def _attention(
    ordinary: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    layout: Layout | None = options.pop("layout", None)
    if layout is None:
        if witness := options.pop("witness", None):
            witness(_reach(module, options), attention_mask, key.size(2))
        return ordinary(module, query, key, value, attention_mask, **options)
    scale = options.pop("scaling", None) or query.size(-1) ** -0.5
    kind = Kind(scale, _reach(module, options), options.pop("s_aux", None))
    unknown = [name for name in options.keys() - _HARMLESS_OPTIONS - {"sliding_window"} if _is_set(options[name])]
    if unknown:
        raise UnsupportedError(f"its attention uses {', '.join(unknown)}")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _retempered(module, query, layout.indices)
    return layout.attend(query, key, value, kind).transpose(1, 2), None


def _reach(module: Any, options: dict[str, Any]) -> Reach:
    """From what the layer passes, or else from the configuration. The probe compares it with the model's own mask."""
    if options.get("sliding_window"):
        return Reach(options["sliding_window"])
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
