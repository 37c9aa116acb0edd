"""Layouts, which say how the tokens of a pass belong together, and the attention call that goes through them.

A compiled block cannot be handed a Python object that changes with each pass. So a model is handed a *handle*: a
tensor that leads back to the layout. While a block is compiled, attention is one opaque operator that follows it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlreason.policy.fast.kernels.types import Kind, Reach
from rlreason.runtime.precision import deterministic


class Layout(ABC):
    """The tokens of a pass are one row. `attend` and `recur` are called once for each of their layers, in order."""

    indices: Tensor  # [tokens]: how many tokens precede each one in its own sequence
    repeats = False  # whether the next pass is likely to differ from this one only in its values

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> tuple[Tensor, Tensor | None]:
        """Return the output and any log-sum-exp that `backward` needs. The rest are `[tokens, heads, size]`."""

    @abstractmethod
    def recur(self, mixer: Any, hidden: Tensor) -> Tensor:
        """Run a recurrent layer, which is a `Mixer`, on `[1, tokens, hidden size]`."""

    def handle(self) -> Tensor:
        """Return a copy of `indices` that carries this layout, even through autograd, which keeps only the storage."""
        handle = self.indices.clone()
        handle.untyped_storage().layout = self  # type: ignore[attr-defined]
        return handle


def layout_of(handle: Tensor) -> Any:
    return handle.untyped_storage().layout  # type: ignore[attr-defined]


def attend(handle: Tensor, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> Tensor:
    """Attend as the handle's layout says, with a gradient if that is a layout for training."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.to(dtype).contiguous() for states in (query, key, value))
    sinks = None if kind.sinks is None else kind.sinks.float()
    arguments = handle, query, key, value, sinks, kind.scale, kind.reach.size, kind.reach.chunked
    if torch.is_grad_enabled():
        return _Attention.apply(*arguments)
    return (torch.ops.rlreason.attend if torch.compiler.is_compiling() else _forward)(*arguments)[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Any, *kind: Any) -> Tensor:
        run = torch.ops.rlreason.attend if torch.compiler.is_compiling() else _forward
        output, lse = run(handle, query, key, value, sinks, *kind)
        ctx.save_for_backward(handle, query, key, value, output, lse, sinks)
        ctx.kind = kind
        ctx.run = torch.ops.rlreason.attend_backward if torch.compiler.is_compiling() else _backward
        return output

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        by_query, by_key, by_value, *by_sinks = ctx.run(by_output.contiguous(), *ctx.saved_tensors, *ctx.kind)
        return None, by_query, by_key, by_value, by_sinks[0] if by_sinks else None, None, None, None


def _forward(handle: Tensor, query: Tensor, key: Tensor, value: Tensor, *kind: Any) -> tuple[Tensor, Tensor]:
    output, lse = layout_of(handle).attend(query, key, value, _kind(*kind))
    return output.contiguous(), _empty_lse(query) if lse is None else lse


def _backward(by_output: Tensor, handle: Tensor, *saved: Any) -> list[Tensor]:
    query, key, value, output, lse, *kind = saved
    with deterministic(query.device, strictly=True):  # or torch's attention kernels would only warn
        return layout_of(handle).backward(by_output, query, key, value, output, lse, _kind(*kind))


def _kind(sinks: Tensor | None, scale: float, size: int | None, chunked: bool) -> Kind:
    return Kind(scale, Reach(size, chunked), sinks)


def _empty_lse(query: Tensor) -> Tensor:
    return query.new_empty(query.size(1), query.size(0), dtype=torch.float32)


def _forward_shapes(handle: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.size(2)), _empty_lse(query)


def _backward_shapes(by_output: Tensor, handle: Tensor, *saved: Any) -> list[Tensor]:
    query, key, value, _, _, sinks, *_ = saved
    return [given.new_empty(given.shape) for given in (query, key, value, sinks) if given is not None]


def _define(name: str, schema: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # the plain backward pass uses autograd inside
    torch.library.register_fake(f"rlreason::{name}", shapes, lib=_LIBRARY)


_LIBRARY = torch.library.Library("rlreason", "DEF")
_INPUTS = "Tensor handle, Tensor query, Tensor key, Tensor value"
_SAVED = f"{_INPUTS}, Tensor output, Tensor lse"
_KIND = "Tensor? sinks, float scale, int? size, bool chunked"
_define("attend", f"({_INPUTS}, {_KIND}) -> (Tensor, Tensor)", _forward, _forward_shapes)
_define("attend_backward", f"(Tensor by_output, {_SAVED}, {_KIND}) -> Tensor[]", _backward, _backward_shapes)
