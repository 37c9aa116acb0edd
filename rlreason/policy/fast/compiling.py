"""Compiling one decoder block, whose graph then serves all that are like it, at any number of tokens.

A graph is only ever built from one fixed example, and is compared there with the uncompiled block. So no unchecked
graph runs, and a resumed run gets the kernels of an unbroken one, whatever sizes it meets first.

To replace the `forward` of a layer inside a block, use a bound method: torch ties a graph to each `partial` object.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental._config as shape_settings
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from rlreason.policy.fast.kernels.check import compare, reason_for
from rlreason.policy.fast.layout import layout_of
from rlreason.policy.fast.replay import Replay, tensors_in, watched_inductor, watching

logger = logging.getLogger(__name__)

Forward = Callable[..., Any]
Example = tuple[tuple[Any, ...], dict[str, Any]]

_MOST_BUILDS = 12  # a model whose blocks all differ would compile for many minutes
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
        self._compiled = torch.compile(
            _traced, fullgraph=True, dynamic=True, backend=watched_inductor, options=_BUILDING
        )
        self._fallbacks = fallbacks
        self._examples: dict[nn.Module, Example] = {}
        self._is_recording = False
        self._builds = 0
        self._said: set[str] = set()
        self._failed: set[bool] = set()  # whether passes with a gradient, or those without, cannot be compiled
        self._given_up: set[tuple[nn.Module, bool]] = set()  # a block, and whether it records a gradient
        self._replays: dict[nn.Module, Replay] | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside, a pass leaves each block's arguments as its example."""
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Inside, the blocks keep their weights and their form, so a decoding step can repeat the last one's calls."""
        self._replays = {}
        try:
            yield
        finally:
            self._replays = None

    def replay(self, block: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        """Return the block's output if its last call in this decoding loop can be repeated for these arguments."""
        replay = self._replays.get(block) if self._replays else None
        if replay and "layout" in options and layout_of(options["layout"]).repeats:
            return replay.run(tensors_in(args, options))
        return None

    def run(self, block: nn.Module, forward: Forward, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        options = _unviewed(options)
        if self._replays is None or not layout_of(options["layout"]).repeats:
            return self._run(block, forward, args, options)
        with watching() as calls:
            output = self._run(block, forward, args, options)
        replay = Replay.of(calls[0], tensors_in(args, options), output) if len(calls) == 1 else None
        if replay:
            self._replays[block] = replay
        return output

    def _run(self, block: nn.Module, forward: Forward, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._is_recording:
            alike = (given[0] for given, _ in self._examples.values() if given[0].shape == args[0].shape)
            self._examples[block] = (next(alike, args[0]), *args[1:]), options  # one hidden state serves all
        trains = torch.is_grad_enabled()
        is_single = options["layout"].numel() == 1  # torch would build a graph of its own for that size
        if self._is_recording or is_single or trains in self._failed:
            return forward(*args, **options)

        output = self._run_built(forward, args, options)
        if output is None and (block, trains) not in self._given_up:
            if self._builds < _MOST_BUILDS:
                self._build(block, forward)
                output = None if trains in self._failed else self._run_built(forward, args, options)
            if output is None and trains not in self._failed:
                self._given_up.add((block, trains))
                self._fall_back("Some passes run uncompiled", "their blocks or arguments differ from the rest")
        return forward(*args, **options) if output is None else output

    def _run_built(self, forward: Forward, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._compiled(forward, _like_any_block(args), options)

    def _build(self, block: nn.Module, forward: Forward) -> None:
        """Compile the block as it is set up now, and give up on such passes unless it equals the uncompiled one."""
        passes = "Training" if torch.is_grad_enabled() else "Inference"
        (hidden, *rest), options = self._examples[block]
        args = _like_any_block((hidden.detach(), *rest))
        is_rounded = torch.is_autocast_enabled(hidden.device.type)
        try:
            with (
                torch._dynamo.config.patch(_TRACING),
                # Sizes that are equal in the example need not stay so.
                shape_settings.patch(use_duck_shape=False),  # type: ignore[attr-defined]
                saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # hides the trial from checkpointing
            ):
                if self._run_built(forward, args, options) is not None:  # it is the pass that differs, not the block
                    return
                logger.info(f"Compiling a block for {passes.lower()}.")
                self._builds += 1
                actual = _results(block, args[0], self._compiled(forward, args, options))
                expected = _results(block, args[0], forward(*args, **options))
            for own, plain in zip(actual, expected, strict=True):
                compare(own[None], plain[None], 0.05 if is_rounded else 1e-3)
        except Exception as error:  # no compiler, or a block that cannot be traced as one graph
            torch.compiler.reset()  # so that no later pass takes the graph
            reason = reason_for(error)
            self._failed.add(torch.is_grad_enabled())
            self._fall_back(f"{passes} runs uncompiled", reason)

    def _fall_back(self, outcome: str, reason: str) -> None:
        self._fallbacks["compiling"] = reason
        if outcome not in self._said:
            self._said.add(outcome)
            logger.warning(f"{outcome}, and slower, because {reason}.")


def _unviewed(options: dict[str, Any]) -> dict[str, Any]:
    """Detach the tensors that need no gradient. Given a view, torch would tie the graph to the shape of its base."""

    def detached(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(detached, value))
        return value.detach() if isinstance(value, Tensor) and not value.requires_grad else value

    return {name: detached(value) for name, value in options.items()}


def _like_any_block(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make the states need a gradient in training. Frozen embeddings give none, which would take a graph of its own."""
    if not torch.is_grad_enabled():
        return args
    return tuple(
        each.detach().requires_grad_()
        if torch.is_tensor(each) and each.is_floating_point() and not each.requires_grad
        else each
        for each in args
    )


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
