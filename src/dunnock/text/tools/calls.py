"""The tools that a request offers, and the calls that an answer makes."""

import re
import reprlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dunnock.errors import InvalidRequest
from dunnock.text.json_data import plain
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.lark import Rules

MAX_TOOLS = 128
NAME = r"[A-Za-z0-9_.-]{1,128}"

Parsed = list[tuple[str, Json]]  # each function's name, with its arguments


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    index: int  # its place among the calls of its answer
    id: str
    name: str
    arguments: str  # a JSON object

    def as_dict(self) -> Json:
        """The call as an entry of a message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json  # a JSON Schema for an object
    strict: bool
    declaration: Json  # as chat templates read it


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a family of models writes calls. A block of them is `opener`, a body and `closer`."""

    opener: str  # if empty, a block is the whole answer
    closer: str  # if empty, a block runs to the next one or to the end
    parse: Callable[[str, Mapping[str, Tool]], Parsed]  # reads a body, or raises ValueError
    grammar: Callable[[Rules, str, Json], str]  # for one call, given its name and schema
    write: Callable[[str, Json], str]  # one call, for a template that cannot write past ones
    between: str | None = ""  # separates two calls; None if a turn holds only one
    brackets: tuple[str, str] | None = None  # around a turn's calls, where one block holds all
    markers: tuple[str, ...] = ()  # within a body; they may be special tokens
    stop: tuple[str, ...] = ()  # what the model writes to hand over to the tools
    short_ids: bool = False  # its templates refuse any id but nine letters or digits

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"


def read_tools(tools: object) -> dict[str, Tool]:
    """By name. A tool is OpenAI's `{"type": "function", "function": {...}}`, or its inner part."""
    listed = plain([] if tools is None else tools, "tools")
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise _invalid("tools must be a list of objects")
    if len(listed) > MAX_TOOLS:
        raise _invalid(f"tools has {len(listed)} entries; the limit is {MAX_TOOLS}")
    found: dict[str, Tool] = {}
    for index, entry in enumerate(listed):
        tool = _tool(entry, f"tools[{index}]")
        if found.setdefault(tool.name, tool) is not tool:
            raise _invalid(f"tools has two functions named {tool.name}")
    return found


def read_choice(choice: object, tools: Mapping[str, Tool]) -> str | Tool:
    """One of "auto", "none" and "required", or the tool that must be called."""
    if choice is None or choice in ("auto", "none"):
        return "auto" if tools and choice != "none" else "none"
    if choice == "required":
        if not tools:
            raise InvalidRequest("tool_choice needs tools to choose from", param="tool_choice")
        return "required"
    name = choice
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function", choice)
        name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in tools:
        raise InvalidRequest(
            "tool_choice must be auto, none, required or one of the functions in tools, "
            f"not {reprlib.repr(name or choice)}",
            param="tool_choice",
        )
    return tools[name]


def _tool(entry: Json, where: str) -> Tool:
    if (kind := entry.get("type", "function")) != "function":
        raise _invalid(f"{where} has the type {reprlib.repr(kind)}; only function is supported")
    function = entry.get("function", {key: v for key, v in entry.items() if key != "type"})
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise _invalid(f"{where} needs a name of 1 to 128 letters, digits, dots, _ or -")
    function = {key: value for key, value in function.items() if value is not None}
    for key, kind, wanted in (
        ("parameters", dict, "a JSON Schema"),
        ("description", str, "a string"),
        ("strict", bool, "true or false"),
    ):
        if key in function and not isinstance(function[key], kind):
            raise _invalid(f"{key} of the function {name} must be {wanted}")
    parameters = {"type": "object", **function.get("parameters", {})}
    if parameters["type"] != "object":
        raise _invalid(f"parameters of the function {name} must have the type object")
    if not parameters.get("properties") and parameters.keys() <= {"type", "properties", "required"}:
        # Its author means a function with no arguments, though the schema allows any.
        parameters["additionalProperties"] = bool(parameters.get("required"))
    declaration = {"type": "function", "function": function}
    return Tool(name, parameters, function.get("strict", False), declaration)


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="tools")
