"""All the rewards of a run, applied to batches of completions."""

import itertools
import math
import random
import warnings
from collections.abc import Iterable, Sequence

from rlreason.errors import RLReasonError
from rlreason.problem import Completion, Judgement, Problem
from rlreason.rewards import builtin
from rlreason.rewards.answers import after_thinking, answer_key, check_marker, final_answer, opened_answer, tidy
from rlreason.rewards.builtin import Reading
from rlreason.rewards.code import programs
from rlreason.rewards.custom import Caller, checked_number, describe
from rlreason.rewards.maths.gold_check import check_golds
from rlreason.rewards.maths.verifier import Case, Verifier
from rlreason.rewards.model import RewardModel
from rlreason.rewards.reward import Reward, RewardSetting, run_rewards
from rlreason.rewards.roster import Roster
from rlreason.rewards.time_limit import guarded

_LONGEST_TIMEOUT = 10**8  # seconds; timers overflow on huge values
_LAZY_ROWS_SEEN = 500  # of each data set that makes its rows on demand


class Scorer:
    """Scores completions with built-in and users' rewards.

    Args:
        rewards: Each a name, a function, a reward model, or a mapping with `function` and any of `name`, `weight`,
            `range`, `options` and `messages`. By default `prepare` picks those that suit the data.
        answer_marker: `boxed`, a text such as `Answer:`, a tag such as `<answer>`, `last_number` or `whole`.
        max_new_tokens: Where the `length` reward reaches 0.
        timeout: Seconds of processor time that Math-Verify may spend on one answer.
        reward_timeout: Seconds that one call of a user's function may take; None for no limit.
        environment: The class that plays the episodes. If it has `get_reward`, that is the reward `environment`.
    """

    def __init__(
        self,
        rewards: Sequence[RewardSetting] | None = None,
        answer_marker: str = "boxed",
        max_new_tokens: int | None = None,
        timeout: float = 5.0,
        reward_timeout: float | None = 1200.0,
        *,
        environment: type | None = None,
    ) -> None:
        check_marker(answer_marker)
        if not 0 < timeout < math.inf:
            raise RLReasonError(f"The verifier's timeout is {timeout}. Give a number of seconds above 0.")
        if reward_timeout is not None and not 0 < reward_timeout <= _LONGEST_TIMEOUT:
            raise RLReasonError(
                f"reward_timeout is {reward_timeout}. Give seconds above 0 and up to {_LONGEST_TIMEOUT}, "
                "or null for no limit."
            )
        self.rewards: list[Reward] = run_rewards(rewards, environment)
        self._roster = Roster(self.rewards)  # it adds to that list
        self._has_environment = environment is not None
        self._marker = answer_marker
        self._token_limit = max_new_tokens
        self._reward_timeout = reward_timeout
        self._verifier = Verifier(timeout)
        self._columns: set[str] = set()
        for reward in self.rewards:
            if reward.function is builtin.length:
                _check_length(reward.options.get("start", 0), max_new_tokens)

    def prepare(self, problems: Iterable[Sequence[Problem]]) -> None:
        """Check the rewards against all data sets, and start the workers.

        All rows of a list are seen, but only a sample of a lazy sequence, so pass each source on its own.
        """
        rows = [problem for data_set in problems for problem in _rows_to_check(data_set)]
        if not rows:
            return
        self._enlist(rows)
        self._columns.update(itertools.chain.from_iterable(problem.columns for problem in rows))
        to_verify = []
        for reward in self.rewards:
            if judged := [problem for problem in rows if reward.name in self._roster.names_for(problem)]:
                self._check(reward, judged)
                to_verify += judged if reward.function is builtin.correct else []
            else:
                warnings.warn(
                    f"The reward '{reward.name}' judges no row, as every data source lists other rewards.", stacklevel=2
                )
        if to_verify:
            self._check_golds(list({id(problem): problem for problem in to_verify}.values()))

    def _enlist(self, problems: Sequence[Problem]) -> None:
        """Add the rewards that suit the data, if the run names none, and those that data sets name."""
        if not self._roster.shared:
            kinds = {problem.checker is not None for problem in problems if problem.rewards is None}
            self._roster.share(["correct"] * (False in kinds) + ["quality", "feasible"] * (True in kinds))
        for problem in problems:
            self._roster.names_for(problem)

    def _check(self, reward: Reward, rows: Sequence[Problem]) -> None:
        if isinstance(reward.function, RewardModel):
            _ = reward.function.loaded  # now, so that a download does not count against reward_timeout
        elif not reward.built_in:
            Caller(self._columns).check_parameters(reward, self._has_environment)
        elif reward.function is programs.tests:
            programs.prepare(rows, reward.options)
        elif reward.function is builtin.length:
            _check_length(reward.options.get("start", 0), self._token_limit)
        elif reward.function is builtin.correct and not any(p.answer is not None and p.checker is None for p in rows):
            raise RLReasonError(
                f"The reward '{reward.name}' needs gold answers, and the data has none (see {rows[0].origin}). "
                "Name the answer column, or choose other rewards."
            )
        elif reward.function in (builtin.quality, builtin.feasible) and all(p.checker is None for p in rows):
            raise RLReasonError(
                f"The reward '{reward.name}' needs generated tasks, and the data has none. "
                "For gold answers, use 'correct'."
            )

    def _check_golds(self, rows: Sequence[Problem]) -> None:
        unchecked = [problem for problem in rows if problem.checker is None]
        if missing := [problem for problem in unchecked if problem.answer is None]:
            warnings.warn(
                f"'correct' does not apply to {len(missing)} of {len(rows)} rows checked, which have no gold "
                f"answer. The first is {missing[0].origin}.",
                stacklevel=3,
            )
        self._verifier.start()
        golds: dict[str, dict[str, None]] = {}
        for problem in unchecked:
            if problem.answer is not None and not problem.choices:
                golds.setdefault(problem.answer_marker or self._marker, {})[problem.answer] = None
        for marker, values in golds.items():
            check_golds(values, marker, self._verifier)

    def score(
        self, completions: Sequence[Completion], *, check_range: bool = False, step: int = 0, max_steps: int = 0
    ) -> list[Judgement]:
        """One judgement for each completion. `step` and `max_steps` reach users' functions in `trainer_state`."""
        if not completions:
            return []
        problems = [completion.problem for completion in completions]
        if not self.rewards:
            self.prepare([problems])
        self._enlist(problems)
        names = [self._roster.names_for(problem) for problem in problems]
        verifying = {reward.name for reward in self.rewards if reward.function is builtin.correct}
        readings = self._read(completions, [bool(verifying & own) for own in names])
        judgements = [_judgement(reading, [None] * len(self.rewards)) for reading in readings]
        caller = Caller(self._columns.union(*(problem.columns for problem in problems)), step, max_steps)
        for index, reward in enumerate(self.rewards):
            if not (places := [place for place, own in enumerate(names) if reward.name in own]):
                continue
            judged = [completions[place] for place in places]
            if reward.function is programs.tests:
                values = programs.tests(judged, **reward.options)
            elif reward.built_in:
                given = [reward.function(readings[place], **reward.options) for place in places]
                values = [checked_number(value, reward, c) for value, c in zip(given, judged, strict=True)]
            else:
                with guarded(f"The reward '{reward.name}'", self._reward_timeout):
                    values, log = caller.score(reward, judged)
                log.write_to([judgements[place] for place in places])
            if check_range and reward.weight:
                _check_range(reward, values, judged)
            for place, value in zip(places, values, strict=True):
                judgements[place].rewards[index] = value
        return judgements

    def check_answers(self, completions: Sequence[Completion]) -> list[Judgement]:
        """Judgements with `correct` as their only reward, whether or not it is one of this scorer's."""
        readings = self._read(completions, [True] * len(completions))
        return [_judgement(reading, [builtin.correct(reading)]) for reading in readings]

    def close(self) -> None:
        """End the workers. They start again when needed."""
        self._verifier.close()

    def _read(self, completions: Sequence[Completion], to_verify: Sequence[bool]) -> list[Reading]:
        readings, to_compare = [], []
        for completion, verify in zip(completions, to_verify, strict=True):
            problem, marker = completion.problem, completion.problem.answer_marker or self._marker
            text = opened_answer(completion.prefill, marker) + completion.text
            unfinished = completion.episode is not None and completion.episode.out_of_turns
            final_text = "" if unfinished else after_thinking(text, completion.prefill)
            reading = Reading(completion, self._token_limit, final_text)
            if problem.checker is None:
                reading.answer = final_answer(reading.final_text, marker)
            if verify and reading.answer is not None and problem.answer is not None:
                to_compare.append((reading, Case(tidy(problem.answer), reading.answer, tuple(problem.choices))))
            readings.append(reading)
        checked = [reading for reading in readings if reading.completion.problem.checker is not None]
        for _, group in itertools.groupby(checked, key=lambda reading: id(reading.completion.problem)):
            self._add_verdicts(list(group))
        comparisons = self._verifier.compare(case for _, case in to_compare)
        for reading, case in to_compare:
            reading.comparison = comparisons[case]
        return readings

    def _add_verdicts(self, group: list[Reading]) -> None:
        """A task may be a user's code too. Guarding it costs more than one of our verdicts, so a group shares that."""
        problem = group[0].completion.problem
        assert problem.checker is not None
        with guarded(f"The checker of {problem.origin}", self._reward_timeout):
            try:
                for reading in group:
                    reading.verdict = problem.checker.judge(reading.final_text)
            except SystemExit as error:
                raise RLReasonError(f"The checker of {problem.origin} raised {describe(error)}.") from error


