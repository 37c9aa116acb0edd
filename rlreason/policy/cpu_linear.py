"""Faster linear layers on AMD processors, where oneDNN multiplies float32 twice as fast as torch's default, MKL."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 2**16  # below this, the call's overhead outweighs the gain


def speed_up_linear_layers(model: nn.Module) -> None:
    processor = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "")
    if torch.backends.mkldnn.is_available() and any(brand in processor for brand in ("AMD", "EPYC", "Ryzen")):
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= _SMALLEST_WEIGHT:
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.dtype != torch.float32 or not inputs.is_cpu or torch.is_autocast_enabled("cpu"):
        return nn.Linear.forward(layer, inputs)
    outputs = (OneDNNProduct.apply if torch.is_grad_enabled() else _product)(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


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
