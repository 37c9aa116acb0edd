"""DoRA's linear layers: `length * (W + BA) / norm(W + BA)`, row by row, with the norm as a constant in the gradient.

The weights and their files are peft's. Its own forward pass is replaced, because it cannot unpack NF4 under FSDP, and
finds the norm by way of an identity matrix as wide as the layer.
"""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlreason.policy.loading import dequantised_weight


def set_up_dora(layers: Iterable[Any], is_new: bool) -> None:
    for layer in filter(is_linear_dora, layers):
        for name, lengths in layer.lora_magnitude_vector.items():
            lengths.forward = MethodType(_forward, layer)
            if is_new:  # peft rounds them to the base's dtype, so that training would not start from the base
                lengths.weight.data = weight_norms(layer, name)


def is_linear_dora(layer: Any) -> bool:
    return bool(getattr(layer, "lora_magnitude_vector", None)) and isinstance(layer.base_layer, nn.Linear | Conv1D)


def _forward(layer: Any, inputs: Tensor, *, base_result: Tensor, adapter_name: str, **_: Any) -> Tensor:
    """What the adapter adds to `base_result`."""
    lengths, bias = layer.lora_magnitude_vector[adapter_name], layer.base_layer.bias
    norms = weight_norms(layer, adapter_name)
    scale = lengths.weight / norms.to(lengths.weight.dtype)  # where FSDP rounds the lengths, both round alike
    low_rank = layer.lora_B[adapter_name](layer.lora_A[adapter_name](inputs)) * layer.scaling[adapter_name]
    return (scale - 1) * (base_result if bias is None else base_result - bias) + scale * low_rank


@torch.no_grad()
def weight_norms(layer: Any, name: str) -> Tensor:
    """Return the norm of each row of `W + BA`."""
    base = layer.base_layer
    weight = dequantised_weight(base) if hasattr(base, "quant_state") else base.weight
    weight = weight.T if isinstance(base, Conv1D) else weight
    change = layer.lora_B[name].weight @ layer.lora_A[name].weight
    return torch.linalg.vector_norm(weight.float() + layer.scaling[name] * change.float(), dim=1)
