"""An objective together with the settings of `model.loss`: the whole loss of each token."""

from dataclasses import replace

import torch
from torch import Tensor

from rlreason.errors import require
from rlreason.learn.loss import PolicyLoss, TokenScores, with_shared_terms
from rlreason.learn.objective import Clipped, Losses, Objective


class Criterion:
    def __init__(self, objective: Objective, loss: PolicyLoss) -> None:
        self.objective = objective
        self.name = type(objective).__name__
        self.loss = replace(loss, **objective.loss_settings)
        self.needs_reference = bool(objective.needs_reference or self.loss.kl_weight)
        self.needs_entropy = bool(objective.needs_entropy or self.loss.entropy_weight)
        regularised = bool(self.loss.kl_weight or self.loss.entropy_weight)
        self.needs_zero_advantages = objective.needs_zero_advantages or regularised
        self.prepares = type(objective).prepare is not Objective.prepare
        # Logged even by a step that runs no completion.
        self.usual_figures = ["clip_share"] if isinstance(objective, Clipped) else []
        if self.loss.kl_weight:
            self.usual_figures.append("kl")

    def per_token(self, scores: TokenScores, advantages: Tensor) -> Losses:
        """Return the `[N, T]` loss, and the figures by the names under which they are logged."""
        scores = replace(scores, settings=self.loss)
        given = scores if self.needs_entropy else replace(scores, entropy=None)
        try:
            found = self.objective.per_token(given, advantages)
        except (AttributeError, TypeError) as error:
            if "NoneType" in str(error):
                error.add_note(f"{self.name} finds a score None unless it declares it, as by needs_reference = True.")
            raise
        losses, figures = self._checked(found, *scores.mask.shape)
        # The prefix keeps an objective's figures from replacing the run's own metrics.
        named = {name if name == "clip_share" else f"objective/{name}": figure for name, figure in figures.items()}
        return with_shared_terms(scores, losses.where(scores.mask, 0), named)

    def _checked(self, found: Losses, rows: int, tokens: int) -> Losses:
        name = f"{self.name}.per_token"
        require(
            isinstance(found, tuple) and len(found) == 2 and torch.is_tensor(found[0]) and isinstance(found[1], dict),
            f"{name} must return a tensor of losses and a dictionary of figures, which may be empty.",
        )
        losses, figures = found
        shapes = [(rows, tokens), (rows, 1)]
        require(losses.shape in shapes, f"{name} must return [N, T] or [N, 1] losses, not {list(losses.shape)}.")
        require(losses.requires_grad, f"The losses of {name} have no gradient. Compute them from scores.current.")
        for key, figure in figures.items():
            require(
                torch.is_tensor(figure) and figure.shape in (*shapes, (rows,)),
                f"The figure '{key}' of {name} must be an [N, T] or [N] tensor. The step takes its mean.",
            )
        return found
