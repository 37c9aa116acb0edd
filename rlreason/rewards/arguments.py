"""What a user's reward is given: TRL's keywords for a batch, or verl's for one completion."""

import copy
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from rlreason.problem import Completion, Message

VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")  # verl's batch form adds an s to each


def trl_getters(columns: Collection[str], messages: bool | None) -> dict[str, Callable[[Completion], Any]]:
    """Return, by keyword, the function that gives a completion's item. `messages` forces conversations or texts."""
    return {
        **{name: partial(_cell, name) for name in columns if name not in ("prompt", "completion")},
        "answer": _answer,
        "prompts": lambda c: own_copy(_prompt(c, messages)),
        "completions": lambda c: own_copy(_reply(c, messages)),
        "completion_ids": lambda c: None if c.token_ids is None else list(c.token_ids),
    }


def verl_arguments(completion: Completion) -> dict[str, Any]:
    """Return verl's keywords. The ground truth is the cell as it stands, and not the gold answer read from it."""
    problem = completion.problem
    row = problem.columns
    holder = row.get("reward_model")
    truth = holder["ground_truth"] if isinstance(holder, dict) and "ground_truth" in holder else row.get("ground_truth")
    return {
        "data_source": row.get("data_source") or problem.source,
        "solution_str": completion.text,
        "ground_truth": problem.answer if truth is None else own_copy(truth),
        "extra_info": own_copy(row.get("extra_info")) or {},
    }


def own_copy(cell: Any) -> Any:
    """Copy a list or a dictionary, so that a function that changes its arguments leaves the data set as it is."""
    return copy.deepcopy(cell) if isinstance(cell, list | dict) else cell


def _cell(name: str, completion: Completion) -> Any:
    return own_copy(completion.problem.columns.get(name))


def _answer(completion: Completion) -> Any:
    cell = _cell("answer", completion)
    return completion.problem.answer if cell is None else cell


def _prompt(completion: Completion, messages: bool | None) -> str | list[Message]:
    problem = completion.problem
    if (messages is None and completion.episode is None) or (messages is False and isinstance(problem.prompt, str)):
        return problem.prompt
    return problem.messages


def _reply(completion: Completion, messages: bool | None) -> str | list[Message]:
    if messages is None:
        messages = completion.episode is not None or not isinstance(completion.problem.prompt, str)
    if not messages:
        return completion.text
    if completion.episode:
        return completion.episode.messages
    return [{"role": "assistant", "content": completion.text}]
