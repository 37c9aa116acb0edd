"""Attention over a packed row, as a call of torch's fused attention for each long text or bundle of short ones."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from rlreason.policy.fast.kernels.types import Kind, Reach, Text

# Short completions attend in bundles under one dense mask. A mask costs the square of its size, so bundles are bounded.
_BUNDLE_TOKENS = 256
# Not cuDNN's, which builds a plan for each new shape.
_SHAPE_FREE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Block(NamedTuple):
    """The queries of one call, and the keys that they can see."""

    queries: slice
    prefix: slice
    own: slice
    mask: Tensor | None  # None if it is simply causal

    def seen(self, states: Tensor) -> Tensor:
        return torch.cat([states[self.prefix], states[self.own]])

    @property
    def padding(self) -> int:
        """The queries to put first, since the causal kernel needs one for every key."""
        keys = self.prefix.stop - self.prefix.start + self.own.stop - self.own.start
        return keys - (self.queries.stop - self.queries.start) if self.mask is None else 0

    def padded(self, states: Tensor) -> Tensor:
        return _heads_first(pad(states[self.queries], (0, 0, 0, 0, self.padding, 0)))

    def options(self, query: Tensor, kind: Kind) -> dict[str, Any]:
        mask = None if self.mask is None else self.mask.to(query.dtype)
        return {"dropout_p": 0.0, "is_causal": mask is None, "attn_mask": mask, "scale": kind.scale}


class PlainPacked:
    """Serves all the layers of one reach, for one pass. Queries, keys and values are `[tokens, heads, size]`."""

    def __init__(self, texts: Sequence[Text], reach: Reach, device: torch.device) -> None:
        self._device = device
        self.masks: dict[tuple[int, tuple[int, ...], Reach], Tensor] = {}  # shared by the blocks that can
        self._blocks = [block for bundle in _bundles(texts) for block in self._cut(bundle, reach)]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> tuple[Tensor, Tensor | None]:
        """Return the output and, if the backward pass can use it, the `[heads, tokens]` log-sum-exp."""
        if not _has_own_backward(query, value, kind):
            outputs = [_attend(query[b.queries], b.seen(key), b.seen(value), b.mask, kind) for b in self._blocks]
            return torch.cat(outputs), None
        output = torch.empty_like(query)
        lse = query.new_empty(query.size(1), len(query), dtype=torch.float32)
        for block in self._blocks:
            inputs = block.padded(query), _heads_first(block.seen(key)), _heads_first(block.seen(value))
            own, own_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, **block.options(query, kind)
            )
            output[block.queries] = own[0, :, block.padding :].transpose(0, 1)
            lse[:, block.queries] = own_lse[0, :, block.padding :]
        return output, lse

    def backward(
        self, by_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, kind: Kind
    ) -> list[Tensor]:
        """Return the gradients by the query, the key, the value and any sinks."""
        sinks = [] if kind.sinks is None else [kind.sinks]
        wholes = [query, key, value, *sinks]
        totals = [whole.new_zeros(whole.shape, dtype=torch.float32) for whole in wholes]
        for block in self._blocks:
            if _has_own_backward(query, value, kind):
                gradients = _cpu_gradients(block, by_output, query, key, value, output, lse, kind)
            else:
                gradients = _recomputed_gradients(block, by_output, query, key, value, kind)
            totals[0][block.queries] = gradients[0]
            shared = block.prefix.stop - block.prefix.start
            for total, gradient in zip(totals[1:3], gradients[1:3], strict=True):
                total[block.prefix] += gradient[:shared]
                total[block.own] += gradient[shared:]
            if sinks:
                totals[3] += gradients[3]
        return [total.to(whole.dtype) for total, whole in zip(totals, wholes, strict=True)]

    def _cut(self, bundle: list[Text], reach: Reach) -> Iterator[_Block]:
        """Yield a bundle's blocks. A long text under a window is cut, so that no part gets keys that it cannot see."""
        start, _, prefix_start, prefix_length = bundle[0]
        lengths = tuple(text.length for text in bundle)
        if reach.kept(prefix_length + max(lengths)) == prefix_length + max(lengths):
            reach = Reach()
        parts = [lengths]
        if reach.size and len(lengths) == 1:
            step = max(_BUNDLE_TOKENS, reach.size // 2)
            parts = [(min(step, lengths[0] - done),) for done in range(0, lengths[0], step)]
        done = 0
        for part in parts:
            before = prefix_length + done
            first = max(reach.first(before), 0)
            shape = before - first, part, reach
            # The causal kernel needs no mask, but computes a row for every key. That suits a long completion.
            is_causal = not reach.size and (not before or part[0] > max(_BUNDLE_TOKENS, before))
            if not is_causal and shape not in self.masks:
                self.masks[shape] = _mask(*shape, self._device)
            end = start + done + sum(part)
            yield _Block(
                queries=slice(start + done, end),
                prefix=slice(prefix_start + min(first, prefix_length), prefix_start + prefix_length),
                own=slice(start + max(first - prefix_length, 0), end),
                mask=None if is_causal else self.masks[shape],
            )
            done += sum(part)


def _has_own_backward(query: Tensor, value: Tensor, kind: Kind) -> bool:
    """Whether the CPU's kernel fits, whose backward pass can be called without running the block again."""
    return query.is_cpu and kind.sinks is None and query.size(2) == value.size(2)


def _cpu_gradients(
    block: _Block, by_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, kind: Kind
) -> Sequence[Tensor]:
    by_query, by_key, by_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        block.padded(by_output),
        block.padded(query),
        _heads_first(block.seen(key)),
        _heads_first(block.seen(value)),
        block.padded(output),
        block.padded(lse.T[..., None])[..., 0],
        **block.options(query, kind),
    )
    return [gradient[0].transpose(0, 1) for gradient in (by_query[:, :, block.padding :], by_key, by_value)]


