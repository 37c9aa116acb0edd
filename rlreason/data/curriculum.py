"""The base class of curricula, and what a run does with one."""

import io
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pickle import PicklingError
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn

from rlreason.errors import RLReasonError, require
from rlreason.problem import Problem
from rlreason.rollout import Rewards
from rlreason.runtime.distributed import gather

Place = tuple[int, int]  # a source's number in `data.train`, and a problem's number in that source
Draw = tuple[list[Problem], Rewards]  # problems that were sampled together, and what their completions earned


@dataclass(frozen=True)
class ProblemPool:
    """The training problems. The one at the place `(source, row)` is `sources[source][row]`."""

    sources: Sequence[Sequence[Problem]]  # a task generates a problem when it is indexed
    shares: Sequence[float]  # of the prompts that each source would fill without a curriculum

    def draw(self, count: int, random: np.random.RandomState) -> list[Place]:
        """Independent random places, from each source by its share."""
        sources = random.choice(len(self.sources), count, p=self.shares)
        rows = random.randint(np.array([len(problems) for problems in self.sources])[sources])
        return list(zip(sources.tolist(), rows.tolist(), strict=True))


class Curriculum(ABC):
    """Chooses each step's problems from the rewards of earlier steps. Every rank runs a copy, on the same values."""

    @abstractmethod
    def choose(self, pool: ProblemPool, count: int, step: int, random: np.random.RandomState) -> list[Place]:
        """`count` places in the pool. It may be called several times for a step, so it must change no state.

        Args:
            pool: The problems to choose from.
            count: The prompts in a step.
            step: The number of steps before the one that is chosen for.
            random: The only randomness that may be used. It is made from the run's seed and the step.
        """

    def observe(self, places: list[Place], rewards: Rewards) -> None:  # noqa: B027
        """Called once after each step, with all the groups that it sampled, even those that resampling discarded."""

    def metrics(self) -> dict[str, float]:
        """Figures to log after `observe`."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What `observe` has learnt, as tensors and plain Python values."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise RLReasonError(f"{type(self).__name__} has a state_dict but no load_state_dict. Define it.")


@dataclass
class _Chosen(Problem):
    """It carries its place, so that a step can be observed whatever has been chosen since."""

    place: Place = field(kw_only=True)


def chosen_problems(
    curriculum: Curriculum, pool: ProblemPool, count: int, step: int, random: np.random.RandomState
) -> list[Problem]:
    chosen = curriculum.choose(pool, count, step, random)
    wanted = f"{type(curriculum).__name__}.choose must return {count} pairs (source, row)"
    try:
        places = [(operator.index(source), operator.index(row)) for source, row in chosen]
    except (TypeError, ValueError) as error:
        raise RLReasonError(f"{wanted} of whole numbers, not {chosen!r:.80}.") from error
    require(len(places) == count, f"{wanted}, not {len(places)}.")
    for source, row in places:
        is_there = 0 <= source < len(pool.sources) and 0 <= row < len(pool.sources[source])
        require(is_there, f"{wanted} that are in the pool, and ({source}, {row}) is not.")
    return problems_in(pool.sources, places)


def problems_in(sources: Sequence[Sequence[Problem]], places: Sequence[Place]) -> list[Problem]:
    return [_Chosen(**vars(sources[source][row]), place=(source, row)) for source, row in places]


def places_of(problems: Sequence[Problem]) -> list[Place]:
    """Those of the problems that a curriculum chose."""
    return [problem.place for problem in problems if isinstance(problem, _Chosen)]


def check_ranks_agree(problems: Sequence[Problem]) -> None:
    if places := tuple(places_of(problems)):
        require(
            len(set(gather(lambda: hash(places)))) == 1,
            "The curriculum chose other problems on another rank. Its choose must take all its randomness from its "
            "argument random, and must not depend on the order of a set.",
        )


def show(curriculum: Curriculum, draws: Sequence[Draw]) -> dict[str, float]:
    """Let the curriculum observe all the draws of a step as one. Returns its figures."""
    places = [place for problems, _ in draws for place in places_of(problems)]
    parts = [rewards for _, rewards in draws]
    joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in ("values", "lengths")}
    curriculum.observe(places, replace(parts[0], values=joined["values"], lengths=joined["lengths"]))
    return curriculum.metrics()


def stored(curriculum: Curriculum) -> dict[str, Any]:
    """For a checkpoint. State that would make the whole checkpoint unreadable is left out."""
    kind, name, state = type(curriculum), type(curriculum).__name__, curriculum.state_dict()
    if refused := _unsafe_parts(state):
        fault = f"{name}.state_dict holds {refused}, so it is not saved. Store only tensors and plain Python values"
    elif state and kind.load_state_dict is Curriculum.load_state_dict:
        fault = f"{name} has a state_dict but no load_state_dict. Define it"
    elif kind.observe is not Curriculum.observe and kind.state_dict is Curriculum.state_dict:
        fault = f"{name} observes, but has no state_dict. Define it and load_state_dict"
    else:
        return {name: state}
    rank_zero_warn(f"{fault}, or this run cannot be resumed as it was.")
    return {} if refused else {name: state}


def _unsafe_parts(state: dict[str, Any]) -> str:
    try:
        torch.save(state, buffer := io.BytesIO())
    except (AttributeError, PicklingError, TypeError) as error:
        return f"something that cannot be pickled ({error})"
    return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue()))))


def restore(curriculum: Curriculum, states: dict[str, Any] | None, same_rows: bool) -> None:
    name = type(curriculum).__name__
    if not same_rows:
        rank_zero_warn(f"The training data has changed since the checkpoint, so {name} starts afresh.")
    elif states and states.get(name):
        curriculum.load_state_dict(states[name])
    elif curriculum.state_dict():
        rank_zero_warn(f"The checkpoint has no state for the curriculum {name}, which starts afresh.")
