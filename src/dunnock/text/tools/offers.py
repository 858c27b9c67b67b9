"""The tools that a request offers, and its choice among them."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dunnock.errors import InvalidRequest
from dunnock.text.json_data import plain
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.warning import warn

MAX_TOOLS = 128
_NAME = r"[A-Za-z0-9_.-]{1,128}"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json  # a JSON Schema for an object
    strict: bool
    declaration: Json  # as chat templates read it

    @property
    def enforced(self) -> Json:
        """The schema that a grammar holds its arguments to."""
        return self.parameters if self.strict else {"type": "object"}


def read_tools(tools: object) -> dict[str, Tool]:
    """By name. A tool is OpenAI's `{"type": "function", "function": {...}}`, or its inner part."""
    listed = plain([] if tools is None else tools, "tools")
    if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
        raise _invalid("tools must be a list of objects")
    if len(listed) > MAX_TOOLS:
        raise _invalid(f"tools has {len(listed)} entries; the limit is {MAX_TOOLS}")
    found: dict[str, Tool] = {}
    for index, entry in enumerate(listed):
        if (kind := entry.get("type") or "function") != "function":
            warn(
                f"the tool of type {kind!s:.64} is left out, as only functions are offered", "tools"
            )
            continue
        tool = _tool(entry, f"tools[{index}]")
        if found.setdefault(tool.name, tool) != tool:
            raise _invalid(f"tools has two functions named {tool.name}")
    return found


class Choice(NamedTuple):
    allowed: dict[str, Tool]  # empty if the answer is to be text
    must_call: bool = False
    is_named: bool = False  # exactly one call is wanted


def read_choice(choice: object, tools: dict[str, Tool]) -> Choice:
    if choice is None or choice in ("auto", "none"):
        return Choice({} if choice == "none" else tools)
    if choice == "required" or (choice == "any" and choice not in tools):  # "any" is Mistral's
        if not tools:
            raise InvalidRequest("tool_choice needs tools to choose from", param="tool_choice")
        return Choice(tools, must_call=True)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        match choice.get("allowed_tools", choice):
            case {"tools": list(listed), **others}:
                allowed = {tool.name: tool for tool in (_named(each, tools) for each in listed)}
                return read_choice(
                    "required" if others.get("mode") == "required" else None, allowed
                )
    tool = _named(choice, tools)
    return Choice({tool.name: tool}, must_call=True, is_named=True)


def _named(choice: object, tools: Mapping[str, Tool]) -> Tool:
    name = choice
    if isinstance(choice, Mapping) and choice.get("type", "function") in ("function", "custom"):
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
    function = entry.get("function", {key: v for key, v in entry.items() if key != "type"})
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise _invalid(f"{where} needs a name of 1 to 128 letters, digits, dots, _ or -")
    function = {key: value for key, value in function.items() if value is not None}
    for key, kind, wanted in (
        ("parameters", dict, "a JSON Schema"),
        ("description", str, "a string"),
        ("strict", bool, "true or false"),
    ):
        if key in function and not isinstance(function[key], kind):
            raise _invalid(f"{key} of the function {name} must be {wanted}")
    if (given := function.get("parameters", {})).get("type") == "":  # Go's clients, for none
        given = function["parameters"] = {k: v for k, v in given.items() if v} | {"type": "object"}
    parameters = {"type": "object", **given}
    if str(parameters["type"]).lower() != "object":
        raise _invalid(f"parameters of the function {name} must have the type object")
    if not parameters.get("properties") and parameters.keys() <= {"type", "properties", "required"}:
        # Its author means a function with no arguments, though the schema allows any.
        parameters["additionalProperties"] = bool(parameters.get("required"))
    declaration = {"type": "function", "function": function}
    return Tool(name, parameters, function.get("strict", False), declaration)


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="tools")