def _recomputed_gradients(
    block: _Block, by_output: Tensor, query: Tensor, key: Tensor, value: Tensor, kind: Kind
) -> Sequence[Tensor]:
    parts = [query[block.queries], block.seen(key), block.seen(value), kind.sinks]
    inputs = [part.detach().requires_grad_() for part in parts if part is not None]
    query, key, value, *sinks = inputs
    with torch.enable_grad():
        again = _attend(query, key, value, block.mask, kind._replace(sinks=sinks[0]) if sinks else kind)
    return torch.autograd.grad(again, inputs, by_output[block.queries])


def _heads_first(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _bundles(texts: Sequence[Text]) -> list[list[Text]]:
    """Join neighbouring short texts that have the same prefix."""
    bundles: list[list[Text]] = []
    for text in texts:
        is_sibling = bundles and text.prefix_length and bundles[-1][0][2:] == text[2:]
        if is_sibling and text.start + text.length - bundles[-1][0].start <= _BUNDLE_TOKENS:
            bundles[-1].append(text)
        else:
            bundles.append([text])
    return bundles


def _mask(before: int, lengths: tuple[int, ...], reach: Reach, device: torch.device) -> Tensor:
    """Make the additive mask for texts of `lengths` that all follow the same `before` tokens."""
    owners = torch.repeat_interleave(torch.tensor(lengths)).to(device)
    indices = torch.cat([before + torch.arange(length) for length in lengths]).to(device)
    visible = pad((owners[:, None] == owners).tril(), (before, 0), value=True)
    if reach.size:
        visible &= torch.cat([torch.arange(before, device=device), indices]) >= reach.first(indices)[:, None]
    return torch.where(visible, 0.0, -torch.inf)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, kind: Kind) -> Tensor:
    tokens = len(query)
    width = value.size(-1)
    query, key, value = map(_heads_first, (query, key, value))
    if kind.sinks is not None:
        query, key, value = _with_sink(query, key, value, kind.sinks / kind.scale)
        mask = None if mask is None else pad(mask, (1, 0))
    if mask is None and tokens < key.size(2):
        query = pad(query, (0, 0, key.size(2) - tokens, 0))
    if not query.is_cpu:  # CUDA's memory-efficient kernel, the one that takes a mask, needs one key head per query head
        key, value = (states.repeat_interleave(query.size(1) // states.size(1), dim=1) for states in (key, value))
    mask = None if mask is None else mask.to(query.dtype)
    with nullcontext() if query.is_cpu else sdpa_kernel(_SHAPE_FREE_KERNELS):
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=kind.scale, enable_gqa=True
        )
    return output[0, :, -tokens:, :width].transpose(0, 1)


def _with_sink(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add a first key, whose value is 0, that reads the sink from a new feature of the queries."""
    width = query.size(-1)
    more = 8  # fused kernels need a multiple of 8
    feature = pad(sinks[:, None, None].to(query.dtype), (0, more - 1)).expand(*query.shape[:-1], more)
    key, value = (pad(states, (0, more, 1, 0)) for states in (key, value))
    key[:, :, 0, width] = 1
    return torch.cat([query, feature], dim=-1), key, value
