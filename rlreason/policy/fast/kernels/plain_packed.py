"""Attention over a packed row, as a call of torch's fused attention for each long text or bundle of short ones."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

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


class PlainPacked:
    """Serves all the layers of one reach, for one pass. Queries, keys and values are `[tokens, heads, size]`."""

    def __init__(self, texts: Sequence[Text], reach: Reach, device: torch.device) -> None:
        self._device = device
        self.masks: dict[tuple[int, tuple[int, ...], Reach], Tensor] = {}  # shared by the blocks that can
        self._blocks = [block for bundle in _bundles(texts) for block in self._cut(bundle, reach)]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> tuple[Tensor, Tensor | None]:
        """Return the output. This form needs no log-sum-exp for its backward pass."""
        outputs = [_attend(query[b.queries], b.seen(key), b.seen(value), b.mask, kind) for b in self._blocks]
        return torch.cat(outputs), None

    def backward(
        self, by_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, kind: Kind
    ) -> list[Tensor]:
        """Return the gradients by the query, the key, the value and any sinks. Each block runs again for that."""
        sinks = [] if kind.sinks is None else [kind.sinks]
        wholes = [query, key, value, *sinks]
        totals = [whole.new_zeros(whole.shape, dtype=torch.float32) for whole in wholes]
        for block in self._blocks:
            parts = [query[block.queries], block.seen(key), block.seen(value), *sinks]
            parts = [part.detach().requires_grad_() for part in parts]
            with torch.enable_grad():
                again = _attend(
                    parts[0], parts[1], parts[2], block.mask, kind._replace(sinks=parts[3]) if sinks else kind
                )
            gradients = torch.autograd.grad(again, parts, by_output[block.queries])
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
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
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
