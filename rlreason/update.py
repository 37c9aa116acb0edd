"""From a rollout to gradients. How the work is cut into micro-batches and ranks never changes the result."""

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlreason.advantage import AdvantageCallback
from rlreason.batching import Piece, packed_cost, padded_cost, plan
from rlreason.distributed import is_sharded, rank, summed, world_size
from rlreason.errors import SamplerError
from rlreason.functional import aggregation_weights
from rlreason.group_loss import GroupLoss
from rlreason.loss import PolicyLoss, TokenScores
from rlreason.policy.model import Policy
from rlreason.policy.passes import Branches
from rlreason.rollout import Rollout
from rlreason.sampling import SamplingSettings


@dataclass
class MicroBatch:
    """`N` completions padded to `T` tokens. With no pieces, it is a filler that keeps this rank in step."""

    pieces: list[Piece]
    old: Tensor | None = None  # [N, T]
    reference: Tensor | None = None  # [N, T]
    rows: tuple[list[int], list[int]] = field(init=False)  # picks the N completions out of a [P, G] tensor

    def __post_init__(self) -> None:
        self.rows = [p.group for p in self.pieces for _ in p.members], [m for p in self.pieces for m in p.members]


@dataclass
class MiniBatch:
    """The part of a rollout that one optimiser step learns from."""

    counted: Tensor  # [P, G], the completions in its loss and denominators, on all ranks
    micro_batches: list[MicroBatch]  # this rank's share of those that have a gradient
    split: list[MicroBatch]  # its parts of the groups that have a group loss and fit in no single micro-batch


