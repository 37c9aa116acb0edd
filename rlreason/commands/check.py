"""`rlreason inspect` and `rlreason score`: checking data and rewards without a model."""

import json
import sys
import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from rlreason.commands.parsing import OneLineErrors
from rlreason.data import load_problems
from rlreason.data.columns import COLUMN_SETTINGS
from rlreason.errors import require
from rlreason.problem import Completion, Problem
from rlreason.rewards import Scorer
from rlreason.settings import read_config

_DATA_SETTINGS = (*COLUMN_SETTINGS, "system_prompt", "prompt_template")
_BATCH = 1024


class _Parser(OneLineErrors, ArgumentParser):
    pass


def inspect(options: list[str]) -> None:
    parser = _parser("inspect", "Print each problem as it is read, one JSON object a line.")
    settings = _parse(parser, options)
    for problem in _problems(settings, require_prompt=True):
        record = {"prompt": problem.messages if problem.system_prompt else problem.prompt, "answer": problem.answer}
        _print(record | ({"images": len(problem.images)} if problem.images else {}))


def score(options: list[str]) -> None:
    parser = _parser("score", "Score the `completion` column, one JSON object a line.")
    parser.add_argument(
        "--model.rewards", type=list[Any] | None, help="as in fit; by default, those that suit the data"
    )
    parser.add_argument("--model.answer_marker", type=str, default="boxed", help="as in fit")
    parser.add_argument("--model.verifier_timeout", type=float, default=5.0, help="as in fit")
    settings = _parse(parser, options)
    rewards = settings.model.rewards
    if (
        rewards
        and (others := [r for r in rewards if (r.get("function") if isinstance(r, dict) else r) != "length"]) != rewards
    ):
        warnings.warn("The reward 'length' counts tokens, and a file has only text, so it is left out.", stacklevel=1)
        rewards = others
    scorer = Scorer(rewards, settings.model.answer_marker, timeout=settings.model.verifier_timeout)
    problems = _problems(settings, require_prompt=False)
    completions = [Completion(problem, _completion(problem)) for problem in problems]
    table = []
    try:
        scorer.prepare([problems])
        names = [reward.name for reward in scorer.rewards]
        for start in range(0, len(completions), _BATCH):
            for judgement in scorer.score(completions[start : start + _BATCH]):
                table.append(dict(zip(names, judgement.rewards, strict=True)))
                _print({"rewards": table[-1]} | ({"timed_out": True} if judgement.timed_out else {}))
    finally:
        scorer.close()
    for name in names:
        if values := [value for row in table if (value := row[name]) is not None]:
            print(f"{name}: mean {fmean(values):.4g} over {len(values)} rows", file=sys.stderr)


def _parser(command: str, description: str) -> _Parser:
    parser = _Parser(prog=f"rlreason {command}", description=description)
    parser.add_argument("source", type=dict[str, Any] | list[Any] | str, help="anything that --data.train takes")
    parser.add_argument("--config", type=str | None, help="take the settings below from a training configuration")
    parser.add_argument("--limit", type=int | None, help="only the first so many rows")
    for name in _DATA_SETTINGS:
        parser.add_argument(f"--data.{name}", type=str | None, help="as in fit")
    return parser


def _parse(parser: _Parser, options: list[str]) -> Namespace:
    settings = parser.parse_args(options)
    if not settings.config:
        return settings
    config = read_config(settings.config)
    given = {f"{part}.{key}": value for part in ("data", "model") for key, value in (config.get(part) or {}).items()}
    parser.set_defaults({key: value for key, value in given.items() if key in settings})
    return parser.parse_args(options)


def _problems(settings: Namespace, require_prompt: bool) -> Sequence[Problem]:
    return load_problems(settings.source, require_prompt=require_prompt, **settings.data.as_dict())[: settings.limit]


def _completion(problem: Problem) -> str:
    columns = problem.columns
    require("completion" in columns, f"{problem.origin} has no 'completion' to score, only {', '.join(columns)}.")
    value = columns["completion"]
    if isinstance(value, list) and value and isinstance(value[-1], dict):  # TRL's conversational form
        value = value[-1].get("content")
    return "" if value is None else str(value)


def _print(record: dict[str, Any]) -> None:
    print(json.dumps(record, default=str))  # ASCII, so that no text can control the terminal
