"""The policy loss. It is the same for every advantage, so DAPO, Dr. GRPO and GSPO are settings of it."""

from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from rlreason.errors import require
from rlreason.functional import clipped_surrogate, importance_weights, kl_penalty
from rlreason.functional.policy_loss import Aggregation, KLEstimator


@dataclass
class TokenScores:
    """For `N` completions padded to `T` tokens; all `[N, T]`."""

    mask: Tensor  # true on real tokens
    current: Tensor  # log-probabilities under the weights being trained
    entropy: Tensor
    old: Tensor  # under the weights that sampled, by the trainer's arithmetic
    sampler: Tensor  # under the same weights, by the sampler's arithmetic
    reference: Tensor | None


@dataclass(frozen=True)
class PolicyLoss:
    """The clipped policy-gradient loss and its optional terms.

    Args:
        clip_low: A token's ratio to the sampling policy gets no gradient below `1 - clip_low`.
        clip_high: Nor above `1 + clip_high`.
        dual_clip: Nor, with a negative advantage, above this ratio.
        ratio: One ratio for each `token`, or their geometric mean for each `sequence`, as in GSPO.
        aggregation: Average over all tokens (`token_mean`); over completions, of their token means (`sequence_mean`)
            or sums (`sequence_sum`); or divide the latter by `max_new_tokens` (`constant`).
        kl_weight: The weight of a KL penalty towards the initial model.
        kl_estimator: `k3_corrected` and `k2` descend KL(policy, reference); `k3` descends KL(reference, policy).
        entropy_weight: The weight of an entropy bonus.
        importance_cap: The cap on weights that correct for the sampler's arithmetic; null turns them off.
        mask_truncated: Leave completions that reached the length limit out of the loss and its denominators.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    ratio: Literal["token", "sequence"] = "token"
    aggregation: Aggregation = "token_mean"
    kl_weight: float = 0.0
    kl_estimator: KLEstimator = "k3_corrected"
    entropy_weight: float = 0.0
    importance_cap: float | None = 2.0
    mask_truncated: bool = False

    def __post_init__(self) -> None:
        for name in ("clip_low", "clip_high", "kl_weight", "entropy_weight"):
            require(getattr(self, name) >= 0, f"model.loss.{name} must be 0 or more, not {getattr(self, name)}.")
        for name in ("dual_clip", "importance_cap"):
            require(getattr(self, name) is None or getattr(self, name) > 1, f"model.loss.{name} must be above 1.")
        choices = {
            "ratio": ("token", "sequence"),
            "aggregation": get_args(Aggregation),
            "kl_estimator": get_args(KLEstimator),
        }
        for name, known in choices.items():
            require(getattr(self, name) in known, f"model.loss.{name} must be one of {', '.join(known)}.")

    def per_token(self, scores: TokenScores, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The `[N, T]` loss for `[N]` advantages, and `[N, T]` figures to log."""
        current, old, mask = scores.current, scores.old, scores.mask
        loss, clipped = clipped_surrogate(
            current, old, advantages, mask, self.clip_low, self.clip_high, self.dual_clip, self.ratio == "sequence"
        )
        figures = {"clip_share": clipped}
        if self.importance_cap:
            loss = loss * importance_weights(old, scores.sampler, mask, self.importance_cap)
        if self.kl_weight:
            assert scores.reference is not None
            figures["kl"] = kl_penalty(current, old, scores.reference, mask, self.kl_estimator)
            loss = loss + self.kl_weight * figures["kl"]
        return loss - self.entropy_weight * scores.entropy, figures
