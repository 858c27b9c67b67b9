"""The flags that shape an answer: its constraint, its tools and its reasoning."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dunnock.cli.options import Flags
from dunnock.errors import InvalidRequest


@dataclass(frozen=True)
class ConstraintFlags(Flags):
    json_schema: Annotated[
        str | None, Option(metavar="JSON|FILE", help="The answer is JSON that fits this schema.")
    ] = None
    regex: Annotated[str | None, Option(help="The whole answer matches this.")] = None
    choices: Annotated[
        list[str] | None, Option(metavar="TEXT", help="The answer is one of these. Repeatable.")
    ] = None
    grammar: Annotated[
        str | None,
        Option(metavar="TEXT|FILE", help="The answer follows this Lark or GBNF grammar."),
    ] = None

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
    tools: Annotated[
        str | None, Option(metavar="JSON|FILE", help="A list of functions, as OpenAI takes them.")
    ] = None
    tool_choice: Annotated[
        str | None, Option(help="auto (the default), none, required or a function's name.")
    ] = None
    think: Annotated[
        bool | None, Option("--think/--no-think", help="Switch a model's reasoning on or off.")
    ] = None

    def settings(self) -> dict[str, Any]:
        """For `LLM.chat`."""
        values = self.given()
        if self.tools is not None:
            values["tools"] = _json("--tools", self.tools)
        if self.think is not None:
            values["chat_template_kwargs"] = {"enable_thinking": values.pop("think")}
        return values


def _json(flag: str, given: str) -> Any:
    text = given if given.lstrip().startswith(("{", "[")) else _read(flag, given)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(value, dict | list):
        raise InvalidRequest(f"{flag} must be a JSON object or list")
    return value


def _read(flag: str, path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequest(f"the file for {flag} is not UTF-8 text") from None
    except OSError as error:
        raise InvalidRequest(f"{flag} cannot read {path:.200}: {error.strerror}") from None
