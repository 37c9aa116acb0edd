"""Rows to problems: which columns hold the prompt, the gold answer and the images."""

import copy
import functools
import json
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlreason.data.files import Row, fold, is_blank
from rlreason.data.images import lazy_images
from rlreason.errors import RLReasonError
from rlreason.problem import Message, Problem
from rlreason.rewards.answers import last_boxed

# In each list, the first that a row has is taken.
_PROMPTS = ("prompt", "messages", "problem", "question", "query")
_ANSWERS = (
    "reward_model.ground_truth",
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "target",
    "solution",
    "label",
)
_IMAGES = ("images", "image")
_IMAGE_MARK = re.compile(r"<image>\n?")  # verl's; left in the text, a processor may count it as one more picture
_PLACEHOLDER = re.compile(r"(\\[A-Za-z]+)?\{([^\W\d][\w. ]*)\}")


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. The others are looked for under their usual names."""

    prompt_column: str | None = None
    answer_column: str | None = None
    image_column: str | None = None
    require_prompt: bool = True

    @property
    def headers(self) -> set[str]:
        """The folded names by which a header is known from a title, and a row from a collection of rows."""
        named = [fold(name) for name in (self.prompt_column, self.answer_column, self.image_column) if name]
        return {*_PROMPTS, *_ANSWERS, *_IMAGES, "completion", *named, *(name.partition(".")[0] for name in named)}

    def problem(self, row: Row, origin: str, folder: Path) -> Problem:
        problem = Problem("", columns=row, origin=origin)
        if found := _find(row, self.image_column, _IMAGES, "image_column", origin):
            problem.images = lazy_images(found[1], folder, f"{origin}, field '{found[0]}'")
        reply = ""
        if found := _find(row, self.prompt_column, _PROMPTS, "prompt_column", origin):
            if self.require_prompt or not is_blank(found[1]):
                problem.prompt, reply = _prompt(*found, origin, len(problem.images))
        elif self.require_prompt:
            raise _no_column(row, "no prompt column", "prompt_column", origin)
        if found := _find(row, self.answer_column, _ANSWERS, "answer_column", origin):
            problem.answer = _answer(*found, origin)
        else:
            problem.answer = _marked_answer(reply) or None
        return problem


def expose_completion(row: Row) -> None:
    """Let `rlreason score` find a column such as "Completion " under its plain name."""
    if (key := _keys_by_fold(tuple(row)).get("completion")) is not None:
        row.setdefault("completion", row[key])


@functools.lru_cache(maxsize=256)
def _keys_by_fold(keys: tuple[str, ...]) -> dict[str, str]:
    return {fold(key): key for key in reversed(keys)}


@functools.lru_cache(maxsize=256)
def _candidates(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str, str]]:
    """For each of the names that may be among the keys: the name, its key, and the rest of its dotted path."""
    by_fold = _keys_by_fold(keys)
    return [
        (name, head if head in keys else by_fold[fold(head)], rest)
        for name in names
        for head, _, rest in [(name, "", ""), name.partition(".")]
        if fold(head) in by_fold
    ]


def _lookup(row: Any, names: tuple[str, ...]) -> tuple[str, Any] | None:
    """The first of the names that the row has, and its value."""
    if isinstance(row, dict):
        for name, key, rest in _candidates(tuple(row), names):
            if not rest:
                return name, row[key]
            if inner := _lookup(row[key], (rest,)):
                return name, inner[1]
    return None


def _find(row: Row, named: str | None, usual: tuple[str, ...], setting: str, origin: str) -> tuple[str, Any] | None:
    found = _lookup(row, (named,) if named else usual)
    if named and not found:
        raise _no_column(row, f"no column '{named}'", setting, origin)
    return found


def _no_column(row: Row, fault: str, setting: str, origin: str) -> RLReasonError:
    names = ", ".join(repr(name[:40]) for name in list(row)[:30])
    return RLReasonError(f"{origin}: {fault} among {names}; name the right one with {setting}.")


def _prompt(name: str, value: Any, origin: str, images: int) -> tuple[str | list[Message], str]:
    """The prompt, and the text of an assistant's reply that ended it and is kept from the model."""
    where = f"{origin}, field '{name}'"
    if is_blank(value):
        raise RLReasonError(f"{where}: the prompt is empty; fill it in or remove the row.")
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']""", value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise RLReasonError(f"{where}: these messages are not valid JSON; save the data as JSON Lines.") from None
    if isinstance(value, str):
        return _IMAGE_MARK.sub("", value) if images else value, ""
    if not isinstance(value, list) or not all(isinstance(turn, dict) and "role" in turn for turn in value):
        raise RLReasonError(
            f"{where}: a prompt must be text or a list of messages with 'role' and 'content'; "
            "mend it, or name another column with prompt_column."
        )
    turns = [{**turn, "content": _content(turn.get("content") or "", where, images)} for turn in value]
    replies = []
    while turns and str(turns[-1]["role"]).casefold() == "assistant":
        replies.append(text_of(turns.pop()))
    if not any(turn["role"] == "user" and (images or text_of(turn).strip()) for turn in turns):
        raise RLReasonError(f"{where}: no message with the role 'user' has any text; add one or remove the row.")
    if replies and name != "messages":
        warnings.warn(f"Assistant turns at the end of '{name}' are left out of the prompts.", stacklevel=1)
    return turns, replies[0] if replies else ""


