"""Recurrent and convolutional layers. No mask lets them share a prompt, so a layout runs them from a given state."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rlreason.policy.fast.layout import Layout, layout_of
from rlreason.policy.loading import decoder_blocks

State = dict[tuple[str, int], Tensor]  # each [batch, ...], by its kind and number

RECURRENT_TYPES = {
    "linear_attention",
    "conv",
    "mamba",
    "hybrid",
    "hybrid_sliding",
}  # in a configuration's `layer_types`
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


class Mixer:
    """Stands in for the `forward` of a layer that carries a state from token to token."""

    def __init__(self, module: Any, cache_name: str) -> None:
        self._own_forward, self._cache_name, self._index = module.forward, cache_name, module.layer_idx
        self.layout: Layout | None = None
        self.can_fork = True  # whether it takes a state in training, with its gradient; the probe finds out

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self.layout is None:
            return self._own_forward(*arguments, **options)
        return self.layout.recur(self, arguments[0] if arguments else options["hidden_states"])

    def whole(self, hidden: Tensor) -> Tensor:
        """The output for whole sequences, `[batch, tokens, hidden size]`."""
        return self._own_forward(hidden)

    def run(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:
        """The output and the final state. A single token may overwrite `state`, and has no gradient."""
        cache = _StateCache(state, self._index)
        return self._own_forward(hidden, **{self._cache_name: cache}), cache.state


def install_mixers(model: Any) -> list[Mixer]:
    """Give the model's recurrent layers to the layout of any pass that has one, and mark their blocks."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    installed = []
    for block, layer_type in zip(decoder_blocks(model), layer_types, strict=False):
        mixers = []
        for module in block.children() if layer_type in RECURRENT_TYPES else []:
            if cache_name := _cache_name(module):
                mixers.append(Mixer(module, cache_name))
                module.forward = mixers[-1].forward
        if mixers:
            block.forward = partial(_lending_layout, block.forward, mixers)
            block.is_recurrent = True  # type: ignore[assignment]
        installed += mixers
    return installed


def _cache_name(module: nn.Module) -> str | None:
    """A block's recurrent part is the one that takes a cache, and is not attention."""
    if not hasattr(module, "layer_idx") or hasattr(module, "is_causal"):
        return None
    return next((name for name in _CACHE_NAMES if name in inspect.signature(module.forward).parameters), None)


def _lending_layout(forward: Callable[..., Any], mixers: list[Mixer], *arguments: Any, **options: Any) -> Any:
    """Not every block passes its options on to its recurrent part."""
    for mixer in mixers:
        mixer.layout = layout_of(options["layout"]) if "layout" in options else None
    try:
        return forward(*arguments, **options)
    finally:
        for mixer in mixers:
            mixer.layout = None


class _StateCache:
    """What one recurrent layer asks of transformers' `Cache`, whose own updates are in place and lose the gradient."""

    record_past = False

    def __init__(self, state: State, layer_idx: int) -> None:
        self._initial, self.state, self._index = state, dict(state), layer_idx

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._initial.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._initial.get(("recurrent", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Keep the last inputs, and return the new ones after those that came before."""
        before = self.get_conv_state(layer_idx, state_idx)
        inputs = inputs if before is None else torch.cat([before, inputs], dim=-1)
        self.state["conv", state_idx] = pad(
            inputs[..., -conv_kernel_size:], (max(conv_kernel_size - inputs.size(-1), 0), 0)
        )
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.state["recurrent", state_idx] = state
        return state

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The layout knows each sequence's length."""

    # Older releases of transformers read a layer's states directly.

    def has_previous_state(self, layer_idx: int, state_idx: int | None = None) -> bool:
        return bool(self._initial)

    @property
    def layers(self) -> dict[int, Self]:
        return {self._index: self}

    @property
    def conv_states(self) -> dict[int, Tensor]:
        return {number: state for (kind, number), state in self._initial.items() if kind == "conv"}

    @property
    def recurrent_states(self) -> dict[int, Tensor]:
        return {number: state for (kind, number), state in self._initial.items() if kind == "recurrent"}