def _rows_to_check(data_set: Sequence[Problem]) -> Sequence[Problem]:
    size = len(data_set)
    if isinstance(data_set, list | tuple) or size <= _LAZY_ROWS_SEEN:
        return data_set
    # Both ends, because a small file may be joined to a large task.
    middle = random.Random(0).sample(range(1, size - 1), _LAZY_ROWS_SEEN - 2)
    return [data_set[index] for index in (0, *sorted(middle), size - 1)]


def _check_length(start: float, limit: int | None) -> None:
    if limit is None:
        raise RLReasonError("The reward 'length' needs a token limit. Set max_new_tokens, or leave the reward out.")
    if not 0 <= start < limit:
        raise RLReasonError(
            f"The reward 'length' starts at {start} tokens. Give 0 or more, below max_new_tokens ({limit})."
        )


def _check_range(reward: Reward, values: Sequence[float | None], completions: Sequence[Completion]) -> None:
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not reward.low <= value <= reward.high:
            squash = " Or give it options: {sigmoid: true}." * isinstance(reward.function, RewardModel)
            raise RLReasonError(
                f"The reward '{reward.name}' gave {value} for {completion.problem.origin}, outside its range "
                f"[{reward.low:g}, {reward.high:g}], which this advantage estimator needs. Declare it in the list of "
                f"rewards: {{function: {reward.source}, range: [low, high]}}.{squash}"
            )


def _judgement(reading: Reading, values: list[float | None]) -> Judgement:
    if reading.verdict is not None:
        return Judgement(values, reading.verdict.solution, reading.verdict)
    if reading.comparison is not None:
        return Judgement(values, reading.comparison.key, timed_out=reading.comparison.timed_out)
    return Judgement(values, None if reading.answer is None else answer_key(reading.answer))
