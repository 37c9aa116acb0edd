"""Keys and values for decoding: one copy of each prompt's, however many completions continue it.

Axes: `S` slots that each decode one completion, `T` their tokens, `P` places that each hold one prompt, `L` its tokens,
`G` seats at a place for the slots that continue it, `H` key heads, `R` query heads for each, `D` head size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlreason.policy.attention import PackedGroups


class Sizes(NamedTuple):
    slots: int
    tokens: int
    places: int
    prompt_tokens: int


@dataclass
class _Layer:
    keys: Tensor  # [S, H, T, D]
    values: Tensor
    prompt_keys: Tensor  # [P, H, L, D]
    prompt_values: Tensor


class SlotCache:
    """Each tensor is exactly as large as `sizes` says, and is reshaped in place, so a step never slices one."""

    def __init__(self, sizes: Sizes, seats: int) -> None:
        self.sizes, self.seats = sizes, seats
        self.layers: list[_Layer] = []  # made by the first prefill, which learns their heads and dtype

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for layer in self.layers for tensor in vars(layer).values())

    def resize(self, sizes: Sizes) -> None:
        """Keep whatever still fits. An address changes only when a tensor becomes larger than it has ever been."""
        for layer in self.layers if sizes != self.sizes else []:
            for store in (layer.keys, layer.values):
                _resize(store, sizes.slots, sizes.tokens)
            for store in (layer.prompt_keys, layer.prompt_values):
                _resize(store, sizes.places, sizes.prompt_tokens)
        self.sizes = sizes

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """Copy some slots' completions into other slots."""
        for layer in self.layers:
            for store in (layer.keys, layer.values):
                store[targets] = store[sources]


def _resize(store: Tensor, rows: int, tokens: int) -> None:
    old_rows, heads, old_tokens, width = store.shape
    if tokens == old_tokens:
        store.resize_(rows, heads, tokens, width)[old_rows:] = 0
        return
    kept = store[:rows, :, :tokens].clone()
    store.resize_(rows, heads, tokens, width).zero_()  # a masked value must still be finite
    store[: len(kept), :, : kept.size(2)] = kept


class Prefill(PackedGroups):
    """The layout of a pass over some prompts, packed in one row, that stores each one's keys and values at a place."""

    def __init__(self, cache: SlotCache, lengths: Sequence[int], places: Sequence[int], device: torch.device) -> None:
        super().__init__([(length, []) for length in lengths], device)
        self._cache, self._next_layer = cache, 0
        self._places = torch.tensor(places).repeat_interleave(torch.tensor(lengths)).to(device)
        self._columns = torch.cat([torch.arange(length) for length in lengths]).to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layers, sizes, device = self._cache.layers, self._cache.sizes, key.device.type
        if self._next_layer == len(layers):
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
            stores = (
                states.new_zeros(rows, states.size(1), tokens, states.size(3), dtype=dtype)
                for rows, tokens in (sizes[:2], sizes[2:])
                for states in (key, value)
            )
            layers.append(_Layer(*stores))
        layer = layers[self._next_layer]
        self._next_layer += 1
        for store, states in ((layer.prompt_keys, key), (layer.prompt_values, value)):
            store[self._places, :, self._columns] = states[0].transpose(0, 1).to(store.dtype)
        return super().attend(query, key, value, scale)


class OneToken:
    """The layout of a pass that adds a token to each slot. It reads nothing on the host.

    Args:
        cache: Filled by a prefill.
        columns: `[S]`, where in its completion each slot's token is.
        seats: `[S]`, each slot's `place * G + seat`, or -1 for an idle slot.
        prompt_lengths: `[S]`
    """

    def __init__(self, cache: SlotCache, columns: Tensor, seats: Tensor, prompt_lengths: Tensor) -> None:
        first, device = cache.layers[0], columns.device
        self._layers, self._next_layer = cache.layers, 0
        self._slots, self._columns = torch.arange(len(columns), device=device), columns
        self._places, self._seats = seats.clamp(min=0) // cache.seats, seats.clamp(min=0) % cache.seats
        seated = seats.new_zeros(1 + len(first.prompt_keys) * cache.seats).scatter(0, seats + 1, self._slots)
        self._seated = seated[1:].view(-1, cache.seats)  # [P, G]; an empty seat computes slot 0 again, unread
        visible = [
            torch.arange(first.prompt_keys.size(2), device=device) < prompt_lengths[:, None],
            torch.arange(first.keys.size(2), device=device) <= columns[:, None],
        ]
        self._bias = torch.where(torch.cat(visible, dim=1), 0.0, -torch.inf)[:, None, None]  # [S, 1, 1, L + T]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layer = self._layers[self._next_layer]
        self._next_layer += 1
        layer.keys[self._slots, :, self._columns] = key[:, :, 0].to(layer.keys.dtype)
        layer.values[self._slots, :, self._columns] = value[:, :, 0].to(layer.values.dtype)

        with torch.autocast(query.device.type, enabled=False):
            queries = query.to(layer.keys.dtype).reshape(len(query), key.size(1), -1, query.size(-1))  # [S, H, R, D]
            to_prompt = self._by_slot(_scores(self._by_place(queries), layer.prompt_keys))
            scores = self._bias.add(torch.cat([to_prompt, _scores(queries, layer.keys)], dim=-1), alpha=scale)
            weights = scores.softmax(dim=-1).to(layer.values.dtype)
            on_prompt, on_own = weights.split([to_prompt.size(-1), layer.keys.size(2)], dim=-1)
            output = self._by_slot(self._by_place(on_prompt) @ layer.prompt_values) + on_own @ layer.values
        return output.reshape(len(query), query.size(1), 1, -1)

    def _by_place(self, rows: Tensor) -> Tensor:
        """From `[S, H, R, X]` to `[P, H, G * R, X]`, so that a group reads its prompt in one matrix product."""
        return rows[self._seated].transpose(1, 2).flatten(2, 3)

    def _by_slot(self, grouped: Tensor) -> Tensor:
        return grouped.unflatten(2, (self._seated.size(1), -1))[self._places, :, self._seats]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """`queries @ keys.mT` in float32: bfloat16 is too coarse for the large scores that some models produce."""
    if keys.is_cpu or keys.dtype == torch.float32:
        return queries.float() @ keys.float().mT
    # Only CUDA has this, which spares it a float32 copy of all the keys for every token.
    return torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, torch.float32).unflatten(0, keys.shape[:2])
