"""The flags that shape an answer: its constraint, its tools and its reasoning."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dunnock.cli.options import Flags, flag
from dunnock.errors import InvalidRequest


@dataclass(frozen=True)
class ConstraintFlags(Flags):
    json_schema: str | None = flag("The answer is JSON that fits this schema.", metavar="JSON|FILE")
    regex: str | None = flag("The whole answer matches this.")
    choices: list[str] | None = flag("The answer is one of these. Repeatable.", metavar="TEXT")
    grammar: str | None = flag("The answer follows this Lark or GBNF grammar.", metavar="TEXT|FILE")

    def settings(self) -> dict[str, Any]:
        """For `SamplingParams`."""
        values = self.given()
        if self.json_schema is not None:
            values["json_schema"] = _json("--json-schema", self.json_schema)
        if self.grammar is not None and not ("::=" in self.grammar or "start:" in self.grammar):
            values["grammar"] = _read("--grammar", self.grammar)
        return values


@dataclass(frozen=True)
class TurnFlags(Flags):
    tools: str | None = flag("A list of functions, as OpenAI takes them.", metavar="JSON|FILE")
    tool_choice: str | None = flag("auto (the default), none, required or a function's name.")
    think: bool | None = flag("Switch a model's reasoning on or off.", "--think/--no-think")
    reasoning_effort: str | None = flag("How long gpt-oss reasons: low, medium or high.")

    def settings(self) -> dict[str, Any]:
        """For `LLM.chat`."""
        values = self.given()
        if self.tools is not None:
            values["tools"] = _json("--tools", self.tools)
        if self.reasoning_effort not in (None, "low", "medium", "high"):
            raise InvalidRequest("--reasoning-effort must be low, medium or high")
        names = {"think": "enable_thinking", "reasoning_effort": "reasoning_effort"}
        if variables := {names[name]: values.pop(name) for name in names if name in values}:
            values["chat_template_kwargs"] = variables
        return values


def _json(name: str, given: str) -> Any:
    text = given if given.lstrip().startswith(("{", "[")) else _read(name, given)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict | list):
        raise InvalidRequest(f"{name} must be a JSON object or list")
    return value


def _read(name: str, path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequest(f"the file for {name} is not UTF-8 text") from None
    except OSError as error:
        raise InvalidRequest(f"{name} cannot read {path:.200}: {error.strerror}") from None
