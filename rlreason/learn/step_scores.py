"""The scores of all the completions of one optimiser step, for an objective's step-wide statistics."""

import random
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from rlreason.errors import require
from rlreason.learn.loss import PolicyLoss
from rlreason.learn.minibatches import MicroBatch, MiniBatch, share_out
from rlreason.learn.scores import Passes
from rlreason.rollout import completion_lengths
from rlreason.runtime.distributed import summed


class StepScores:
    """Like `TokenScores`, but on the CPU and for all `N` completions of an optimiser step. Every rank has the same.

    Reading `current` or `entropy` costs one forward pass over all of them, as does `old` in a rollout's first update.
    The rest is free. `old`, `reference` and `teacher` may be 0 for completions that the objective lets the step skip.
    """

    mask: Tensor
    is_on_policy: bool  # the present weights drew the samples, so `sampler` is `current` but for rounding
    generator: torch.Generator  # seeded by the run's seed, the step and the update
    settings: PolicyLoss  # the run's

    def __init__(
        self, passes: Passes, minibatch: MiniBatch, is_on_policy: bool, seed: str, settings: PolicyLoss
    ) -> None:
        self.settings = settings
        self._passes = passes
        self._minibatch = minibatch
        self._places = minibatch.counted.flatten().cumsum(0).view_as(minibatch.counted) - 1
        lengths = completion_lengths(passes.groups)[minibatch.counted]
        self.mask = torch.arange(int(lengths.max())) < lengths[:, None]
        self.is_on_policy = is_on_policy
        self.generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))

    @cached_property
    def sampler(self) -> Tensor:
        return self._passes.sampled(self._minibatch.counted.nonzero().tolist())

    @property
    def current(self) -> Tensor:
        return self._measured[..., 0]

    @property
    def entropy(self) -> Tensor | None:
        return self._measured[..., 1] if self._passes.with_entropy else None

    @cached_property
    def old(self) -> Tensor:
        return self._whole(self._minibatch.old.items()) if self._minibatch.old else self.current

    @cached_property
    def reference(self) -> Tensor | None:
        return self._whole(self._minibatch.reference.items()) if self._minibatch.reference else None

    @cached_property
    def teacher(self) -> Tensor | None:
        return self._whole(self._minibatch.teacher.items()) if self._minibatch.teacher else None

    @cached_property
    def _measured(self) -> Tensor:
        passes = self._passes
        batches, _ = share_out(passes.policy, passes.groups, self._minibatch.counted, self._minibatch.token_budget)
        return self._whole(((batch, passes.current_and_entropy(batch)) for batch in batches), 2)

    def _whole(self, parts: Iterable[tuple[MicroBatch, Tensor]], *depth: int) -> Tensor:
        whole = torch.zeros(*self.mask.shape, *depth)
        for batch, scores in parts:
            if batch.pieces:
                whole[self._places[batch.rows], : scores.size(1)] = scores.float().cpu()
        return summed(whole, self._passes.policy.device)

    def _share(self, prepared: dict[str, Tensor], batch: MicroBatch, like: Tensor) -> dict[str, Tensor]:
        """The micro-batch's part of each, to go with its `[N, T]` tensor `like`."""
        require(isinstance(prepared, dict), "An objective's prepare must return a dictionary of tensors.")
        rows, shares = self._places[batch.rows], {}
        for name, value in prepared.items():
            require(
                torch.is_tensor(value) and value.shape == self.mask.shape[: value.ndim],
                f"An objective's prepare must return tensors that are scalars, [N] or [N, T], and '{name}' is not.",
            )
            shares[name] = value[(rows, slice(like.size(1)))[: value.ndim]].to(like.device)
        return shares
