"""A cell as a prompt, and a prompt with the run's system prompt and template."""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlreason.data.read.columns import head_of, lookup, spelling
from rlreason.data.read.files import column_key, is_blank
from rlreason.errors import RLReasonError
from rlreason.problem import Message, Problem, message_text

RowPrompt = str | list[Message]

_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}  # ShareGPT's
_IMAGE_MARK = re.compile(r"<image>\n?")  # verl's; left in the text, a processor may count it as one more picture
_PLACEHOLDER = re.compile(r"(\\[A-Za-z]+)?\{([^\W\d][\w. ]*)\}")


def read_prompt(value: Any, where: str, images: int) -> tuple[RowPrompt, list[Message]]:
    """Return the prompt up to the user's last words, and the assistant's turns that follow them."""
    if is_blank(value):
        raise RLReasonError(f"{where}: the prompt is empty; fill it in or remove the row.")
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content|from|value)["']""", value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise RLReasonError(f"{where}: these messages are not valid JSON; save the data as JSON Lines.") from None
    if isinstance(value, str):
        return _IMAGE_MARK.sub("", value) if images else value, []
    if not isinstance(value, list) or not all(isinstance(t, dict) and t.keys() & {"role", "from"} for t in value):
        raise RLReasonError(
            f"{where}: a prompt must be text or a list of messages with 'role' and 'content'; "
            "mend it, name another column with prompt_column, or use --data.map."
        )
    turns = [_turn(turn, where, images) for turn in value]
    replies: list[Message] = []
    while turns and turns[-1]["role"] == "assistant":
        replies.insert(0, turns.pop())
    if not any(turn["role"] == "user" and (images or message_text(turn).strip()) for turn in turns):
        raise RLReasonError(f"{where}: no message with the role 'user' has any text; add one or remove the row.")
    return turns, replies


def _turn(turn: Message, where: str, images: int) -> Message:
    role = str(turn.get("role") or turn.get("from"))
    if column_key(role) in (*_ROLES, "system", "user", "assistant"):
        role = _ROLES.get(column_key(role), column_key(role))
    if not turn.get("role") and role not in ("system", *_ROLES.values()):
        raise RLReasonError(f"{where}: a turn is from {role!r:.40}; write 'system', 'human' or 'gpt'.")
    others = {key: value for key, value in turn.items() if key not in ("role", "content", "from", "value")}
    content = turn.get("content") or turn.get("value") or ""
    return {"role": role, "content": _content(content, where, images), **others}


def _content(content: Any, where: str, images: int) -> str | list[dict[str, str]]:
    """Return text, or parts in which an image only marks the place of the next picture of the image column."""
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


def whole_text(prompt: RowPrompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(map(message_text, prompt))


def question_of(prompt: RowPrompt) -> str:
    """Return the text of the last user turn."""
    return prompt if isinstance(prompt, str) else message_text(_last_user_turn(prompt))


def _last_user_turn(turns: list[Message]) -> Message:
    return [turn for turn in turns if turn["role"] == "user"][-1]


def with_question(prompt: RowPrompt, change: Callable[[str], str]) -> RowPrompt:
    """Return the prompt with the last text of its last user turn changed."""
    if isinstance(prompt, str):
        return change(prompt)
    prompt = copy.deepcopy(prompt)
    turn = _last_user_turn(prompt)
    if isinstance(turn["content"], str):
        turn["content"] = change(turn["content"])
    else:
        if not message_text(turn):
            turn["content"].append({"type": "text", "text": ""})
        part = [part for part in turn["content"] if "text" in part][-1]
        part["text"] = change(part["text"])
    return prompt


def with_instructions(problem: Problem, system_prompt: str | None, template: str | None) -> Problem:
    """Return the problem with the run's system prompt, and with its last user turn put into the template."""
    prompt = problem.prompt
    if template:
        prompt = with_question(prompt, lambda text: _fill(template, text, problem))
    return replace(problem, prompt=prompt, system_prompt=system_prompt or problem.system_prompt)


def columns_in(template: str) -> frozenset[str]:
    """Return the normalised names of the columns that a template fills in."""
    names = [name for command, name in _PLACEHOLDER.findall(template) if not command and name != "prompt"]
    return frozenset([*map(column_key, names), *map(head_of, names)])


def _fill(template: str, prompt: str, problem: Problem) -> str:
    def substitute(match: re.Match[str]) -> str:
        command, name = match.groups()
        if name == "prompt":
            return (command or "") + prompt
        # In \boxed{answer} the braces are LaTeX's, and filling them in would give the answer away.
        cell = None if command else lookup(problem.columns, (name,))
        if not cell:
            return match[0]
        return "" if cell.value is None else spelling(cell.value)

    return _PLACEHOLDER.sub(substitute, template)
