"""The data of a run. A step's problems are a function of the seed, the step and any curriculum's state."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn

from rlreason.data.batch import TrainingBatch
from rlreason.data.curriculum import (
    Curriculum,
    Draw,
    Place,
    ProblemPool,
    chosen_problems,
    problems_in,
    restore,
    show,
    stored,
)
from rlreason.data.read.columns import Columns
from rlreason.data.sequences import concatenate, interleave, select
from rlreason.data.sources import SOURCE_KEYS, Source, load_sources
from rlreason.errors import RLReasonError
from rlreason.problem import Problem, message_text
from rlreason.runtime.loop import global_seed

__all__ = ["ProblemData", "ValidationBatch"]

CHUNK = 256
_TEXT_SAMPLE = 1024  # how many of a task's prompts are measured at first
_DRAWN_SAMPLE = 8  # the same, of a task with pictures
_SAMPLE_MARGIN = 1.25

TokenCounter = Callable[[Sequence[Problem]], list[int]]


class ValidationBatch:
    """Consecutive problems of one validation set, from offset `start`.

    Not a dataclass, because Lightning's precision plugins would search it for tensors and fail on frozen checkers.
    """

    def __init__(self, set_name: str, start: int, problems: list[Problem]) -> None:
        self.set_name = set_name
        self.start = start
        self.problems = problems


class _ValidationBatches:
    def __init__(self, sets: dict[str, Sequence[Problem]]) -> None:
        self._sets = sets
        self._starts = [(name, start) for name, problems in sets.items() for start in range(0, len(problems), CHUNK)]

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[ValidationBatch]:
        for name, start in self._starts:
            yield ValidationBatch(name, start, list(self._sets[name][start : start + CHUNK]))


class ProblemData(LightningDataModule):
    """The problems to train and validate on.

    Args:
        train: A file, glob, Hugging Face data set or task; a mapping with `path` or `task`; or a list of these.
        val: The same, or a mapping from names to such sets. Without it there is no validation.
        prompts_per_step: Problems in one step, over all processes.
        prompt_column: The column, or dotted path, of the prompt, if it has no usual name.
        answer_column: The same for the gold answer.
        image_column: The same for the images.
        system_prompt: Replaces the rows' own system message.
        prompt_template: Text around `{prompt}`. It may name other columns in braces too.
        val_limit: Validate on only the first so many problems of each set.
        max_prompt_tokens: The longest prompt, with its chat template. The model's context limits it in any case.
        overlong: Whether a longer prompt stops the run before it starts, or is left out.
        shuffle: Whether each pass over the training data has its own random order.
        choices_column: The column of multiple-choice options, if it has no usual name, or `none`.
        answer_form: How gold answers name an option, where the rows leave that open.
        unanswered: Whether a row that lacks a gold answer stops the run before it starts, or is left out.
        curriculum: Chooses each step's problems from past rewards: `posterior` or `file.py:Class`; in Python, an
            object such as `rlreason.PosteriorCurriculum()`.
        last_turn: What becomes of an assistant's turn at the end of a prompt, if it may begin the reply or solve it.
        map: A function that turns a stored row into one with the usual columns: `file.py:function`, or in Python the
            function itself.
    """

    def __init__(
        self,
        train: dict[str, Any] | list[Any] | str | None = None,
        val: dict[str, Any] | list[Any] | str | None = None,
        prompts_per_step: int = 8,
        *,
        prompt_column: str | None = None,
        answer_column: str | None = None,
        image_column: str | None = None,
        system_prompt: str = "",  # not optional: jsonargparse would take "# Rules" for a YAML comment, and so for None
        prompt_template: str = "",
        val_limit: int | None = None,
        max_prompt_tokens: int | None = None,
        overlong: Literal["refuse", "drop"] = "refuse",
        shuffle: bool = True,
        choices_column: str | None = None,
        answer_form: Literal["letter", "text", "index_from_0", "index_from_1"] | None = None,
        unanswered: Literal["refuse", "drop"] = "refuse",
        curriculum: Curriculum | None = None,
        last_turn: Literal["refuse", "continue", "drop"] = "refuse",
        map: str | Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        counts = {"prompts_per_step": prompts_per_step, "val_limit": val_limit, "max_prompt_tokens": max_prompt_tokens}
        for name, count in counts.items():
            if count is not None and count < 1:
                raise RLReasonError(f"data.{name} must be at least 1, not {count}.")
        if overlong not in ("refuse", "drop"):
            raise RLReasonError(f"data.overlong is 'refuse' or 'drop', not {overlong!r}.")
        if not isinstance(curriculum, Curriculum | None):
            raise RLReasonError("In Python, curriculum takes an object, such as rlreason.PosteriorCurriculum().")
        if curriculum and not shuffle:
            raise RLReasonError("A curriculum chooses its own order. Remove data.shuffle or data.curriculum.")
        self.train = train
        self.val = val
        self.curriculum = curriculum
        self.prompts_per_step = prompts_per_step
        self.shuffle = shuffle
        self.val_limit = val_limit
        self.max_prompt_tokens = max_prompt_tokens
        self.overlong = overlong
        columns = Columns(
            prompt_column=prompt_column,
            answer_column=answer_column,
            image_column=image_column,
            choices_column=choices_column,
            answer_form=answer_form,
            unanswered=unanswered,
            last_turn=last_turn,
            map=map,
        )
        self._load = functools.partial(
            load_sources, columns=columns, system_prompt=system_prompt, template=prompt_template
        )
        self._train_sources: list[Source] = []
        self._val_sources: dict[str, list[Source]] = {}
        self._shift = 0  # of every position, after steps that took another number of prompts

    @property
    def train_set(self) -> Sequence[Problem]:
        return concatenate([source.problems for source in self._train_sources])

    @property
    def val_sets(self) -> dict[str, Sequence[Problem]]:
        return {name: concatenate([s.problems for s in sources]) for name, sources in self._val_sources.items()}

    @property
    def sources(self) -> list[Sequence[Problem]]:
        """The problems of each training and validation source."""
        return [source.problems for source in itertools.chain(self._train_sources, *self._val_sources.values())]

    def setup(self, stage: str) -> None:
        if stage == "fit" and self._step == 0:
            self._shift = 0
        if stage == "fit" and not self.train:
            raise RLReasonError("There is no training data; name a file or a task with --data.train.")
        if stage == "validate" and not self.val:
            raise RLReasonError("There is no validation data; name a file or a task with --data.val.")
        if self.val and not self._val_sources:
            self._val_sources = {
                name: _first(self._load(specs, "val"), self.val_limit) for name, specs in _named_sets(self.val).items()
            }
        if stage == "fit" and self.train and not self._train_sources:
            self._train_sources = self._load(self.train, "train")
            self._warn_of_overlap()

    def _warn_of_overlap(self) -> None:
        for name, sources in self._val_sources.items():
            held_out = list(_questions(sources))
            seen = set(held_out).intersection(_questions(self._train_sources)) if held_out else set()
            count = sum(question in seen for question in held_out)
            if count:
                rank_zero_warn(
                    f"{count} of the {len(held_out)} prompts of the validation set '{name}' also occur in the "
                    "training data, so its scores will flatter the model."
                )

    def limit_prompts(self, count_tokens: TokenCounter, room: int | None) -> None:
        """Refuse or drop prompts longer than `max_prompt_tokens` or `room`, the context less the completion."""
        limits = {
            "data.max_prompt_tokens allows": self.max_prompt_tokens,
            "the model's context has room for beside model.max_new_tokens": room,
        }
        known = [(limit, reason) for reason, limit in limits.items() if limit is not None]
        if known:
            for source in itertools.chain(self._train_sources, *self._val_sources.values()):
                self._limit_source(source, count_tokens, *min(known))

    def _limit_source(self, source: Source, count_tokens: TokenCounter, limit: int, reason: str) -> None:
        problems = source.problems
        drawn = source.generated and bool(problems[0].images)
        sample = len(problems)
        if source.generated:
            sample = _DRAWN_SAMPLE if drawn else _TEXT_SAMPLE
        lengths = _lengths(problems[:sample], count_tokens)
        # Generating a whole task takes minutes, so it is done only where the sample leaves the outcome open.
        refused = self.overlong == "refuse" and max(lengths) > limit
        if not drawn and not refused and min(lengths) <= limit < max(lengths) * _SAMPLE_MARGIN:
            lengths += _lengths(problems[sample:], count_tokens)
        kept = [index for index, length in enumerate(lengths) if length <= limit]
        if len(kept) == len(lengths):
            return
        first = next(index for index, length in enumerate(lengths) if length > limit)
        count = f"{len(lengths) - len(kept)} of {len(lengths)} prompts"
        fault = f"{problems[first].origin} has {lengths[first]} tokens, more than the {limit} that {reason}"
        can_drop = bool(kept) and not drawn
        if self.overlong == "refuse" or not can_drop:
            fix = "set --data.overlong drop" if can_drop else "shorten them"
            raise RLReasonError(f"{fault} ({count} are too long); change that setting or {fix}.")
        rank_zero_warn(f"Dropped {count} of {source.name} as too long. The first: {fault}.")
        source.problems = select(problems, kept)

    def problems_at(self, seed: int, step: int, attempt: int = 0) -> list[Problem]:
        """Return the global batch of a step. Each resampling `attempt` above 0 has a shuffled stream of its own."""
        parts = [source.problems for source in self._train_sources]
        weighted = any(source.weight for source in self._train_sources)
        weights = [(source.weight or 1.0) if weighted else len(source.problems) for source in self._train_sources]
        if self.curriculum:
            pool = ProblemPool(parts, [weight / sum(weights) for weight in weights])
            return chosen_problems(self.curriculum, pool, self.prompts_per_step, step, _random(seed, step, attempt))
        if not weighted:
            parts = [self.train_set]
            weights = [1.0]
        batch = []
        for position in range(self._position(step), self._position(step + 1)):
            part, taken = interleave(position, weights)
            epoch, index = divmod(taken, len(parts[part]))
            if self.shuffle or attempt:
                index = int(_permutation(len(parts[part]), seed, attempt, part, epoch)[index])
            batch.append(parts[part][index])
        return batch

    def _position(self, step: int) -> int:
        """Count the prompts that the steps before this one have taken."""
        return step * self.prompts_per_step + self._shift

    def state_dict(self) -> dict[str, Any]:
        if not self._train_sources:
            return {}
        state = {"step": self._step, "position": self._position(self._step), "order": self._order}
        return state | {"curriculum": stored(self.curriculum)} if self.curriculum else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._train_sources or (self.trainer and self.trainer.state.fn != "fit"):
            return
        self._shift = _shift(state_dict, self.prompts_per_step)
        changes = [what for what, then in state_dict["order"].items() if then != self._order.get(what)]
        if self.curriculum:
            restore(self.curriculum, state_dict.get("curriculum"), same_rows=set(changes) <= {"weights", "shuffling"})
        elif changes:
            now = sum(self._order["number of problems"])
            then = sum(state_dict["order"]["number of problems"])
            rank_zero_warn(
                f"The training data has changed since the checkpoint, in its {' and its '.join(changes)} ({then} "
                f"problems then, {now} now). The run goes on after {state_dict['position']} prompts of the new order, "
                "so in this pass some problems may come again and others not at all."
            )

    @property
    def _order(self) -> dict[str, Any]:
        """What decides, besides the seed, which problem stands at a position. A file's name does not."""
        sources = self._train_sources
        return {
            "rows": [source.checksum for source in sources],
            "number of problems": [len(source.problems) for source in sources],
            "weights": [source.weight for source in sources],
            "shuffling": self.shuffle,
        }

    def train_dataloader(self) -> Iterable[TrainingBatch]:
        """Yield one endless epoch. It counts on from the Trainer's step, which checkpoints restore."""
        for step in itertools.count(self._step):
            yield TrainingBatch(self.problems_at, global_seed(), step)

    def val_dataloader(self) -> Iterable[ValidationBatch]:
        return _ValidationBatches(self.val_sets) if self._val_sources else []  # to Lightning, a list of no loaders

    @property
    def _step(self) -> int:
        return self.trainer.global_step if self.trainer else 0


