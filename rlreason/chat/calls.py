"""The forms in which models write calls of tools.

A reader takes a turn's text and gives a message. Among its `tool_calls`, a text explains a call that it could not read.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlreason.problem import Message

Call = dict[str, Any]  # {"name": ..., "arguments": {...}}
Parameters = dict[str, dict[str, Any]]  # by tool, the JSON schema of each argument

_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_LLAMA_CALL = re.compile(r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:')


@dataclass(frozen=True)
class CallFormat:
    read: Callable[[str, Parameters], Message]
    write: Callable[[Call], str] | None = None  # if it can be taught to a model whose template knows no tools
    after_anchor: Callable[[str], str] | None = None  # of a response template, which also expects the stop token


class Unquoted(str):
    """Stands for a value in the description of a call."""

    def __repr__(self) -> str:
        return str(self)


def read_thinking(text: str, _: Parameters | None = None) -> Message:
    """Part the reasoning from the content. The template may have opened the tag, and the model may never close it."""
    reasoning, closed, content = text.partition("</think>")
    if not closed and not text.lstrip().startswith("<think>"):
        return {"content": text}
    return {"reasoning_content": reasoning.strip().removeprefix("<think>").strip(), "content": content}


def _tagged(tag: str, parse: Callable[[str, Parameters], Call]) -> Callable[[str, Parameters], Message]:
    """Make a reader for calls that stand in `tag`, after any reasoning. The end of the turn closes the last one."""
    pattern = re.compile(rf"<{tag}>(.*?)(?:</{tag}>|\Z)", re.DOTALL)

    def read(text: str, parameters: Parameters) -> Message:
        before = text.partition("</think>")[0]
        is_quoted = before.count(f"<{tag}>") > before.count(f"</{tag}>") and not text.lstrip().startswith("<think>")
        message = {"content": text} if is_quoted else read_thinking(text)
        calls = [_attempt(parse, body.strip(), parameters) for body in pattern.findall(message["content"])]
        return message | {"content": pattern.sub("", message["content"]), "tool_calls": calls}

    return read


def _attempt(parse: Callable[..., Call], *arguments: Any) -> Call | str:
    try:
        return parse(*arguments)
    except json.JSONDecodeError as error:
        return f"The call is not valid JSON: {error}."
    except (RecursionError, MemoryError):  # the latter is how Python's parser says it
        return "The call is nested too deeply."
    except ValueError as error:
        return str(error)


def _json_call(body: str, _: Parameters | None = None) -> Call:
    call = json.loads(body, strict=False)  # models write line breaks into code as they are
    if not isinstance(call, dict):
        raise ValueError("The call must be a JSON object, with a name and arguments.")
    return {"name": call.get("name"), "arguments": call.get("arguments", call.get("parameters", {}))}


def _xml_call(body: str, parameters: Parameters) -> Call:
    call = _XML_CALL.fullmatch(body)
    if not call:
        raise ValueError("Write the call as <function=name>...</function>.")
    name = call[1]
    rest = call[2].strip()
    arguments = {}
    place = 0
    while place < len(rest):
        argument = _XML_ARGUMENT.match(rest, place)
        if not argument:
            raise ValueError("Write each argument as <parameter=name>...</parameter>.")
        arguments[argument[1]] = _typed(argument[2], parameters.get(name, {}).get(argument[1], {}))
        place = argument.end()
    return {"name": name, "arguments": arguments}


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """Convert a value as its schema says, which alone tells 7 from "7". Templates spell None as Python does."""
    options = [schema, *schema.get("anyOf", ())]
    if any("string" in option.get("type", ()) for option in options):
        return None if schema.get("nullable") and text in ("None", "null") else text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except ValueError:
        return text


def _python_call(body: str, parameters: Parameters) -> Call:
    """Read `name(argument="value")`. The text is parsed, and never run."""
    advice = 'Write the call as name(argument="value"), with literal values.'
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
            call = ast.parse(body, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and all(k.arg for k in call.keywords)):
            raise ValueError
        values = [ast.literal_eval(value) for value in (*call.args, *(keyword.value for keyword in call.keywords))]
        values = json.loads(json.dumps(values))  # the same types as in the other forms
    except (SyntaxError, ValueError, TypeError, OverflowError):
        raise ValueError(advice) from None
    name = call.func.id
    keywords = [keyword.arg for keyword in call.keywords]
    if name not in parameters:
        return {"name": name, "arguments": dict(zip(keywords, values[len(call.args) :], strict=True))}
    names = [*list(parameters[name])[: len(call.args)], *keywords]
    if len(set(names)) < len(values):
        raise ValueError(f"The call has too many arguments, or one twice. Write {name}({', '.join(parameters[name])}).")
    return {"name": name, "arguments": dict(zip(names, values, strict=True))}


def _write_python(call: Call) -> str:
    arguments = (
        f"{name}={_json(value) if type(value) is str else repr(value)}" for name, value in call["arguments"].items()
    )
    return f"<call>{call['name']}({', '.join(arguments)})</call>"


def _write_json(call: Call) -> str:
    return f"<tool_call>\n{_json({'name': call['name'], 'arguments': call['arguments']})}\n</tool_call>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_llama3(text: str, _: Parameters) -> Message:
    """A call is the whole turn, or all that follows <|python_tag|>. Other JSON is an answer."""
    message = {"content": text} if text.lstrip().startswith(("{", "<|python_tag|>")) else read_thinking(text)
    content, tag, body = message["content"].partition("<|python_tag|>")
    if not tag:
        if not (_LLAMA_CALL.match(content) and re.search(r'"(?:parameters|arguments)"\s*:', content)):
            return message
        body = content
        content = ""
    return message | {"content": content, "tool_calls": [_attempt(_json_call, body)]}


def _read_gpt_oss(text: str, _: Parameters) -> Message:
    """A turn is several messages. Each has a header with its channel and, before or after that, any recipient."""
    reasoning = []
    content = []
    calls = []
    for part in text.split("<|end|>"):
        header, has_header, body = part.partition("<|message|>")
        recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
        if recipient and (has_header or "<|channel|>" in part):
            calls.append(_attempt(_addressed_call, recipient[1], body))
        elif "<|channel|>analysis" in header:
            reasoning.append(body)
        else:
            content.append(body if has_header else part)
    return {"reasoning_content": "\n".join(reasoning), "content": "\n".join(content), "tool_calls": calls}


def _addressed_call(name: str, body: str) -> Call:
    return {"name": name, "arguments": json.loads(body, strict=False)}


FORMS = {
    "qwen": CallFormat(_tagged("tool_call", _json_call), _write_json),
    "qwen_xml": CallFormat(_tagged("tool_call", _xml_call)),
    "llama3": CallFormat(_read_llama3),
    "gpt_oss": CallFormat(_read_gpt_oss),
    "plain": CallFormat(_tagged("call", _python_call), _write_python),
}


def checked_call(entry: Any) -> Call | str:
    """Return a call in transformers' layout, from that or from a bare name and arguments, or else what is wrong."""
    if isinstance(entry, str):
        return entry
    call = entry.get("function", entry) if isinstance(entry, dict) else None
    if not (isinstance(call, dict) and isinstance(call.get("name"), str) and call["name"]):
        return "The call has no name."
    arguments = {} if call.get("arguments") is None else call["arguments"]
    if isinstance(arguments, str):  # as OpenAI's API has them
        arguments = _attempt(json.loads, arguments)
    if not isinstance(arguments, dict):
        return "The call's arguments must be an object, with a name for each value."
    try:
        json.dumps([call["name"], arguments], ensure_ascii=False, default=str).encode()
    except (UnicodeEncodeError, RecursionError):  # an escape can spell half a character, which no log could hold
        return "The call holds an invalid character, or is nested too deeply."
    return {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
