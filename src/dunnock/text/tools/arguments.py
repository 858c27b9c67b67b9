"""Grammars for formats that write each argument by name, outside any JSON object."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.lark import Rules

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples"}
_FLAT = {"type", "properties", "required", "additionalProperties", "$schema", *_DEFINITIONS}


class Argument(NamedTuple):
    name: str
    schema: Json  # with the definitions that it refers to
    is_required: bool

    @property
    def is_any_string(self) -> bool:
        return self._rules == {"type": "string"}

    @property
    def is_any_boolean(self) -> bool:
        return self._rules == {"type": "boolean"}

    @property
    def words(self) -> list[str] | None:
        """Its values, if they are a list of strings that need no escapes in any format."""
        words = self.schema.get("enum")
        if not isinstance(words, list) or not words or self.schema.get("type") != "string":
            return None
        is_plain = all(isinstance(word, str) and re.fullmatch(r"[^<\n]*", word) for word in words)
        return words if is_plain and len(self._rules) == 2 else None

    @property
    def _rules(self) -> Json:
        return {key: value for key, value in self.schema.items() if key not in _NOTES}


def arguments_of(schema: Json) -> list[Argument] | None:
    """The schema's arguments, or None if it cannot be split into a schema for each.

    Only JSON can be held to such a schema, so each format also takes a JSON object.
    """
    named, required = schema.get("properties", {}), schema.get("required", [])
    if not (
        schema.keys() <= _FLAT | _NOTES
        and isinstance(named, dict)
        and isinstance(required, list)
        and (named or schema.get("additionalProperties") is False)
        and all(isinstance(name, str) and name in named for name in required)
        and all(re.fullmatch(r"[\w.-]+", str(name)) for name in named)
        and all(isinstance(each, dict) for each in named.values())
        and all(ref.startswith(("#/$defs/", "#/definitions/")) for ref in _references(schema))
    ):
        return None
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    return [
        Argument(name, each | shared if "$ref" in json.dumps(each) else each, name in required)
        for name, each in named.items()
    ]


def in_order(
    rules: Rules, arguments: list[Argument], written: Callable[[Argument], str], separator: str
) -> str:
    """A rule for the required arguments and any of the optional ones, in their order."""
    first = later = ""  # what may follow, if no argument has been written yet and if one has
    for argument in reversed(arguments):
        one = rules.rule(written(argument))
        more = f"{rules.text(separator)} {one}" if separator else one
        if argument.is_required:
            first, later = rules.rule(f"{one} {later}"), rules.rule(f"{more} {later}")
        else:
            first, later = rules.rule(f"{one} {later} | {first}"), rules.rule(f"({more})? {later}")
    return first


def referent(schema: Any, root: Json) -> Any:
    """What a schema's `$ref` points to, or the schema itself if it has none."""
    if not isinstance(schema, dict) or "$ref" not in schema:
        return schema
    start, *steps = str(schema["$ref"]).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "$ref" in value:
        yield str(value["$ref"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)
