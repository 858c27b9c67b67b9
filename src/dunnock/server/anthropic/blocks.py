"""From Anthropic's content blocks and tools to a chat's messages and functions."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from dunnock.checks import shown
from dunnock.errors import InvalidRequest
from dunnock.server.encoding import Json
from dunnock.warning import warn

# Coding agents start the system prompt with this. It differs in each request, so it would leave
# nothing for the prefix cache to find.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_TOOL_KEYS = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "strict": "strict",
}


def as_messages(system: object, given: object) -> list[Json]:
    """A system message among the others stays where it is, which keeps the prefix the same."""
    if not isinstance(given, list) or not given or not all(type(each) is dict for each in given):
        raise InvalidRequest("messages must be a list of objects, and not empty", param="messages")
    texts = list(_texts(system or "", "system"))
    if not all(isinstance(each, str) for each in texts):
        raise InvalidRequest("system has an image; put it in a user's message", param="system")
    parts = (_BILLING_LINE.sub("", str(text)) for text in texts)
    instructions = "\n\n".join(filter(None, parts))
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    names: dict[str, object] = {}  # of the tools that were called, by the call's id
    for index, message in enumerate(given):
        where, role = f"messages[{index}]", message.get("role")
        blocks = _blocks(message.get("content"), f"{where}.content")
        if role == "assistant":
            messages.append(_answer(blocks, where))
            names |= {
                str(b.get("id")): b.get("name") for b in blocks if b.get("type") == "tool_use"
            }
            continue
        results = [block for block in blocks if block.get("type") == "tool_result"]
        messages += (_result(block, names, where) for block in results)
        text = _joined([block for block in blocks if block.get("type") != "tool_result"], where)
        if text or not results:
            messages.append({"role": role, "content": text})
    return messages


def as_functions(tools: object) -> list[Json]:
    """A tool of another type than `custom` passes as it is, to be left out with a warning."""
    if not isinstance(tools, list) or not all(type(tool) is dict for tool in tools):
        raise InvalidRequest("tools must be a list of objects", param="tools")
    return [_function(tool) if tool.get("type") in (None, "custom") else tool for tool in tools]


def _function(tool: Json) -> Json:
    function = {_TOOL_KEYS[key]: value for key, value in tool.items() if key in _TOOL_KEYS}
    if examples := tool.get("input_examples"):
        written = json.dumps(examples, ensure_ascii=False)
        function["description"] = f"{tool.get('description') or ''}\nExamples: {written}".lstrip()
    return function


def _answer(blocks: list[Json], where: str) -> Json:
    message: Json = {"role": "assistant"}
    thoughts, others = [], []
    for block in blocks:
        if block.get("type") == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input")}
            call = {"id": block.get("id"), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif block.get("type") == "thinking":
            thoughts.append(str(block.get("thinking") or ""))
        elif block.get("type") != "redacted_thinking":
            others.append(block)
    if any(thoughts):
        message["reasoning_content"] = "\n".join(thoughts)
    return message | {"content": _joined(others, where)}


def _result(block: Json, names: dict[str, object], where: str) -> Json:
    content, call = _joined(block.get("content") or "", where), block.get("tool_use_id")
    if block.get("is_error"):
        content = f"Error: {content}" if isinstance(content, str) else ["Error: ", *content]
    name = {"name": names[str(call)]} if str(call) in names else {}
    return {"role": "tool", "tool_call_id": call, "content": content, **name}


def _blocks(content: object, where: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(type(each) in (dict, str) for each in content):
        raise InvalidRequest(f"{where} must be text or a list of blocks", param="messages")
    return [{"type": "text", "text": each} if type(each) is str else each for each in content]


def _joined(content: object, where: str) -> str | list[Any]:
    """The blocks as one text, or with images, as those and the texts between them."""
    parts = _merged(filter(None, _texts(content, where)), "\n\n")
    return parts if any(type(part) is dict for part in parts) else "".join(parts)


def _merged(parts: Iterable[str | Json], separator: str) -> list[Any]:
    """With each run of texts as one."""
    merged: list[Any] = []
    for is_text, run in groupby(parts, lambda part: type(part) is str):
        found = list(run)
        merged += [separator.join(map(str, found))] if is_text else found
    return merged


def _texts(content: object, where: str) -> Iterator[str | Json]:
    """Each block's text, or the block itself if it is an image."""
    for block in _blocks(content, where):
        heading = (block.get(key) for key in ("title", "context"))
        match block:
            case {"type": "text", "text": str(text)}:
                yield text
            case (
                {"type": "document", "source": {"type": "text", "data": inner}}
                | {"type": "document", "source": {"type": "content", "content": inner}}
                | {"type": "search_result", "content": inner}
            ):
                parts = [*map(str, filter(None, heading)), *_texts(inner, where)]
                yield from _merged(parts, "\n")
            case {"type": "tool_reference", "tool_name": str(name)}:
                yield f"The tool {name} is available."
            case {"type": "image"}:
                yield {"type": "image", "source": block.get("source")}
            case {"type": "document"}:
                why = f"{where} has a document that is not text"
                way_out = "send its text, or its pages as images"
                raise InvalidRequest(f"{why}: {way_out}", param="messages")
            case {"type": str(kind)} if kind != "text":
                warn(f"blocks of type {kind:.64} are left out", "messages")
            case _:
                why = f"{where} has {shown(block)} in place of a block with a type and text"
                raise InvalidRequest(why, param="messages")
