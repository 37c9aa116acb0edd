"""Attention for one new token a row, over a paged cache, in torch's own operators."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rlreason.policy.fast.kernels.types import PAGE, Kind, Pages, Reach


class PlainPaged:
    """Serves all the layers of one reach, for one decoding step.

    Both products are weighted sums of some of the cache's rows, which `embedding_bag` takes without copying a page.

    Args:
        table: `[rows, width]`, a ring of each row's pages: its n-th page is in column `n % width`.
        indices: `[rows]`, how many tokens precede each row's new one.
        reach: That of the layers.
    """

    def __init__(self, table: Tensor, indices: Tensor, reach: Reach) -> None:
        self._table = table
        width = table.size(1)
        index = indices[:, None]
        newest = index // PAGE
        self._pages = table.gather(1, newest % width)[:, 0].long()
        self._places = indices % PAGE

        numbers = newest - (newest - torch.arange(width, device=table.device)) % width
        held = (numbers[:, :, None] * PAGE + torch.arange(PAGE, device=table.device)).flatten(1)
        visible = (held >= reach.first(index).clamp(min=0)) & (held <= index)
        self._bias = torch.where(visible, 0.0, -torch.inf)[:, None]
        self._bags: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, pages: Pages, kind: Kind) -> Tensor:
        """Store the new keys and values, and attend. All are `[rows, heads, size]`."""
        pages.keys[self._pages, :, :, self._places] = key
        pages.values[self._pages, :, self._places] = value

        # The scores stay in float32: bfloat16 is too coarse for the large ones that some models produce.
        rows, heads, _ = query.shape
        width = self._table.size(1)
        repeated = query.float()[:, :, None].expand(-1, -1, width, -1)
        scores = self._weighted_sums(pages.keys.float(), repeated, pages_in_a_sum=1)
        scores = self._bias.add(scores.view(rows, heads, -1), alpha=kind.scale)
        if kind.sinks is None:
            weights = scores.softmax(dim=-1)
        else:
            mass = scores.logsumexp(dim=-1, keepdim=True).logaddexp(kind.sinks.float()[:, None])
            weights = (scores - mass).exp()
        return self._weighted_sums(pages.values, weights.to(value.dtype), pages_in_a_sum=width).view(rows, heads, -1)

    def _weighted_sums(self, store: Tensor, weights: Tensor, pages_in_a_sum: int) -> Tensor:
        """Sum `store` over its third axis, for each row and query head. `weights` is `[rows, heads, ...]`."""
        _, key_heads, depth, _ = store.shape
        heads = weights.size(1)
        sizes = (heads, key_heads, depth, pages_in_a_sum)
        if sizes not in self._bags:
            device = store.device
            key_head = torch.arange(heads, device=device, dtype=torch.int32) // (heads // key_heads)
            matrices = self._table[:, None] * key_heads + key_head[:, None]
            lines = (matrices[..., None] * depth + torch.arange(depth, device=device, dtype=torch.int32)).flatten()
            starts = torch.arange(0, len(lines), depth * pages_in_a_sum, device=device, dtype=torch.int32)
            self._bags[sizes] = lines, starts
        lines, starts = self._bags[sizes]
        return embedding_bag(lines, store.flatten(0, 2), starts, mode="sum", per_sample_weights=weights.flatten())
