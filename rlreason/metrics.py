"""Evaluation: scores for each problem from its `G` completions, and their means over problems with intervals."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import comb
from statistics import fmean
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from rlreason.intervals import Estimate, mean_with_interval

__all__ = ["MeanOverProblems", "best_of_k", "majority_vote"]


def best_of_k(scores: Sequence[float], k: int) -> float:
    """The expected best of `k` of the scores, drawn without replacement. For 0 and 1 this is unbiased pass@k."""
    return sum(score * (comb(rank, k - 1) / comb(len(scores), k)) for rank, score in enumerate(sorted(scores)))


def majority_vote(answers: Sequence[Hashable | None], correct: Sequence[bool]) -> float:
    """Whether the commonest answer is right. No answer casts no vote, and tied answers share the score."""
    votes = Counter(answer for answer in answers if answer is not None)
    most = max(votes.values(), default=0)
    winning = [right for answer, right in zip(answers, correct, strict=True) if most and votes[answer] == most]
    return fmean(winning or [0])


class MeanOverProblems(Metric):
    """The mean of one score over problems. With `is_share` the score lies in [0, 1], and so does its interval.

    Problems may be given as `(category, task)`; then tasks count equally within a category, and categories equally.
    """

    full_state_update = False
    values: list[torch.Tensor]
    strata: list[torch.Tensor]

    def __init__(self, is_share: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.is_share = is_share
        self.add_state("values", default=[], dist_reduce_fx="cat")
        self.add_state("strata", default=[], dist_reduce_fx="cat")

    def update(self, value: float, category: int = 0, task: int = 0) -> None:
        self.values.append(torch.tensor([value], dtype=torch.float64))
        self.strata.append(torch.tensor([[category, task]]))

    def compute(self) -> Estimate:
        values, strata = dim_zero_cat(self.values).tolist(), [tuple(row) for row in dim_zero_cat(self.strata).tolist()]
        problems = Counter(strata)
        tasks = Counter(category for category, _ in problems)
        estimate = mean_with_interval(values, [1 / (problems[stratum] * tasks[stratum[0]]) for stratum in strata])
        if not self.is_share:
            return estimate
        if len(problems) == 1 and set(values) <= {0, 1}:  # Student's interval would have no width at 0% or 100%
            from scipy.stats import binomtest

            low, high = binomtest(int(sum(values)), len(values)).proportion_ci(method="wilson")
            return Estimate(fmean(values), float(low), float(high))
        return Estimate(estimate.mean, max(estimate.low, 0), min(estimate.high, max(1, *values)))
