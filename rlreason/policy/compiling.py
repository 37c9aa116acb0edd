"""What `torch.compile` needs from us. All use of `torch._dynamo` is here."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_MOST_GRAPHS = 256  # torch counts them for the whole process, over all models and sampling settings
_CAPTURED: dict[str, Any] = {"triton.cudagraphs": True, "triton.cudagraph_dynamic_shape_warn_limit": _MOST_GRAPHS}
# Storing what is used twice makes every layer's kernels the same, so that each is built once.
_CALLED: dict[str, Any] = {"realize_reads_threshold": 1, "realize_opcount_threshold": 8, "size_asserts": False}


class CompileError(Exception):
    """There is no compiler, or the function cannot be traced as one graph. Nothing has run."""


def compiled(function: Callable[..., Any], capture: bool) -> Callable[..., Any]:
    """As one graph. With `capture`, torch records a CUDA graph for each shape that it meets, and replays it."""
    graph = torch.compile(function, fullgraph=True, dynamic=False, options=_CAPTURED if capture else _CALLED)

    def run(*arguments: Any) -> Any:
        try:
            if capture:
                torch.compiler.cudagraph_mark_step_begin()
            # Under DDP, torch would cut the graph at each bucket of gradients, although this one has none.
            with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, optimize_ddp=False):
                return graph(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            raise CompileError(next(line for line in f"{error}\n{error!r}".splitlines() if line)) from error

    return run


def same_arguments_again() -> AbstractContextManager[None]:
    """For a call with the objects and shapes of the last one. Checking them anew would take a quarter of a step."""
    return torch.compiler.set_stance(skip_guard_eval_unsafe=True)


def mark_shapes_free(table: Tensor, stores: Iterable[Tensor], states: Iterable[Tensor] = ()) -> None:
    """One compilation serves any number of rows and tokens. A CUDA graph uses the stores where they are."""
    torch._dynamo.maybe_mark_dynamic(table, 0)
    for tensors, axes in ((stores, [0, 2]), (states, [0])):
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
            torch._dynamo.mark_static_address(tensor, guard=False)


class CastWeights:
    """Autocast casts a weight once for a whole loop, but a compiled step would cast it again for every token."""

    def __init__(self) -> None:
        self._kept: dict[nn.Module, nn.Parameter] = {}

    @contextmanager
    def in_place(self, model: nn.Module, dtype: torch.dtype, keep: bool) -> Iterator[None]:
        """Inside, the linear layers have weights in `dtype`. With `keep`, at the same addresses the next time."""
        layers: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]
        originals = {layer: layer.weight for layer in layers if layer.weight.dtype != dtype}
        try:
            for layer, weight in originals.items():
                if layer not in self._kept:
                    self._kept[layer] = nn.Parameter(torch.empty_like(weight, dtype=dtype), requires_grad=False)
                layer.weight = self._kept[layer].copy_(weight)
            yield
        finally:
            for layer, weight in originals.items():
                layer.weight = weight
            if not keep:
                self._kept.clear()
