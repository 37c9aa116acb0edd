"""Calling a compiled block's graph directly, where torch would check anew that it fits the block and its arguments.

That check takes as long as a small block's work. Within one decoding loop, only the arguments' values change.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class GraphCall(NamedTuple):
    graph: Callable[..., Any]
    inputs: tuple[Any, ...]
    outputs: Any


_calls: ContextVar[list[GraphCall] | None] = ContextVar("calls", default=None)


def watched_inductor(module: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """A backend for `torch.compile`: its default one, with calls that `watching` can see."""
    graph = torch._inductor.compile(module, inputs, options)

    def run(*inputs: Any) -> Any:
        outputs = graph(*inputs)
        calls = _calls.get()
        if calls is not None:
            calls.append(GraphCall(graph, inputs, outputs))
        return outputs

    return run


@contextmanager
def watching() -> Iterator[list[GraphCall]]:
    calls: list[GraphCall] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


class Replay(NamedTuple):
    """One block's call of its graph, for arguments of the same shapes."""

    shapes: list[torch.Size]
    graph: Callable[..., Any]
    inputs: list[Any]  # the weights and the sizes, with gaps
    gaps: dict[int, int]  # from each gap's place to that of the argument that fills it

    @classmethod
    def of(cls, call: GraphCall, arguments: list[Tensor], output: Any) -> "Replay | None":
        """Return None unless the graph took only weights and these arguments, and gave only the block's output."""
        places = {id(argument): place for place, argument in enumerate(arguments)}
        gaps = {gap: places[id(given)] for gap, given in enumerate(call.inputs) if id(given) in places}
        inputs = [None if gap in gaps else given for gap, given in enumerate(call.inputs)]
        is_closed = len(places) == len(arguments) and all(
            isinstance(each, nn.Parameter | int | None) for each in inputs
        )
        if is_closed and len(call.outputs) == 1 and call.outputs[0] is output:
            return cls([argument.shape for argument in arguments], call.graph, inputs, gaps)
        return None

    def run(self, arguments: list[Tensor]) -> Tensor | None:
        """Return None if the arguments have other shapes."""
        if self.shapes != [argument.shape for argument in arguments]:
            return None
        inputs = self.inputs.copy()
        for gap, place in self.gaps.items():
            inputs[gap] = arguments[place]
        return self.graph(*inputs)[0]


def tensors_in(args: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *options.values()):
        if type(value) is Tensor:
            found.append(value)
        elif type(value) is tuple:
            found += [each for each in value if type(each) is Tensor]
    return found