@dataclass
class Learner:
    policy: Policy
    reference: Policy | None  # None with an adapter, or if nothing needs one
    advantage: AdvantageCallback
    loss: PolicyLoss
    sampling: SamplingSettings
    token_budget: int
    max_logprob_gap: float

    def minibatches(self, rollout: Rollout, count: int) -> list[MiniBatch]:
        """Cut the rollout by groups, and score what must be scored before the weights move."""
        counted = ~rollout.truncated if self.loss.mask_truncated else torch.ones_like(rollout.truncated)
        if not counted.any():
            warnings.warn(
                "All of a step's completions were cut off and masked. Raise model.max_new_tokens.", stacklevel=1
            )
        minibatches: list[MiniBatch] = []
        for groups in torch.arange(len(counted)).tensor_split(count):
            selected = torch.zeros_like(counted).index_fill(0, groups, True) & counted
            minibatch = self._minibatch(rollout, selected)
            for batch in minibatch.micro_batches:
                # The first optimiser step is on-policy: its own forward pass gives its old log-probabilities.
                batch.old = self._logprobs(self.policy, rollout, batch) if minibatches else None
                batch.reference = self._reference_logprobs(rollout, batch) if self.loss.kl_weight else None
            minibatches.append(minibatch)
        return minibatches

    def accumulate(
        self, rollout: Rollout, minibatch: MiniBatch, backward: Callable[[Tensor, bool], None]
    ) -> dict[str, float]:
        """Leave the mini-batch's gradient on the weights. `backward` is told which loss is this rank's last."""
        device = self.policy.device
        lengths = rollout.lengths * minibatch.counted
        weights = aggregation_weights(lengths, self.loss.aggregation, self.sampling.max_new_tokens)
        advantages = rollout.advantages * self.advantage.uses_policy_loss
        rewards = rollout.rewards.among(minibatch.counted)
        group_loss = GroupLoss(self.advantage, rewards, self._split_means(rollout, minibatch))
        names = ["loss", "gap", "tokens", "clip_share", *(["kl"] if self.loss.kl_weight else [])]
        totals = dict.fromkeys(names, torch.zeros((), device=device))

        for batch in minibatch.micro_batches:
            scores = self._scores(rollout, batch)
            loss = 0 * scores.current.sum()
            if batch.pieces:
                token_losses, figures = self.loss.per_token(scores, advantages[batch.rows].float().to(device))
                loss = token_losses.sum(dim=1).mul(weights[batch.rows].float().to(device)).sum()
                figures |= {"loss": loss, "gap": (scores.old - scores.sampler).abs(), "tokens": scores.mask}
                totals = {name: total + figures[name].detach().sum() for name, total in totals.items()}
                loss = loss + group_loss.surrogate(batch.rows, scores, loss)
            backward(loss * world_size(), batch is minibatch.micro_batches[-1])  # DDP and FSDP average over ranks

        sums = dict(zip(totals, summed(torch.stack(list(totals.values())), device).tolist(), strict=True))
        metrics = {"loss": sums.pop("loss"), **self._checked_gap(sums.pop("gap"), sums.pop("tokens"))}
        metrics |= {name: total / max(int(lengths.sum()), 1) for name, total in sums.items()}
        return metrics | group_loss.metrics(device)

    def completion_kl(self, rollout: Rollout) -> Tensor:
        """`[P, G]`: each completion's log(policy / reference), summed over its tokens."""
        kl = torch.zeros(rollout.lengths.shape, dtype=torch.float64)
        for batch in self._my_share(self._plan(rollout, torch.ones_like(rollout.truncated))):
            difference = self._logprobs(self.policy, rollout, batch) - self._reference_logprobs(rollout, batch)
            kl[batch.rows] = difference[: len(batch.rows[0])].sum(dim=1).double().cpu()
        return summed(kl, self.policy.device)

    def _minibatch(self, rollout: Rollout, counted: Tensor) -> MiniBatch:
        with_loss = self.advantage.groups_with_loss(rollout.rewards.among(counted))
        regularised = bool(self.loss.kl_weight or self.loss.entropy_weight)
        has_gradient = (rollout.advantages != 0) & self.advantage.uses_policy_loss | with_loss[:, None] | regularised
        shares = self._plan(rollout, counted & has_gradient)
        pieces = Counter(piece.group for share in shares for batch in share for piece in batch)
        split = {group for group, count in pieces.items() if count > 1 and with_loss[group]}
        split_shares = [[kept for b in share if (kept := [p for p in b if p.group in split])] for share in shares]
        return MiniBatch(counted, self._my_share(shares), self._my_share(split_shares) if split else [])

    def _plan(self, rollout: Rollout, selected: Tensor) -> list[list[list[Piece]]]:
        groups = []
        for index, (group, chosen) in enumerate(zip(rollout.groups, selected.tolist(), strict=True)):
            members = {g: len(sample.token_ids) for g, sample in enumerate(group.samples) if chosen[g]}
            groups.append(Piece(index, len(group.prompt.token_ids), members, bool(group.prompt.images)))
        return plan(groups, self.token_budget, world_size(), packed_cost if self.policy.fast else padded_cost)

    def _my_share(self, shares: list[list[list[Piece]]]) -> list[MicroBatch]:
        """DDP needs one backward pass from every rank, and FSDP the same number of passes from each."""
        mine = shares[rank()]
        count = max(1, *map(len, shares if is_sharded(self.policy) else [mine]))
        return [MicroBatch(pieces) for pieces in mine + [[]] * (count - len(mine))]

    def _split_means(self, rollout: Rollout, minibatch: MiniBatch) -> Tensor:
        """`[P, G]`: mean log-probabilities in the groups that no one micro-batch holds whole; elsewhere 0."""
        means = torch.zeros(rollout.lengths.shape, dtype=torch.float64)
        for batch in minibatch.split:
            sums = self._logprobs(self.policy, rollout, batch)[: len(batch.rows[0])].sum(dim=1).double().cpu()
            means[batch.rows] = sums / rollout.lengths[batch.rows]
        return summed(means, self.policy.device) if minibatch.split else means

    def _scores(self, rollout: Rollout, batch: MicroBatch) -> TokenScores:
        current, entropy = self._forward(self.policy, rollout, batch, bool(self.loss.entropy_weight)).unbind(dim=-1)
        if batch.old is None:
            batch.old = current.detach()
        sampled = [torch.tensor(rollout.groups[p].samples[g].logprobs) for p, g in zip(*batch.rows, strict=True)]
        sampler = pad_sequence(sampled or [torch.zeros(1)], batch_first=True).to(current.device)
        mask = (torch.arange(current.size(1)) < rollout.lengths[batch.rows][:, None]).to(current.device)
        return TokenScores(mask, current, entropy, batch.old, sampler, batch.reference)

    def _reference_logprobs(self, rollout: Rollout, batch: MicroBatch) -> Tensor:
        with self.policy.adapter.as_reference() if self.policy.adapter else nullcontext():
            return self._logprobs(self.reference or self.policy, rollout, batch)

    @torch.no_grad()
    def _logprobs(self, model: Policy, rollout: Rollout, batch: MicroBatch) -> Tensor:
        return self._forward(model, rollout, batch)[..., 0]

    def _forward(self, model: Policy, rollout: Rollout, batch: MicroBatch, with_entropy: bool = False) -> Tensor:
        """`[N, T, 2]`: log-probabilities and entropies, 0 beyond each completion's end."""
        inputs = []
        for piece in batch.pieces:
            group = rollout.groups[piece.group]
            completions = [group.samples[member].token_ids for member in piece.members]
            inputs.append(Branches(group.prompt.token_ids, completions, model.encoder.image_inputs(group.prompt)))
        inputs = inputs or [Branches([0], [[0]])]
        lengths = [len(completion) for branches in inputs for completion in branches.completions]
        return pad_sequence(model(inputs, self.sampling.temperature, with_entropy).split(lengths), batch_first=True)

    def _checked_gap(self, total: float, tokens: float) -> dict[str, float]:
        if tokens and total / tokens > self.max_logprob_gap:
            raise SamplerError(
                f"The sampler's log-probabilities differ from the trainer's by {total / tokens:.3g} a token (limit "
                f"{self.max_logprob_gap:g}), so it holds stale or wrong weights. Check that it serves this model and "
                "no other run. If the gap is only rounding, raise model.max_logprob_gap."
            )
        return {"sampler/logprob_gap": total / tokens} if tokens else {}
