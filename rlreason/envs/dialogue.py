"""One episode, as messages."""

import inspect
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from rlreason.envs.rules import Rules
from rlreason.envs.runner import Runner
from rlreason.errors import Overdue, RLReasonError, UserCodeError, require, suggestion, user_code
from rlreason.problem import Episode, Message, Problem
from rlreason.rewards.arguments import own_copy


class EndEpisode(Exception):
    """Raise it in a tool or in `on_message` to end the episode there. Its text, if any, is the last reply."""


class Dialogue:
    """Holds an episode's environment, answers the model's messages, and keeps count of what goes wrong."""

    def __init__(self, rules: Rules, problem: Problem) -> None:
        self.rules = rules
        self.problem = problem
        self.episode = Episode()
        self._environment: Any = None
        self._is_closed = False
        self.is_over = False  # by the environment's choice
        self.runner = Runner(rules.concurrent)

    @property
    def environment(self) -> Any:
        """The episode's environment. Once the episode is closed, reading it hands it over.

        A sampler's requests hold the dialogue in a cycle, which would keep its resources until a garbage collection.
        """
        environment = self._environment
        if self._is_closed:
            self._environment = None
        return environment

    def open(self) -> Future[None]:
        """Reset a new environment. `problem` then ends in what it said."""
        return self.runner.start(self._open)

    def answer(self, message: Message, malformed: Sequence[str]) -> Future[list[Message]] | None:
        """Start on the replies to a message of the model's, or return None if it asks for none."""
        if not (message.get("tool_calls") or malformed or self.rules.converses):
            return None
        return self.runner.start(partial(self._answer, message.get("tool_calls") or [], malformed, message))

    def close(self) -> Future[None]:
        """Ask the environment for its reward."""
        return self.runner.start(self._close)

    def _open(self) -> None:
        if not self.rules.factory:
            return
        self._environment = self._required("constructor", self.rules.factory)
        row = _own(self.problem.columns | {"prompt": self.problem.prompt})
        said = self._required("reset", partial(self.environment.reset, **row))
        if said is not None:
            self.episode.observation = _text(said)
            self.problem = replace(self.problem, prompt=_extended(self.problem.prompt, self.episode.observation))

    def _close(self) -> None:
        if hasattr(self.environment, "get_reward"):
            self.episode.reward = self._required("get_reward", self.environment.get_reward)
        self._is_closed = True
        self.runner.close()

    def _answer(self, calls: list[dict[str, Any]], malformed: Sequence[str], message: Message) -> list[Message]:
        if not calls and not malformed:
            said = self._result("on_message", partial(self.environment.on_message, message["content"]))
            if said is None or (self.is_over and not said):
                return []
            return [{"role": "user", "content": str(said)}]
        self.episode.calls += len(calls) + len(malformed)
        # In order, since one call may depend on the state that another left.
        results = [(call["function"]["name"], self._call(**call["function"])) for call in calls if not self.is_over]
        results += [("error", self._error("malformed", reason)) for reason in malformed]
        return [{"role": "tool", "name": name, "content": str(result)} for name, result in results]

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        tools = self.rules.tools_of(self.environment)
        if name not in tools:
            return self._error("unknown_tool", f"There is no tool '{name}'. {suggestion(name, tools)}")
        try:
            inspect.signature(tools[name]).bind(**arguments)
        except TypeError as error:
            return self._error("malformed", f"Wrong arguments for {name}: {error}.")
        call = partial(tools[name], **_own(arguments))
        return self._result(name, call, limited=tools[name] is not self.rules.self_timed)

    def _result(self, name: str, call: Callable[[], Any], limited: bool = True) -> Any:
        """Run a call that the model caused. Its failure goes back to the model."""
        try:
            with user_code(name):
                result = self.runner.call(call, self.rules.tool_timeout if limited else None)
                return None if result is None else _text(result)  # this can fail too, as for a number of 5,000 digits
        except UserCodeError as failure:
            return self._reply_to_error(name, failure.__cause__)

    def _reply_to_error(self, name: str, error: BaseException | None) -> str | dict[str, str]:
        if isinstance(error, EndEpisode):
            self.is_over = True
            return str(error)
        if isinstance(error, Overdue | TimeoutError):
            own_words = str(error) if isinstance(error, TimeoutError) else ""
            return self._error("timeout", own_words or f"{name} did not finish in {self.rules.tool_timeout:g} seconds.")
        # Python shows each warning once. Without it, a bug in a tool would look like the model's mistake.
        warnings.warn(
            f"The tool {name} raised {type(error).__name__}. The model is told, and samples.jsonl has the text."
            + self._thread_hint(error),
            stacklevel=1,
        )
        return self._error("exception", str(error) or type(error).__name__)

    def _error(self, kind: str, text: str) -> dict[str, str]:
        self.episode.errors.append(kind)
        return {"error": text}

    def _required(self, name: str, call: Callable[[], Any]) -> Any:
        """Run a call in which the model has no part. Its failure stops the run."""
        try:
            with user_code(f"{self.problem.origin}: the environment's {name}"):
                return self.runner.call(call, self.rules.reward_timeout)
        except UserCodeError as failure:
            error = failure.__cause__
            hint = " It is given every column of the row, so let it take **kwargs." if "keyword" in str(error) else ""
            raise RLReasonError(f"{failure}{hint}{self._thread_hint(error)}") from error

    def _thread_hint(self, error: BaseException | None) -> str:
        if self.rules.concurrent and re.search(r"\bthreads?\b", str(error), re.IGNORECASE):
            return " The error is about threads: model.concurrent_tools false keeps the calls on the main one."
        return ""


def _own(values: dict[str, Any]) -> dict[str, Any]:
    """Copy the values, so that a user's code can change neither the data set nor the record of what the model said."""
    return {name: own_copy(value) for name, value in values.items()}


def _text(result: Any) -> str:
    parts = result if isinstance(result, list) else []
    if not (parts and all(isinstance(part, dict) and part.get("type") in ("text", "image") for part in parts)):
        return str(result)
    require(
        all(part["type"] == "text" for part in parts),
        "A tool or an environment gave an image, but only a prompt can hold one. Have it give text.",
    )
    return "".join(part["text"] for part in parts)


def _extended(prompt: str | list[Message], text: str) -> str | list[Message]:
    if isinstance(prompt, str):
        return prompt + text
    content = prompt[-1]["content"]
    content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*prompt[:-1], prompt[-1] | {"content": content}]
