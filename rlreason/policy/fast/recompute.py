"""Not keeping the activations that one elementwise operation can make again: nearly half of a gated block's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import silu

# Each of these nodes keeps its inputs for its own backward pass, which comes after that of whatever used its result.
_RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: silu(node._saved_self),
}


def recomputing_cheap_activations() -> saved_tensors_hooks:
    return saved_tensors_hooks(_pack, lambda fetch: fetch())


def _pack(saved: Tensor) -> Callable[[], Tensor]:
    whole = saved if saved._base is None else saved._base  # a linear layer saves a flattened view of its input
    node: Any = saved.grad_fn and whole.grad_fn
    plain = whole.is_contiguous() and whole.is_floating_point() and whole.dtype == saved.dtype
    # A product with a frozen factor keeps only that factor.
    if plain and node and node.name() in _RECIPES and all(source for source, _ in node.next_functions):
        view = saved.shape, saved.stride(), saved.storage_offset()
        return lambda: _RECIPES[node.name()](node).contiguous().as_strided(*view)
    kept = saved.detach()
    return lambda: kept
