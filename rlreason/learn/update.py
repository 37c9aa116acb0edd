"""From a rollout to gradients. How the work is cut into micro-batches and ranks never changes the result."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.errors import SamplerError
from rlreason.functional import aggregation_weights
from rlreason.learn.loss import PolicyLoss
from rlreason.learn.minibatches import MicroBatch, MiniBatch, share_out
from rlreason.learn.scores import Passes
from rlreason.policy.model import Policy
from rlreason.rollout import Group, Rewards, Rollout, completion_lengths
from rlreason.runtime.distributed import summed, world_size
from rlreason.sampling import SamplingSettings


@dataclass(frozen=True)
class Learner:
    policy: Policy
    reference: Policy | None
    advantage: AdvantageCallback
    loss: PolicyLoss
    sampling: SamplingSettings
    token_budget: int
    max_logprob_gap: float

    def minibatches(self, rollout: Rollout, count: int) -> list[MiniBatch]:
        """Cut the rollout by groups, and score what must be scored before the weights move."""
        usable = ~rollout.truncated if self.loss.mask_truncated else torch.ones_like(rollout.truncated)
        if not usable.any():
            warnings.warn(
                "All of a step's completions were cut off and masked. Raise model.max_new_tokens.", stacklevel=1
            )
        passes, regularised = self._passes(rollout.groups), bool(self.loss.kl_weight or self.loss.entropy_weight)
        minibatches: list[MiniBatch] = []
        for groups in torch.arange(len(usable)).tensor_split(count):
            counted = torch.zeros_like(usable).index_fill(0, groups, True) & usable
            with_loss = self.advantage.groups_with_loss(rollout.rewards.among(counted))
            learns = (rollout.advantages != 0) & self.advantage.uses_policy_loss | with_loss[:, None] | regularised
            batches, split = share_out(self.policy, rollout.groups, counted & learns, self.token_budget, with_loss)
            # The first optimiser step is on-policy: its own forward pass gives its old log-probabilities.
            old = {batch: passes.current(batch) for batch in batches if minibatches}
            reference = {batch: passes.reference(batch) for batch in batches if self.loss.kl_weight}
            minibatches.append(MiniBatch(counted, batches, split, old, reference))
        return minibatches

    def accumulate(
        self, rollout: Rollout, minibatch: MiniBatch, backward: Callable[[Tensor, bool], None]
    ) -> dict[str, float]:
        """Leave the mini-batch's gradient on the weights. `backward` is told which loss is this rank's last.

        A group loss `L` depends on the weights only through the `[P, G]` mean log-probabilities `s`. With `c = dL/ds`
        taken on that small tensor, adding `sum(c * s)` in each micro-batch gives the exact gradient.
        """
        device, passes = self.policy.device, self._passes(rollout.groups)
        lengths, rewards = rollout.lengths * minibatch.counted, rollout.rewards.among(minibatch.counted)
        weights = aggregation_weights(lengths, self.loss.aggregation, self.sampling.max_new_tokens)
        advantages = rollout.advantages * self.advantage.uses_policy_loss
        has_group_loss = bool(self.advantage.groups_with_loss(rewards).any())
        means = self._sums(rollout.groups, minibatch.split, passes.current) / rollout.lengths
        measured = means.new_zeros(2, *means.shape)  # this rank's s, and the policy loss's gradient by s
        names = ["loss", "gap", "tokens", "clip_share", *(["kl"] if self.loss.kl_weight else [])]
        totals = dict.fromkeys(names, torch.zeros((), device=device))

        for batch in minibatch.micro_batches:
            rows, scores = batch.rows, passes.with_gradient(batch, minibatch, bool(self.loss.entropy_weight))
            loss = 0 * scores.current.sum()
            if batch.pieces:
                token_losses, figures = self.loss.per_token(scores, advantages[rows].float().to(device))
                loss = token_losses.sum(dim=1).mul(weights[rows].float().to(device)).sum()
                figures |= {"loss": loss, "gap": (scores.old - scores.sampler).abs(), "tokens": scores.mask}
                totals = {name: total + figures[name].detach().sum() for name, total in totals.items()}
            if batch.pieces and has_group_loss:
                own_means = scores.current.sum(dim=1) / scores.mask.sum(dim=1)
                (by_token,) = torch.autograd.grad(loss, scores.current, retain_graph=True)
                measured[:, *rows] = torch.stack([own_means.detach(), by_token.sum(dim=1)]).double().cpu()
                means[rows] = measured[0][rows]
                _, slopes = self._group_loss(means, rewards)
                loss = loss + (slopes[rows].to(own_means) * own_means).sum()
            backward(loss * world_size(), batch is minibatch.micro_batches[-1])  # DDP and FSDP average over ranks

        sums = dict(zip(totals, summed(torch.stack(list(totals.values())), device).tolist(), strict=True))
        metrics = {"loss": sums.pop("loss"), **self._checked_gap(sums.pop("gap"), sums.pop("tokens"))}
        metrics |= {name: total / max(int(lengths.sum()), 1) for name, total in sums.items()}
        return metrics | (self._group_metrics(summed(measured, device), rewards) if has_group_loss else {})

    def completion_kl(self, groups: Sequence[Group]) -> Tensor:
        """`[P, G]`: each completion's log(policy / reference), summed over its tokens."""
        passes = self._passes(groups)
        batches, _ = share_out(self.policy, groups, completion_lengths(groups) > 0, self.token_budget)
        return self._sums(groups, batches, lambda batch: passes.current(batch) - passes.reference(batch))

    def _passes(self, groups: Sequence[Group]) -> Passes:
        return Passes(self.policy, self.reference, groups, self.sampling.temperature)

    def _sums(
        self, groups: Sequence[Group], batches: list[MicroBatch], score: Callable[[MicroBatch], Tensor]
    ) -> Tensor:
        """`[P, G]`: a score summed over the tokens of each completion in any rank's `batches`; elsewhere 0."""
        sums = torch.zeros(len(groups), len(groups[0].samples), dtype=torch.float64)
        for batch in batches:
            sums[batch.rows] = score(batch)[: len(batch.rows[0])].sum(dim=1).double().cpu()
        return summed(sums, self.policy.device) if batches else sums

    def _group_loss(self, means: Tensor, rewards: Rewards) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient by the means."""
        means = means.clone().requires_grad_()
        loss = self.advantage.group_loss(means, rewards)
        return loss.detach(), torch.autograd.grad(loss, means)[0]

    def _group_metrics(self, measured: Tensor, rewards: Rewards) -> dict[str, float]:
        means, policy_gradient = measured
        loss, gradient = self._group_loss(means, rewards)
        metrics = {"loss": loss.item()}
        if policy_gradient.any():
            metrics["gradient_ratio"] = (gradient.norm() / policy_gradient.norm()).item()
        return {f"{self.advantage.group_loss_name}/{name}": value for name, value in metrics.items()}

    def _checked_gap(self, total: float, tokens: float) -> dict[str, float]:
        if tokens and total / tokens > self.max_logprob_gap:
            raise SamplerError(
                f"The sampler's log-probabilities differ from the trainer's by {total / tokens:.3g} a token (limit "
                f"{self.max_logprob_gap:g}), so it holds stale or wrong weights. Check that it serves this model and "
                "no other run, and that a sampler of your own applies the temperature. If the gap is only rounding, "
                "raise model.max_logprob_gap."
            )
        return {"sampler/logprob_gap": total / tokens} if tokens else {}
