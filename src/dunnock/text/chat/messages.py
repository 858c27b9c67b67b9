"""Checking a conversation, and putting it in the shape that chat templates read."""

import json
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dunnock.checks import valid_unicode
from dunnock.errors import InvalidRequest
from dunnock.text.tokenizer.vocabulary import Json

MAX_MESSAGES = 10_000
MAX_NESTING = 64

# A closed set, because some templates build a special token out of the role.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Parts(list[Json]):
    """Several text parts. A template that takes parts for some roles only can use it as text."""

    def __str__(self) -> str:
        return "".join(part["text"] for part in self)

    def __add__(self, other: Any) -> Any:
        return str(self) + other if isinstance(other, str) else list(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + (str(self) if isinstance(other, str) else list(self))


def plain(value: Any, param: str, depth: int = 0) -> Any:
    """A copy of `value` made of JSON's types alone, so that a template reaches no other object."""
    if depth > MAX_NESTING:
        raise InvalidRequest(f"{param} is nested over {MAX_NESTING} deep", param=param)
    if isinstance(value, str):
        return valid_unicode(f"a string in {param}", value, partial(InvalidRequest, param=param))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, list | tuple):
        return [plain(item, param, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {plain(key, param): plain(item, param, depth + 1) for key, item in value.items()}
    raise InvalidRequest(
        f"{param} must be JSON data, but has a {type(value).__name__}", param=param
    )


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain data, with `change` applied to every string and key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return type(value)(map_strings(item, change) for item in value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return value


def read_messages(messages: object, *, has_developer: bool, reads_parts: bool) -> list[Json]:
    """The checked conversation, for a template that does or does not know those two things."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _invalid("messages", "must be a list with at least one message")
    if len(messages) > MAX_MESSAGES:
        raise _invalid("messages", f"has {len(messages)} entries; the limit is {MAX_MESSAGES}")
    conversation: list[Json] = plain(messages, "messages")
    for index, message in enumerate(conversation):
        where = f"messages[{index}]"
        if not isinstance(message, dict):
            raise _invalid(where, "must be an object with a role and content")
        role = message.get("role")
        if role not in _ROLES:
            known = ", ".join(_ROLES[:5])
            raise _invalid(where, f"has the role {reprlib.repr(role)}; the roles are {known}")
        if role == "developer" and not has_developer:
            message["role"] = "system"
        # Templates test for this key, so an empty value would read as a call.
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
        if message.get("content") is None and role == "assistant":
            message["content"] = ""
        message["content"] = _content(message.get("content"), f"{where}.content", reads_parts)
        if thoughts := [message[key] for key in _REASONING if message.get(key) is not None]:
            message.setdefault("thinking", thoughts[0])
            message["reasoning_content"] = thoughts[0]
    return conversation


def _content(content: object, where: str, reads_parts: bool) -> str | Parts:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _invalid(where, "must be a string or a list of text parts")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind is not None and kind not in (*_TEXT_PARTS, "refusal"):
            raise _invalid(
                where, f"has a part of type {reprlib.repr(kind)}; only text is supported"
            )
        text = part.get("refusal" if kind == "refusal" else "text") if kind else part
        if not isinstance(text, str):
            raise _invalid(where, 'has a part that is not like {"type": "text", "text": "..."}')
        texts.append(text)
    if reads_parts and len(texts) > 1:
        return Parts({"type": "text", "text": text} for text in texts)
    return "\n".join(texts)


def _tool_calls(calls: object, where: str) -> list[Json]:
    if not isinstance(calls, list):
        raise _invalid(where, "must be a list")
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _invalid(where, "has a call with no function name")
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError) as error:
                raise _invalid(where, f"has arguments that are not valid JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise _invalid(where, "has arguments that are not a JSON object")
        function["arguments"] = plain(arguments, "messages")
    return calls


def _invalid(where: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {fault}", param="messages")