def _content(content: Any, where: str, images: int) -> str | list[dict[str, str]]:
    """Text, or parts in which an image only marks the place of the next picture of the image column."""
    if isinstance(content, str):
        if not (images and _IMAGE_MARK.search(content)):
            return content
        pieces = [({"type": "image"}, {"type": "text", "text": text}) for text in _IMAGE_MARK.split(content)]
        content = [part for pair in pieces for part in pair][1:]
    parts = []
    for part in content if isinstance(content, list) else [None]:
        if isinstance(part, dict) and part.get("type") == "image" and images:
            parts.append({"type": "image"})
        elif not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise RLReasonError(f"{where}: a message's content must be text; put pictures in an 'images' column.")
        elif part["text"]:
            parts.append({"type": "text", "text": part["text"]})
    return parts


def text_of(turn: Message) -> str:
    content = turn["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _answer(name: str, value: Any, origin: str) -> str:
    if isinstance(value, dict) and "target" in value:
        value = value["target"]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = "" if is_blank(value) else _spelling(value).strip()
    if (marked := _marked_answer(text)) is not None:
        text = marked
    if not text:
        raise RLReasonError(f"{origin}, field '{name}': the gold answer is empty; fill it in or remove the row.")
    return text


def _marked_answer(solution: str) -> str | None:
    """The final answer of a worked solution: what follows #### on its last line, or else its last box."""
    _, mark, tail = solution.rstrip().rpartition("####")
    if mark and "\n" in tail.strip():  # a Markdown heading
        mark = ""
    text = tail if mark else solution
    if "\\" in text and (boxed := last_boxed(text)) is not None:
        return boxed.strip()
    return tail.strip() if mark else None


def _spelling(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


def dress(problem: Problem, system_prompt: str | None, template: str | None) -> Problem:
    """The problem with the run's system prompt, and its last user turn put into the template."""
    prompt = problem.prompt
    if template and isinstance(prompt, str):
        prompt = _fill(template, prompt, problem)
    elif template and isinstance(prompt, list):
        prompt = copy.deepcopy(prompt)
        turn = [turn for turn in prompt if turn["role"] == "user"][-1]
        if isinstance(turn["content"], str):
            turn["content"] = _fill(template, turn["content"], problem)
        else:
            if not text_of(turn):
                turn["content"].append({"type": "text", "text": ""})
            part = [part for part in turn["content"] if "text" in part][-1]
            part["text"] = _fill(template, part["text"], problem)
    return replace(problem, prompt=prompt, system_prompt=system_prompt)


def _fill(template: str, prompt: str, problem: Problem) -> str:
    def substitute(match: re.Match[str]) -> str:
        command, name = match.groups()
        if name == "prompt":
            return (command or "") + prompt
        # In \boxed{answer} the braces are LaTeX's, and filling them in would give the answer away.
        if command or not (found := _lookup(problem.columns, (name,))):
            return match[0]
        return "" if found[1] is None else _spelling(found[1])

    return _PLACEHOLDER.sub(substitute, template)
