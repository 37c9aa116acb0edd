"""The built-in rewards. Each but `tests` scores one reading; its keyword arguments are its options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlreason.errors import RLReasonError
from rlreason.problem import Completion, Verdict
from rlreason.rewards.answers import opens_thinking
from rlreason.rewards.code.programs import tests
from rlreason.rewards.maths.verifier import Comparison


@dataclass
class Reading:
    """What is found out once about a completion, for all rewards."""

    completion: Completion
    token_limit: int | None
    final_text: str  # what follows the thinking; empty if an episode ran out of turns
    answer: str | None = None
    verdict: Verdict | None = None
    comparison: Comparison | None = None


def correct(reading: Reading) -> float | None:
    problem = reading.completion.problem
    if problem.checker is not None or problem.answer is None:
        return None
    return float(reading.comparison is not None and reading.comparison.correct)


def well_formed(reading: Reading, *, think: bool = False) -> float:
    completion = reading.completion
    if think or opens_thinking(completion.prefill):
        turn = ("".join(completion.prefill.partition("<think>")[1:]) + completion.text).lstrip()
        if not (turn.startswith("<think>") and turn.count("<think>") == turn.count("</think>") == 1):
            return 0.0
    checker = completion.problem.checker
    return float(reading.answer is not None if checker is None else checker.well_formed(reading.final_text))


def length(reading: Reading, *, start: float = 0.0) -> float:
    """1 up to `start` tokens, then falling to 0 at the limit: DAPO's soft overlong penalty, plus 1."""
    ids, limit = reading.completion.token_ids, reading.token_limit
    if ids is None:
        raise RLReasonError("The reward 'length' counts tokens, and these completions are only text. Leave it out.")
    assert limit is not None
    start = start * limit if start < 1 else start
    return min(1.0, max(0.0, (limit - len(ids)) / (limit - start)))


def quality(reading: Reading) -> float | None:
    # A completion can beat a reference that is only the best known.
    return None if reading.verdict is None else min(1.0, reading.verdict.quality)


def feasible(reading: Reading) -> float | None:
    return None if reading.verdict is None else float(reading.verdict.feasible)


def environment(reading: Reading) -> float | None:
    episode = reading.completion.episode
    return None if episode is None else episode.reward


BUILT_IN: dict[str, Callable[..., Any]] = {
    "correct": correct,
    "environment": environment,
    "format": well_formed,
    "length": length,
    "quality": quality,
    "feasible": feasible,
    "tests": tests,  # scores a whole batch at once
}
