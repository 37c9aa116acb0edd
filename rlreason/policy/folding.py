"""Doing an adapter's work on whole weights once for a decoding loop, where peft would do it for every token."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rlreason.policy.dora import norms_kept


def adapted_stacks(model: nn.Module) -> list[Any]:
    """peft's layers that each adapt one stack of experts' matrices."""
    wrappers: list[Any] = [module for module in model.modules() if hasattr(module, "get_delta_factors")]
    return [wrapper for wrapper in wrappers if wrapper.get_param().ndim == 3]


@contextmanager
def adapter_folded(model: nn.Module) -> Iterator[None]:
    """Inside, the model gives the same results, but it cannot train or serve as the reference."""
    with ExitStack() as undo:
        undo.enter_context(norms_kept(model))
        for layer in adapted_stacks(model):
            # The experts are most of a model, so a device has no room for a second copy. Subtracting would round them.
            weight = layer.get_param().data
            undo.callback(weight.copy_, weight.to("cpu", copy=True))
            left, right, scaling = layer.get_delta_factors("default")
            with torch.autocast(weight.device.type, enabled=False):
                weight.baddbmm_(left.detach(), right.detach(), alpha=scaling)
            undo.callback(layer.merged_adapters.clear)
            layer.merged_adapters.append("default")
        yield
