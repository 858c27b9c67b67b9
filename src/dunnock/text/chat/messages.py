"""Checking a conversation, and putting it in the shape that chat templates read."""

import json
import reprlib
from typing import Any

from dunnock.errors import InvalidRequest
from dunnock.text.json_data import plain
from dunnock.text.tokenizer.vocabulary import Json

MAX_MESSAGES = 10_000

# A closed set, because some templates build a special token out of the role.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Parts(list[Json]):
    """Text parts that also act as a string, for templates that take parts only in some roles."""

    def __str__(self) -> str:
        return "".join(part["text"] for part in self)

    def __add__(self, other: Any) -> Any:
        return str(self) + other if isinstance(other, str) else list(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + (str(self) if isinstance(other, str) else list(self))


def read_messages(messages: object, *, has_developer: bool, reads_parts: bool) -> list[Json]:
    """The checked conversation, adapted if the template lacks the developer role or text parts."""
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
