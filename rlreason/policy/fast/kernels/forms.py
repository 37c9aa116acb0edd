"""The interface between the engine and its kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rlreason.policy.fast.kernels.plain_draw import plain_draw
from rlreason.policy.fast.kernels.plain_head import sliced_scores
from rlreason.policy.fast.kernels.plain_packed import PlainPacked
from rlreason.policy.fast.kernels.plain_paged import PlainPaged
from rlreason.policy.fast.kernels.types import HeadOptions, Kind, Pages, Reach, Text


class Paged(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, pages: Pages, kind: Kind) -> Tensor: ...


class Packed(Protocol):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> tuple[Tensor, Tensor | None]: ...

    def backward(
        self, by_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, kind: Kind
    ) -> list[Tensor]: ...


class Kernels(NamedTuple):
    """One form of each kernel. The plain forms, which run on any device, document the arguments."""

    paged: Callable[[Tensor, Tensor, Reach], Paged] = PlainPaged
    packed: Callable[[Sequence[Text], Reach, torch.device], Packed] = PlainPacked
    draw: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = plain_draw
    head: Callable[[Tensor, Tensor, Tensor | None, Tensor, HeadOptions], Tensor] = sliced_scores


PLAIN = Kernels()
