"""Products of bfloat16 factors that keep their float32 sums, where rounding the result would lose too much."""

from functools import partial

import torch
from torch import Tensor, nn


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, for factors of one dtype and with the same batch axes. Autocast must be off."""
    if (
        right.is_cpu
        or right.dtype == torch.float32
        or (torch.is_grad_enabled() and left.requires_grad | right.requires_grad)
    ):
        return left.float() @ right.float().mT
    # Only CUDA has this. It runs at bfloat16's speed and copies nothing, but has no backward pass.
    product = torch.bmm(left.reshape(-1, *left.shape[-2:]), right.reshape(-1, *right.shape[-2:]).mT, torch.float32)
    return product.view(*left.shape[:-1], -1)


def float32_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The factors are rounded to bfloat16, as autocast, FSDP and vLLM all round them, but the result is not."""
    with torch.autocast(inputs.device.type, enabled=False):
        outputs = float32_product(inputs.flatten(0, -2).bfloat16(), weight.bfloat16()).view(*inputs.shape[:-1], -1)
        return outputs if bias is None else outputs + bias.bfloat16()


def keep_results_in_float32(layer: nn.Linear) -> None:
    layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return float32_linear(inputs, layer.weight, layer.bias)
