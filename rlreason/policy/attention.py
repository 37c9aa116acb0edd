"""Attention in which a group's completions share one copy of their prompt.

The model's own layers run unchanged. Only the attention call is ours, through transformers' `AttentionInterface`:
a forward pass that is given a `layout` lets it decide which tokens see which, and any other pass is ordinary.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "rlreason"

# Short completions attend in bundles under one dense mask. A mask costs the square of its size, so bundles are bounded.
_BUNDLE_TOKENS = 256
# Not cuDNN's, which builds a plan for each new shape.
_SHAPE_FREE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HARMLESS_OPTIONS = {"dropout", "position_ids", "use_cache", "cache_position", "return_dict", "is_causal"}


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All `[batch, heads, tokens, head size]`. Called once for each layer, in order."""
        ...


class PackedGroups:
    """One row `[prompt, completion 1, ..., completion G][prompt, ...]`. A completion sees its prompt and itself."""

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> None:
        """Each group is the length of its prompt and the lengths of its completions."""
        self.sizes: list[int] = []
        self.prompts: list[int] = []  # for each segment, the segment that holds its prompt
        self.masks: list[Tensor | None] = []
        for prompt_length, completion_lengths in groups:
            bundles = _bundles(completion_lengths)
            self.prompts += [len(self.sizes)] * (1 + len(bundles))
            self.sizes += [prompt_length, *map(sum, bundles)]
            self.masks += [None, *(_mask(prompt_length, bundle, device) for bundle in bundles)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        queries, keys, values = (states.split(self.sizes, dim=2) for states in (query, key, value))
        outputs = []
        for segment, (prompt, mask) in enumerate(zip(self.prompts, self.masks, strict=True)):
            q, k, v = queries[segment], keys[segment], values[segment]
            if segment != prompt:
                k, v = torch.cat([keys[prompt], k], dim=2), torch.cat([values[prompt], v], dim=2)
                if mask is None:
                    q = torch.cat([queries[prompt], q], dim=2)
            outputs.append(_attend(q, k, v, mask, scale)[:, :, -self.sizes[segment] :].transpose(1, 2))
        return torch.cat(outputs, dim=1).transpose(1, 2)


def _bundles(lengths: Sequence[int]) -> list[list[int]]:
    bundles: list[list[int]] = []
    for length in filter(None, lengths):
        if not bundles or sum(bundles[-1]) + length > _BUNDLE_TOKENS:
            bundles.append([])
        bundles[-1].append(length)
    return bundles


def _mask(prompt_length: int, bundle: list[int], device: torch.device) -> Tensor | None:
    """Additive, so that all layers share one tensor. None for a long completion, which the causal kernel can do."""
    if bundle[0] > max(_BUNDLE_TOKENS, prompt_length):
        return None
    owner = torch.repeat_interleave(torch.tensor(bundle)).to(device)
    visible = (owner[:, None] == owner).tril()
    return pad(torch.where(visible, 0.0, -torch.inf), (prompt_length, 0))


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if not query.is_cpu:  # CUDA's memory-efficient kernel, the one that takes a mask, needs one key head per query head
        key, value = (states.repeat_interleave(query.size(1) // states.size(1), dim=1) for states in (key, value))
    mask = None if mask is None else mask.to(query.dtype)
    with nullcontext() if query.is_cpu else sdpa_kernel(_SHAPE_FREE_KERNELS):
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    layout: Layout | None = options.pop("layout", None)
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.pop("scaling", None) or query.size(-1) ** -0.5
    unknown = [name for name in options.keys() - _HARMLESS_OPTIONS if _is_set(options[name])]
    if unknown:
        raise NotImplementedError(f"its attention uses {', '.join(unknown)}")
    return layout.attend(query, key, value, scale).transpose(1, 2), None


def _is_set(option: object) -> bool:
    return option is not None and option is not False


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