def observe(data: ProblemData, draws: Sequence[Draw]) -> dict[str, float]:
    """Show a finished step to the curriculum, if there is one. Returns its figures."""
    return show(data.curriculum, draws) if data.curriculum else {}


def problems_again(data: ProblemData, batch: TrainingBatch, attempt: int, places: list[Place]) -> list[Problem]:
    """Repeat a draw from before a checkpoint. It is empty if the curriculum's problems are no longer there."""
    try:
        return problems_in([source.problems for source in data._train_sources], places) or batch.draw(attempt)
    except IndexError:
        return []


def steps_ahead(data: ProblemData, checkpoint: dict[str, Any]) -> float:
    """Return how far the checkpoint's position in the data is beyond its step, in steps of the present size."""
    state = checkpoint.get(type(data).__qualname__)
    return _shift(state, data.prompts_per_step) / data.prompts_per_step if state else 0.0


def _shift(state: dict[str, Any], prompts_per_step: int) -> int:
    return state["position"] - state["step"] * prompts_per_step


def _lengths(problems: Sequence[Problem], count_tokens: TokenCounter) -> list[int]:
    chunks = (list(problems[start : start + CHUNK]) for start in range(0, len(problems), CHUNK))
    return [length for chunk in chunks for length in count_tokens(chunk)]


