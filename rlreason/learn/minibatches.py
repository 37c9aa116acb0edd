"""What one optimiser step learns from, and which of its completions this rank runs together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlreason.learn.batching import Piece, packed_cost, padded_cost, plan
from rlreason.policy.model import Policy
from rlreason.rollout import Group, completion_lengths
from rlreason.runtime.distributed import is_sharded, rank, world_size

Shares = list[list[list[Piece]]]  # for each rank, the pieces of each of its micro-batches


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """`N` completions that run in one pass. With no pieces, it is a filler that keeps this rank in step."""

    pieces: list[Piece]

    @cached_property
    def rows(self) -> tuple[list[int], list[int]]:
        """Picks the `N` completions out of a `[P, G]` tensor."""
        return [p.group for p in self.pieces for _ in p.members], [m for p in self.pieces for m in p.members]


Scores = dict[MicroBatch, Tensor]


@dataclass
class MiniBatch:
    """The part of a rollout that one optimiser step learns from. Scores are `[N, T]`, padded to `T` tokens."""

    counted: Tensor  # [P, G], the completions in its loss and denominators, on all ranks
    selected: Tensor  # [P, G], those of them that have a gradient
    with_loss: Tensor  # [P], the groups that have a group loss
    token_budget: int = 0
    micro_batches: list[MicroBatch] = field(default_factory=list)  # this rank's share of the selected
    split: list[MicroBatch] = field(default_factory=list)  # its parts of the groups with a loss that fit in no one pass
    old: Scores = field(default_factory=dict)  # under the step's first weights; a rollout's first pass notes its own
    reference: Scores = field(default_factory=dict)  # under the reference model, if the loss needs one
    teacher: Scores = field(default_factory=dict)  # under the objective's teacher, if it has one

    def cut(self, policy: Policy, groups: Sequence[Group], token_budget: int) -> None:
        """Make micro-batches for this budget. Scores are carried over, as the weights may have moved since."""
        if self.token_budget and (self.token_budget == token_budget or not self.selected.any()):
            return
        self.token_budget = token_budget
        self.micro_batches, self.split = share_out(policy, groups, self.selected, token_budget, self.with_loss)
        for scores in filter(None, (self.old, self.reference, self.teacher)):
            lengths = completion_lengths(groups).tolist()
            rows = {(p, g): row for batch in scores for p, g, row in zip(*batch.rows, scores[batch], strict=True)}
            scores.clear()
            for batch in self.micro_batches:
                own = [rows[p, g][: lengths[p][g]] for p, g in zip(*batch.rows, strict=True)]
                scores[batch] = pad_sequence(own, batch_first=True)


def share_out(
    policy: Policy, groups: Sequence[Group], selected: Tensor, token_budget: int, with_loss: Tensor | None = None
) -> tuple[list[MicroBatch], list[MicroBatch]]:
    """This rank's micro-batches of the `[P, G]` selected, and their parts of the `[P]` with a loss that were split."""
    wholes = []
    for index, (group, chosen) in enumerate(zip(groups, selected.tolist(), strict=True)):
        members = {g: outline.size for g, outline in enumerate(group.outlines) if chosen[g]}
        wholes.append(Piece(index, len(group.prompt.token_ids), members, bool(group.prompt.images)))

    def cost(pieces: Sequence[Piece]) -> float:
        return packed_cost(pieces) if policy.route(pieces[0].has_images).packs else padded_cost(pieces)

    shares = plan(wholes, token_budget, world_size(), cost)
    pieces = Counter(piece.group for share in shares for batch in share for piece in batch)
    split = {group for group, count in pieces.items() if count > 1 and with_loss is not None and with_loss[group]}
    split_shares = [[kept for batch in share if (kept := [p for p in batch if p.group in split])] for share in shares]
    return _mine(policy, shares), _mine(policy, split_shares) if split else []


def _mine(policy: Policy, shares: Shares) -> list[MicroBatch]:
    """DDP needs one backward pass from every rank, and FSDP the same number of passes from each."""
    mine = shares[rank()]
    count = max(1, *map(len, shares if is_sharded(policy) else [mine]))
    return [MicroBatch(pieces) for pieces in mine + [[]] * (count - len(mine))]
