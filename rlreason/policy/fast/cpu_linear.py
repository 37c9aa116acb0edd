"""Faster linear layers on a CPU. The results are the same, up to rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rlreason.policy.loading import dequantised_weight, quantised_layers

# On AMD processors oneDNN multiplies float32 up to twice as fast as torch's default, MKL. On Intel's it is faster only
# in decoding, where it can rearrange a weight once for many small products.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
_PROCESSOR = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
_PREFER_ONEDNN = _HAS_ONEDNN and "AMD" in _PROCESSOR
_SMALLEST_WEIGHT = 2**16  # below this, the call's overhead outweighs the gain


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_onednn(weight):
        return nn.functional.linear(inputs, weight, bias)
    outputs = (OneDNNProduct.apply if torch.is_grad_enabled() else _product)(inputs, weight)
    return outputs if bias is None else outputs + bias


def speed_up_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if _PREFER_ONEDNN and type(layer) is nn.Linear and layer.weight.numel() >= _SMALLEST_WEIGHT:
            layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]


@contextmanager
def prepared_once(model: nn.Module, rearrange: bool = True) -> Iterator[None]:
    """For a decoding loop. On a CPU, bitsandbytes would unpack a weight for each token, and oneDNN rearrange it.

    Of the unquantised weights only those that train are copied, into the room that their gradients take later.
    """
    quantised = {layer for layer in quantised_layers(model).values() if layer.weight.is_cpu}
    trained = {layer for layer in model.modules() if type(layer) is nn.Linear and layer.weight.requires_grad}
    trained = {layer for layer in trained if rearrange and _fits_onednn(layer.weight)}
    originals: dict[Any, Any] = {layer: vars(layer).get("forward") for layer in quantised | trained}
    try:
        for layer in originals:
            weight = dequantised_weight(layer) if layer in quantised else layer.weight.detach()
            if rearrange and _fits_onednn(weight):
                weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
            layer.prepared_weight = weight
            layer.forward = MethodType(_prepared_forward, layer)
        yield
    finally:
        for layer, forward in originals.items():
            vars(layer).pop("prepared_weight", None)
            vars(layer).pop("forward", None)
            if forward:
                layer.forward = forward


def _suits_onednn(weight: Tensor) -> bool:
    return not torch.compiler.is_compiling() and (weight.is_mkldnn or (_PREFER_ONEDNN and _fits_onednn(weight)))


def _fits_onednn(weight: Tensor) -> bool:
    fits = _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_WEIGHT
    return fits and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _prepared_forward(layer: Any, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.prepared_weight, layer.bias)


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`"""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


class OneDNNProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        by_inputs = _product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        by_weight = None if inputs is None else _product(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T)
        return by_inputs, by_weight
