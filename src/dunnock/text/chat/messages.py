"""Checking a conversation, and putting it in the shape that chat templates read."""

import json
import re
import reprlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from dunnock.errors import InvalidRequest
from dunnock.text.json_data import plain
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.warning import warn

MAX_MESSAGES = 10_000

# A closed set, because some templates build a special token out of the role.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_NAMES = {"human": "user", "ai": "assistant", "model": "assistant"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
IMAGE_PARTS = ("image", "image_url", "input_image")
_MEDIA_PARTS = (*IMAGE_PARTS, "input_audio", "input_file")
_READS_KEY = re.compile(r"""\.(\w+)\b(?!\()|(?:\[|get\()\s*['"](\w+)['"]""")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Parts(list[Json]):
    """Text parts that also act as a string, for templates that take parts only in some roles."""

    def __str__(self) -> str:
        return "".join(part["text"] for part in self)

    def __add__(self, other: Any) -> Any:
        return str(self) + other if isinstance(other, str) else list(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + (str(self) if isinstance(other, str) else list(self))


def read_messages(messages: object, source: str) -> list[Json]:
    """The checked conversation, with the roles and parts that the template `source` reads.

    Its images are as `take_images` leaves them.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise _invalid("messages", "must be a list with at least one message")
    if len(messages) > MAX_MESSAGES:
        raise _invalid("messages", f"has {len(messages)} entries; the limit is {MAX_MESSAGES}")
    conversation: list[Json] = plain(messages, "messages")
    has_developer, part_keys = _reads(source)
    follows_calls = False
    for index, message in enumerate(conversation):
        where = f"messages[{index}]"
        if not isinstance(message, dict):
            raise _invalid(where, "must be an object with a role and content")
        role = str(given := message.get("role")).lower()
        if (role := _OTHER_NAMES.get(role, role)) not in _ROLES:
            known = ", ".join(_ROLES[:5])
            raise _invalid(where, f"has the role {reprlib.repr(given)}; the roles are {known}")
        if role == "developer" and not has_developer:
            role = "system"
        message["role"] = "tool" if role == "function" and follows_calls else role
        # Templates test for this key, so an empty value would read as a call.
        calls = message.pop("tool_calls", None)
        if not calls and (function := message.pop("function_call", None)):
            calls = [{"type": "function", "function": function}]
        if follows_calls := bool(calls):
            message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
        message["content"] = _content(message, f"{where}.content", part_keys)
        if thoughts := [message[key] for key in _REASONING if message.get(key) is not None]:
            message.setdefault("thinking", thoughts[0])
            message["reasoning_content"] = thoughts[0]
    return conversation


@lru_cache(16)
def _reads(source: str) -> tuple[bool, frozenset[str]]:
    """Whether a template knows the developer role, and the keys that it may read of a text part."""
    keys = frozenset(map("".join, _READS_KEY.findall(source)))
    return bool(re.search("""['"]developer['"]""", source)), keys if "text" in keys else frozenset()


def _content(message: Json, where: str, part_keys: frozenset[str]) -> str | Parts:
    content, role = message.get("content"), message["role"]
    if isinstance(content, str) or (content is None and role in ("assistant", "tool")):
        return content or ""
    listed = [content] if isinstance(content, dict) else content
    if role == "tool" and not (isinstance(listed, list) and all(map(is_part, listed))):
        return json.dumps(content, ensure_ascii=False)
    if not isinstance(listed, list):
        raise _invalid(where, "must be a string or a list of text parts")
    parts, thoughts = Parts(), []
    for part in listed:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        is_thought = role == "assistant" and kind in ("thinking", "reasoning")
        if kind not in (*_TEXT_PARTS, "image") and not is_thought:
            raise _invalid(
                where,
                f"has a part of type {reprlib.repr(kind)}; only text and images are supported",
            )
        if not isinstance(text := part.get("text", part.get(kind)), str):
            raise _invalid(where, 'has a part that is not like {"type": "text", "text": "..."}')
        if part.get("image") or part.get("image_url"):
            warn("an image inside a text part is left out; give it a part of its own", "messages")
        if is_thought:
            thoughts.append(text)
        else:
            own = {key: value for key, value in part.items() if key in part_keys}
            parts.append(own | {"type": "image" if kind == "image" else "text", "text": text})
    if thoughts:
        message.setdefault("reasoning_content", "\n".join(thoughts))
    if part_keys and (len(parts) > 1 or any(len(p) > 2 or p["type"] == "image" for p in parts)):
        return parts
    return "\n".join(part["text"] for part in parts)


def is_part(value: object) -> bool:
    """Whether an item of a tool's result is a content part, as opposed to the tool's own data."""
    is_typed = isinstance(value, dict) and value.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS)
    return is_typed or isinstance(value, str)


def _tool_calls(calls: object, where: str) -> list[Json]:
    if not isinstance(calls, list):
        raise _invalid(where, "must be a list")
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _invalid(where, "has a call with no function name")
        function["arguments"] = _arguments(function.get("arguments") or {})
    return calls


def _arguments(given: object) -> Json:
    """Templates need an object, so anything else goes inside one, where the model still sees it."""
    arguments = given
    with suppress(ValueError, RecursionError):
        for _ in range(2):  # some clients encode them twice
            if isinstance(arguments, str):
                arguments = plain(json.loads(arguments), "messages")
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"invalid_arguments": given}


def _invalid(where: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"{where} {fault}", param="messages")
