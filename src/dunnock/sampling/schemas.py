"""Checking a JSON Schema, so that llguidance enforces all that it says or the request fails."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from dunnock.text.json_data import plain
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import referent

MAX_PROPERTIES = 5000
MAX_OPTIONAL = 400

# One line, spaced as `json.dumps` does it. A model cannot pad that, and most of it is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_TABLES = ("properties", "patternProperties", "$defs", "definitions")
_ENFORCED = {
    *_ONE_SCHEMA,
    *_LISTS,
    *_TABLES,
    *("$ref", "$id", "$anchor", "$schema", "id", "type", "const", "enum", "required"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
# No value is invalid because of these.
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "$comment", "deprecated"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding", "discriminator", "nullable"),
}
_SAYS_NOTHING = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
_MOST_TAGGED = 128
_ALTERNATIVES = {"$ref", "anyOf"}
_VALUES = {"enum", "const"}  # pydantic 2.9 writes both for a Literal
_SHAPES = {"properties", "required", "items", "prefixItems", "additionalProperties"}


def for_llguidance(schema: Mapping[str, Any], param: str) -> Json:
    """A copy to compile. Raises ValueError for a keyword that would have no effect."""
    root: Json = plain(schema, param)
    nodes = list(_nodes(root, "#"))
    _check_size(nodes)
    for node in nodes:
        if "anyOf" not in node and _is_tagged(node.get("oneOf", []), root):
            node["anyOf"] = node.pop("oneOf")  # llguidance does not look for tags behind $ref
    # A small model invents additional properties without end, so forbid them by default. That is
    # not safe where schemas combine, as one may name the properties that another would forbid.
    if not any(map(_combines, nodes)):
        for node in nodes:
            named, required = node.get("properties"), node.get("required", [])
            if named and isinstance(required, list) and all(str(key) in named for key in required):
                node.setdefault("additionalProperties", False)
    return root | {"x-guidance": _LAYOUT}


def _nodes(schema: object, path: str) -> Iterator[Json]:
    """The schema and all within it, each stripped of its annotations."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise ValueError(f"{path} must be a schema, not {reprlib.repr(schema)}")
    for key, value in list(schema.items()):
        is_extension = str(key).startswith("x-") and key != "x-guidance"
        if key in _ANNOTATIONS or is_extension or (key, value) in _SAYS_NOTHING:
            del schema[key]
        elif key not in _ENFORCED:
            raise ValueError(f"the keyword {reprlib.repr(key)} at {path} is not supported")
        elif key == "$ref" and not str(value).startswith("#"):
            raise ValueError(f"$ref at {path} must point within the schema, so start with #")
        elif key in _LISTS and isinstance(value, list):
            for index, item in enumerate(value):
                yield from _nodes(item, f"{path}/{key}/{index}")
        elif key in _ONE_SCHEMA:
            yield from _nodes(value, f"{path}/{key}")
        elif key in _TABLES and isinstance(value, dict):
            for name, item in value.items():
                yield from _nodes(item, f"{path}/{key}/{name}")
        elif key in _TABLES or key in _LISTS:
            raise ValueError(
                f"{key} at {path} must be {'a list' if key in _LISTS else 'an object'}"
            )
    yield schema


def _check_size(nodes: list[Json]) -> None:
    """Any optional property may come next, so their cost grows with the square of their number."""
    if (count := sum(len(node.get("properties", ())) for node in nodes)) > MAX_PROPERTIES:
        raise ValueError(f"it has {count} properties; the limit is {MAX_PROPERTIES}")
    for node in nodes:
        required = node["required"] if isinstance(node.get("required"), list) else ()
        count = len(node.get("properties", {}).keys() - set(map(str, required)))
        if count > MAX_OPTIONAL:
            raise ValueError(
                f"an object has {count} optional properties; the limit is {MAX_OPTIONAL}"
            )


def _is_tagged(options: list[Any], root: Json) -> bool:
    """Whether the options are objects that a required property's value tells apart."""
    tags = [_tags(referent(option, root)) for option in options[:_MOST_TAGGED]]
    for name in tags[0] if tags and len(tags) == len(options) else ():
        values = [value for each in tags for value in each.get(name, ())]
        if all(name in each for each in tags) and len(set(values)) == len(values):
            return True
    return False


def _tags(schema: Any) -> dict[str, list[str | int]]:
    """The required properties that list their values."""
    match schema:
        case {"type": "object", "properties": dict(named), "required": list(required)}:
            listed = {
                name: each.get("enum", [each.get("const")])
                for name in map(str, required[:_MOST_TAGGED])
                if isinstance(each := named.get(name), dict)
            }
            return {
                name: values
                for name, values in listed.items()
                if isinstance(values, list) and all(isinstance(v, str | int) for v in values)
            }
    return {}


def _combines(node: Json) -> bool:
    keys = node.keys()
    if keys & {"allOf", "oneOf", "minProperties"}:
        return True
    return len(keys & _ALTERNATIVES) + bool(keys & _VALUES) + bool(keys & _SHAPES) > 1
