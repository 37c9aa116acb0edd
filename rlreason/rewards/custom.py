"""Calling a user's reward function the way TRL or verl does, and tracing its faults to a row."""

import asyncio
import inspect
import itertools
import math
import os
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlreason.errors import RLReasonError, require, suggestion
from rlreason.problem import Completion
from rlreason.rewards.arguments import VERL_KEYWORDS, own_copy, trl_arguments, verl_arguments
from rlreason.rewards.logs import Log
from rlreason.rewards.reward import Reward, keywords
from rlreason.rewards.time_limit import event_loop

_FAILURES = (Exception, SystemExit, asyncio.CancelledError)


class Caller:
    """Calls users' functions for one step."""

    def __init__(self, columns: Collection[str], step: int = 0, max_steps: int = 0) -> None:
        self._columns = columns
        self._state = SimpleNamespace(global_step=step, max_steps=max_steps)

    def check_parameters(self, reward: Reward, has_environment: bool) -> None:
        trl = [*self._arguments(reward, [], Log(reward.name, 0)), *["environments"] * has_environment]
        offered = [*(_verl_keywords(reward) or trl), *reward.options]
        for p in inspect.signature(reward.function).parameters.values():
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in offered:
                require(p.name != "environments", f"The reward '{reward.name}' needs a model.environment. Name one.")
                given = "one of verl's arguments" if _verl_keywords(reward) else "a column of the data"
                raise RLReasonError(
                    f"The reward '{reward.name}' needs '{p.name}', which is neither {given} nor one of "
                    f"its options. {suggestion(p.name, offered)}"
                )

    def score(self, reward: Reward, completions: Sequence[Completion]) -> tuple[list[float | None], Log]:
        try:
            result, log = self._call(reward, completions)
        except _FAILURES as error:
            culprit, advice = self._find_culprit(reward, completions, error), self._advice(reward, completions, error)
            raise RLReasonError(f"The reward '{reward.name}' raised {describe(error)}, {culprit}.{advice}") from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise RLReasonError(
                f"The reward '{reward.name}' returned {got} for {len(completions)} completions, starting at "
                f"{completions[0].problem.origin}. Return a list with one number or None for each."
            )
        log.add_results(values)
        return [checked_number(value, reward, c) for value, c in zip(values, completions, strict=True)], log

    def _arguments(self, reward: Reward, completions: Sequence[Completion], log: Log) -> dict[str, Any]:
        """TRL's, as far as the function accepts them."""
        accepted = keywords(reward.function) if completions else None
        columns = self._columns if accepted is None else set(self._columns).intersection(accepted)
        lists = trl_arguments(completions, columns, reward.messages)
        arguments: dict[str, Any] = {
            name: cells if name == "completion_ids" else [own_copy(cell) for cell in cells]
            for name, cells in lists.items()
            if accepted is None or name in accepted
        }
        arguments |= {"trainer_state": self._state, "log_extra": log.log_extra, "log_metric": log.log_metric}
        if any(completion.environment is not None for completion in completions):
            arguments["environments"] = [completion.environment for completion in completions]
        return _accepted(arguments | reward.options, accepted)

    def _call(self, reward: Reward, completions: Sequence[Completion]) -> tuple[Any, Log]:
        log, verl, accepted = Log(reward.name, len(completions)), _verl_keywords(reward), keywords(reward.function)
        rows = [verl_arguments(completion) for completion in completions] if verl else []
        if "solution_str" in verl:
            result: Any = [reward.function(**_accepted(row | reward.options, accepted)) for row in rows]
            if inspect.iscoroutine(result[0]):
                result = _together(result)
        elif verl:
            batch = {f"{name}s": [row[name] for row in rows] for name in VERL_KEYWORDS}
            result = reward.function(**_accepted(batch | reward.options, accepted))
        else:
            result = reward.function(**self._arguments(reward, completions, log))
        if inspect.iscoroutine(result):
            future = asyncio.run_coroutine_threadsafe(result, event_loop(os.getpid()))
            try:
                result = future.result()
            finally:
                future.cancel()  # if the wait was interrupted
        return list(result) if isinstance(result, map) or inspect.isgenerator(result) else result, log

    def _find_culprit(self, reward: Reward, completions: Sequence[Completion], error: BaseException) -> str:
        # Whole groups, because a function may compare the completions of one problem.
        for _, members in itertools.groupby(completions, key=lambda completion: id(completion.problem)):
            group = list(members)
            try:
                self._call(reward, group)
            except _FAILURES as again:
                if type(again) is type(error):
                    return f"for {group[0].problem.origin}"
        return f"for the batch that starts at {completions[0].problem.origin}, but for no row of it alone"

    def _advice(self, reward: Reward, completions: Sequence[Completion], error: BaseException) -> str:
        """Names the setting `messages`, if the function took a text for a conversation or the other way round."""
        may_help = reward.messages is None and not _verl_keywords(reward)
        if not may_help or not isinstance(error, TypeError | AttributeError | LookupError):
            return ""
        wanted = {isinstance(c.problem.prompt, str) and c.episode is None for c in completions}
        for messages in sorted(wanted, reverse=True):
            try:
                self._call(replace(reward, messages=messages), completions)
            except _FAILURES as again:  # a second fault need not hide a first that is unmistakable
                if "string indices" not in str(error) or "string indices" in str(again):
                    continue
            expected, given = ("messages", "text") if messages else ("text", "messages")
            entry = f"{{function: {reward.source}, messages: {str(messages).lower()}}}"
            return f" It was given {given}. If it expects {expected}, list it as {entry}."
        return ""


def _verl_keywords(reward: Reward) -> list[str]:
    """The keywords that a function in one of verl's two forms is offered; none for one in TRL's."""
    names = inspect.signature(reward.function).parameters
    endings = [ending for ending in ("", "s") if f"solution_str{ending}" in names and "completions" not in names]
    return [name + ending for ending in endings[:1] for name in VERL_KEYWORDS]


def _accepted(arguments: dict[str, Any], accepted: Collection[str] | None) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if accepted is None or name in accepted}


async def _together(calls: list[Any]) -> list[Any]:
    return await asyncio.gather(*calls)


def checked_number(value: Any, reward: Reward, completion: Completion) -> float | None:
    if isinstance(value, Mapping):
        require(
            "score" in value,
            f"The reward '{reward.name}' returned {value!r:.60} for {completion.problem.origin}. "
            "A dictionary needs the key 'score'.",
        )
        value = value["score"]
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if value is None:
        return None
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    raise RLReasonError(
        f"The reward '{reward.name}' returned {value!r:.60} for {completion.problem.origin}. "
        "Return a finite number, or None where the reward does not apply."
    )


def describe(error: BaseException) -> str:
    """The exception and the last line that ran in the file of the user's function."""
    # An async function's exception passes through a Future and the event loop.
    ours = (
        *(f"{Path(file).parent}{os.sep}" for file in (__file__, asyncio.__file__)),
        inspect.getfile(Future),
        threading.__file__,
    )
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    summary = f"{type(error).__name__} ({' '.join(str(error).split()):.200})"
    if not frames:
        return summary
    last = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    return f"{summary} in {last.filename}, line {last.lineno}"
