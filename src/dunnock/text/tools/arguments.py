"""For formats that write each argument by name, outside any JSON object."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.lark import Rules

# No value is invalid because of these.
ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "$comment", "deprecated"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding", "contentSchema"),
    *("discriminator", "$schema", "$id", "id", "$anchor", "$defs", "definitions"),
    *("markdownDescription", "errorMessage", "propertyOrdering", "externalDocs", "xml"),
}
_FLAT = {"type", "properties", "required", "additionalProperties"}
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_MOST_ALTERNATIVES = 16


@dataclass
class Argument:
    name: str
    schema: Any
    root: Json  # the schema of all the arguments

    @property
    def whole_schema(self) -> Json:
        """Its schema, with the definitions that it may refer to."""
        shared = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        schema: Json = self.schema
        return schema | shared if "$ref" in json.dumps(schema) else schema

    @cached_property
    def types(self) -> set[str]:
        return types_of(self.schema, self.root)

    @property
    def lengths(self) -> tuple[int, int | None] | None:
        """Its least and most characters, if it is any such string, or else null."""
        rules = dict(self._rules)
        least, most = rules.pop("minLength", 0), rules.pop("maxLength", None)
        are_counts = all(type(each) is int and 0 <= each < 2**31 for each in (least, most or 0))
        return (least, most) if rules == {"type": "string"} and are_counts else None

    @property
    def is_any_string(self) -> bool:
        return self.lengths == (0, None)

    @property
    def is_any_boolean(self) -> bool:
        return self._rules == {"type": "boolean"}

    @property
    def words(self) -> list[str] | None:
        """Its values other than null, if they are strings that need no escapes in any format."""
        rules = {"type": "string", **self._rules}
        words = rules.get("enum", [rules.get("const")])
        if not isinstance(words, list) or rules["type"] != "string" or len(rules) != 2:
            return None
        words = [word for word in words if word is not None]
        is_plain = all(isinstance(word, str) and re.fullmatch(r"[^<\n]*", word) for word in words)
        return words if words and is_plain else None

    @cached_property
    def _rules(self) -> Json:
        """The keywords for its values other than null. Empty if they are not in one place."""
        found = [each for each in alternatives(self.schema, self.root) if each != {"type": "null"}]
        if len(found) != 1:
            return {}
        rules = {key: value for key, value in found[0].items() if key != "nullable"}
        if isinstance(listed := rules.get("type"), list):
            others = [each for each in listed if each != "null"]
            rules["type"] = others[0] if len(others) == 1 else others
        return rules


def arguments_of(schema: Json) -> list[Argument] | None:
    """The schema's arguments, or None if it cannot be split into a schema for each.

    Only JSON can be held to such a schema, so each format also takes a JSON object.
    """
    named, required = schema.get("properties", {}), schema.get("required", [])
    if not (
        schema.keys() <= _FLAT | ANNOTATIONS
        and isinstance(named, dict)
        and isinstance(required, list)
        and (named or schema.get("additionalProperties") is False)
        and all(isinstance(name, str) and name in named for name in required)
        and all(re.fullmatch(r"[\w.-]+", str(name)) for name in named)
        and all(isinstance(each, dict) and each.get("not") != {} for each in named.values())
        and all(ref.startswith(("#/$defs/", "#/definitions/")) for ref in _references(schema))
    ):
        return None
    return [Argument(name, each, schema) for name, each in named.items()]


def in_any_order(
    rules: Rules, arguments: list[Argument], written: Callable[[Argument], str], separator: str
) -> str:
    """A rule for the required arguments and any of the optional ones."""
    required = set(arguments[0].root.get("required", ())) if arguments else set()
    members = [(rules.rule(written(each)), each.name in required) for each in arguments]
    return rules.members(members, separator)


def referent(schema: Any, root: Json) -> Any:
    """What a schema's `$ref` points to, or the schema itself if it has none."""
    if not isinstance(schema, dict) or "$ref" not in schema:
        return schema
    start, *steps = unquote(str(schema["$ref"])).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        if isinstance(target, list) and step.isdecimal() and len(step) < 9:
            target = next(iter(target[int(step) :]), None)
        else:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
    return target


def alternatives(schema: Any, root: Json, depth: int = 0) -> list[Json]:
    """The schemas of which a value must fit one, with references followed and no annotations."""
    if not isinstance(schema, dict):
        return [{}]
    rules = {
        key: value
        for key, value in schema.items()
        if key not in ANNOTATIONS and not str(key).startswith("x-")
    }
    nulls = [{"type": "null"}] if rules.pop("nullable", None) is True else []
    inner = [referent(rules, root)] if rules.keys() == {"$ref"} else None
    for key, most in (("anyOf", _MOST_ALTERNATIVES), ("oneOf", _MOST_ALTERNATIVES), ("allOf", 1)):
        if rules.keys() == {key} and isinstance(rules[key], list) and len(rules[key]) <= most:
            inner = rules[key]
    if inner is None or depth > 3:
        return nulls + ([] if rules == {"not": {}} else [rules])
    found = nulls
    for each in inner:
        found += alternatives(each, root, depth + 1)
        if len(found) > _MOST_ALTERNATIVES:
            return [rules]
    return found


def types_of(schema: Any, root: Json) -> set[str]:
    """The types that a value may have, with integer as number. Empty if it may have any."""
    found: set[str] = set()
    for each in alternatives(schema, root):
        values = [each["const"]] if "const" in each else each.get("enum")
        if named := each.get("type"):
            listed = (str(kind).lower() for kind in (named if type(named) is list else [named]))
            found |= {"number" if kind == "integer" else kind for kind in listed}
        elif isinstance(values, list):
            found |= set(map(type_name, values))
        else:
            return set()
    return found


def type_name(value: object) -> str:
    return _TYPES.get(type(value), "number")


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "$ref" in value:
        yield str(value["$ref"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)
