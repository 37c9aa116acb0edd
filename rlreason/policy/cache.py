"""Keys and values for decoding: one copy of each prompt's, however many completions continue it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlreason.policy.attention import PackedGroups

_FIRST_CAPACITY = 16


@dataclass
class _Layer:
    """Axes: `P` prompts, `B` unfinished completions, `H` key heads, `D` head size. Keys are float32."""

    prompt_keys: Tensor  # [P, H, longest prompt, D]
    prompt_values: Tensor
    keys: Tensor  # [at least B, H, capacity, D]
    values: Tensor


class GroupCache:
    """The attention layout of a batch that decodes `group_size` completions of each prompt, one token at a time."""

    def __init__(self, prompt_lengths: list[int], group_size: int, device: torch.device) -> None:
        self.prompt_lengths, self.group_size, self.device = prompt_lengths, group_size, device
        self.slots = torch.arange(len(prompt_lengths) * group_size, device=device)  # [B], into the P * G completions
        self.layers: list[_Layer] = []
        padding = torch.arange(max(prompt_lengths)) >= torch.tensor(prompt_lengths)[:, None]
        self._prompt_bias = torch.where(padding, -torch.inf, 0.0)[:, None, None].to(device)
        self._length = self._next_layer = 0

    def prefill(self, prompts: range) -> "_Prefill":
        """The layout for a pass over some of the prompts, packed in one row, that stores their keys and values."""
        return _Prefill(self, prompts)

    def keep(self, unfinished: Tensor) -> Tensor:
        """Drop finished completions by moving the last rows into their places. Returns the old index of each row."""
        count = int(unfinished.sum())
        holes, moved = (~unfinished[:count]).nonzero()[:, 0], count + unfinished[count:].nonzero()[:, 0]
        for layer in self.layers:
            for states in (layer.keys, layer.values):
                states[holes, :, : self._length] = states[moved, :, : self._length]
        order = torch.arange(count, device=self.device).index_put((holes,), moved)
        self.slots = self.slots[order]
        return order

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._next_layer == 0:
            self._length += 1
            self._places = self.slots // self.group_size, slice(None), self.slots % self.group_size
        layer = self.layers[self._next_layer]
        self._next_layer = (self._next_layer + 1) % len(self.layers)
        layer.keys, keys = self._append(layer.keys, key)
        layer.values, values = self._append(layer.values, value)

        # Scores stay in float32: bfloat16 is too coarse for the large ones that some models produce.
        with torch.autocast(self.device.type, enabled=False):
            queries = query.float().reshape(*keys.shape[:2], -1, query.size(-1)) * scale  # [B, H, queries a key, D]
            to_prompt = self._by_row(self._by_prompt(queries) @ layer.prompt_keys.mT + self._prompt_bias)
            weights = torch.cat([to_prompt, queries @ keys.mT], dim=-1).softmax(dim=-1).to(values.dtype)
            on_prompt, on_own = weights.split([to_prompt.size(-1), self._length], dim=-1)
            output = self._by_row(self._by_prompt(on_prompt) @ layer.prompt_values) + on_own @ values
        return output.view(len(query), query.size(1), 1, -1)

    def _append(self, store: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """The store, doubled if it was full, and its filled part."""
        rows, end = len(new), self._length
        if end > store.size(2):
            grown = store.new_empty(rows, store.size(1), max(2 * store.size(2), _FIRST_CAPACITY), store.size(3))
            grown[:, :, : end - 1] = store[:rows]
            store = grown
        store[:rows, :, end - 1 : end] = new
        return store, store[:rows, :, :end]

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """`[B, H, R, X]` to `[P, H, G * R, X]`, so that a group reads its prompt in one matrix product."""
        count, (_, heads, repeats, width) = len(self.prompt_lengths), rows.shape
        grouped = rows.new_zeros(count, heads, self.group_size, repeats, width)
        grouped[self._places] = rows
        return grouped.flatten(2, 3)

    def _by_row(self, grouped: Tensor) -> Tensor:
        return grouped.unflatten(2, (self.group_size, -1))[self._places]


class _Prefill(PackedGroups):
    def __init__(self, cache: GroupCache, prompts: range) -> None:
        super().__init__([(cache.prompt_lengths[index], []) for index in prompts], cache.device)
        self._cache, self._indices, self._next_layer = cache, prompts, 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache = self._cache
        if self._next_layer == len(cache.layers):
            shapes = [(len(cache.prompt_lengths), max(cache.prompt_lengths)), (len(cache.slots), 0)]
            stores = (
                states.new_zeros(rows, states.size(1), length, states.size(3))
                for rows, length in shapes
                for states in (key.float(), value)
            )
            cache.layers.append(_Layer(*stores))
        layer = cache.layers[self._next_layer]
        self._next_layer += 1
        for store, states in ((layer.prompt_keys, key), (layer.prompt_values, value)):
            for index, prompt_states in zip(self._indices, states[0].split(self.sizes, dim=1), strict=True):
                store[index, :, : prompt_states.size(1)] = prompt_states
        return super().attend(query, key, value, scale)