@functools.lru_cache(maxsize=64)
def _permutation(size: int, *key: int) -> np.ndarray:
    return _random(*key).permutation(size)


def _random(*key: int) -> np.random.RandomState:
    # RandomState's streams are frozen, so a run resumes exactly under another NumPy.
    return np.random.RandomState([part % 2**32 for part in key])


def _named_sets(val: Any) -> dict[str, Any]:
    """Return the validation sets by name. A mapping with a source's settings is one set, though "map" may be a name."""
    if isinstance(val, dict) and not any(key in SOURCE_KEYS and key != "map" for key in val):
        return {str(name): specs for name, specs in val.items()}
    return {"val": val}


def _first(sources: list[Source], limit: int | None) -> list[Source]:
    """Cut the sources to `limit` problems in all."""
    if limit is not None:
        for source in sources:
            source.problems = source.problems[:limit]
            limit -= len(source.problems)
    return [source for source in sources if source.problems]


def _questions(sources: list[Source]) -> Iterator[str]:
    """Yield what the user asks in each stored problem without pictures.

    Tasks keep their splits apart, and equal words may ask about other pictures.
    """
    for problem in itertools.chain.from_iterable(source.problems for source in sources if not source.generated):
        if not problem.images:
            yield " ".join(
                word for turn in problem.messages if turn["role"] == "user" for word in message_text(turn).split()
            )
