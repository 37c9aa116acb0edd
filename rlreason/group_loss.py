"""Training on an advantage callback's group loss, whether or not a group fits in one micro-batch."""

import torch
from torch import Tensor

from rlreason.advantage import AdvantageCallback
from rlreason.distributed import summed
from rlreason.loss import TokenScores
from rlreason.rollout import Rewards


class GroupLoss:
    """The advantage callback's loss on groups, which depends on the weights only through the `[P, G]` means `s`.

    With `c = dL/ds` taken on that small tensor, adding `sum(c * s)` in each micro-batch gives the exact gradient.
    """

    def __init__(self, advantage: AdvantageCallback, rewards: Rewards, split_means: Tensor) -> None:
        self.advantage, self.rewards, self.known = advantage, rewards, split_means
        self.applies = bool(advantage.groups_with_loss(self.rewards).any())
        self.measured = split_means.new_zeros(2, *split_means.shape)  # s, and the policy loss's gradient by s

    def surrogate(self, rows: tuple[list[int], list[int]], scores: TokenScores, policy_loss: Tensor) -> Tensor | float:
        if not self.applies:
            return 0.0
        means = scores.current.sum(dim=1) / scores.mask.sum(dim=1)
        (by_token,) = torch.autograd.grad(policy_loss, scores.current, retain_graph=True)
        self.measured[:, *rows] = torch.stack([means.detach(), by_token.sum(dim=1)]).double().cpu()
        self.known[rows] = self.measured[0][rows]
        _, gradient = self._evaluate(self.known)
        return (gradient[rows].to(means) * means).sum()

    def metrics(self, device: torch.device) -> dict[str, float]:
        if not self.applies:
            return {}
        means, policy_gradient = summed(self.measured, device)
        loss, gradient = self._evaluate(means)
        metrics = {"loss": loss.item()}
        if policy_gradient.any():
            metrics["gradient_ratio"] = (gradient.norm() / policy_gradient.norm()).item()
        return {f"{self.advantage.group_loss_name}/{name}": value for name, value in metrics.items()}

    def _evaluate(self, means: Tensor) -> tuple[Tensor, Tensor]:
        means = means.clone().requires_grad_()
        loss = self.advantage.group_loss(means, self.rewards)
        return loss.detach(), torch.autograd.grad(loss, means)[0]
