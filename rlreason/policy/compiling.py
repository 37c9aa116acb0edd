"""Compiling one decoder block, whose graph then serves all that are like it, at any number of tokens.

A graph is only ever built from one fixed example, and is compared there with the uncompiled block. So no unchecked
graph runs, and a resumed run gets the kernels of an unbroken one, whatever sizes it meets first.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental._config as shape_settings
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from rlreason.policy.kernels.check import compare, reason_for

logger = logging.getLogger(__name__)

Forward = Callable[..., Any]
Example = tuple[tuple[Any, ...], dict[str, Any]]

_TRACING = {
    "recompile_limit": 256,  # torch counts the graphs of all models together
    "specialize_float": True,  # or a block's constants become inputs on the host, which a CUDA graph cannot take
    "optimize_ddp": False,  # which would cut the graph at each bucket of gradients
    "skip_fsdp_guards": False,  # or one graph would be taken for blocks that differ
}
_BUILDING: dict[str, Any] = {
    "deterministic": True,  # no kernel is chosen by a timing
    "emulate_precision_casts": True,  # fused kernels round where the model's own operators do
    "triton.mix_order_reduction": False,  # it would tie a graph to a range of sizes
    "size_asserts": False,
}


def _traced(forward: Forward, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Give None if no graph fits the call, since torch then runs this as plain Python."""
    return forward(*args, **options) if torch.compiler.is_compiling() else None


class BlockCompiler:
    """Runs blocks compiled where it can. It notes in `fallbacks` why it cannot."""

    def __init__(self, fallbacks: dict[str, str]) -> None:
        self._compiled = torch.compile(_traced, fullgraph=True, dynamic=True, options=_BUILDING)
        self._fallbacks = fallbacks
        self._examples: dict[nn.Module, Example] = {}
        self._is_recording = False
        self._has_failed = False
        self._given_up: set[tuple[nn.Module, bool]] = set()  # a block, and whether it records a gradient

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside, a pass leaves each block's arguments as its example."""
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def run(self, block: nn.Module, forward: Forward, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._is_recording:
            alike = (given[0] for given, _ in self._examples.values() if given[0].shape == args[0].shape)
            self._examples[block] = (next(alike, args[0]), *args[1:]), options  # one hidden state serves all
        # torch would build a graph of its own for a single token.
        if self._is_recording or self._has_failed or options["layout"].numel() == 1:
            return forward(*args, **options)

        output = self._run_built(forward, args, options)
        mode = block, torch.is_grad_enabled()
        if output is None and mode not in self._given_up and self._build(block, forward):
            output = self._run_built(forward, args, options)
            if output is None:
                self._given_up.add(mode)
                self._fall_back("some passes give its blocks other arguments than a pass of text does", "in those")
        return forward(*args, **options) if output is None else output

    def _run_built(self, forward: Forward, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._compiled(forward, _like_any_block(args), options)

    def _build(self, block: nn.Module, forward: Forward) -> bool:
        """Compile the block as it is set up now, and return whether it then equals the uncompiled one."""
        logger.info(f"Compiling a block for {'training' if torch.is_grad_enabled() else 'passes without a gradient'}.")
        (hidden, *rest), options = self._examples[block]
        args = _like_any_block((hidden.detach(), *rest))
        is_rounded = torch.is_autocast_enabled(hidden.device.type)
        try:
            with (
                torch._dynamo.config.patch(_TRACING),
                shape_settings.patch(use_duck_shape=False),  # sizes that are equal in the example need not stay so
                saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # hides the trial from checkpointing
            ):
                actual = _results(block, args[0], self._compiled(forward, args, options))
                expected = _results(block, args[0], forward(*args, **options))
            for own, plain in zip(actual, expected, strict=True):
                compare(own[None], plain[None], 0.05 if is_rounded else 1e-3)
        except Exception as error:  # no compiler, or a block that cannot be traced as one graph
            reason = reason_for(error)
            self._has_failed = True
            torch.compiler.reset()  # so that no other model takes the graph
            self._fall_back(reason, "at all")
        return not self._has_failed

    def _fall_back(self, reason: str, where: str) -> None:
        if self._fallbacks.get("compiling") != reason:
            warnings.warn(f"model.compile has no effect {where}, because {reason}.", stacklevel=1)
        self._fallbacks["compiling"] = reason


def _like_any_block(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With frozen embeddings the first block's input needs no gradient, which would take a graph of its own."""
    if torch.is_grad_enabled() and not args[0].requires_grad:
        return args[0].detach().requires_grad_(), *args[1:]
    return args


def _results(block: nn.Module, hidden: Tensor, output: Any) -> list[Tensor]:
    """Return a block's output and, in training, the gradients by its input and by its weights."""
    output = output if isinstance(output, Tensor) else output[0]
    if not torch.is_grad_enabled():
        return [output]
    weights = [weight for weight in block.parameters() if weight.requires_grad]
    by_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    with torch.autocast(hidden.device.type, enabled=False):
        by_hidden, *by_weights = torch.autograd.grad(output, [hidden, *weights], by_output, materialize_grads=True)
    return [output.detach(), by_hidden, torch.cat([gradient.flatten() for gradient in (*by_weights, by_hidden[0, 0])])]
