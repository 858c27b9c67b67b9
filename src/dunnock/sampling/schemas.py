"""Rewrites a JSON Schema in the keywords that can be enforced, and warns of what that loses."""

import reprlib
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

from dunnock.sampling import patterns
from dunnock.stopping import heed_stop
from dunnock.text.json_data import plain
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import ANNOTATIONS, alternatives, referent, types_of
from dunnock.warning import warn

Schema = Json | bool

MAX_PROPERTIES = 5000
MAX_OPTIONAL = 400

ONE_SCHEMA = ("items", "additionalProperties")
LISTS = ("anyOf", "allOf", "prefixItems")
TABLES = ("properties", "patternProperties")
_AS_GIVEN = {
    *("const", "enum", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")  # llguidance's own
_FREE_FORMATS = ("binary", "password", "path", "int32", "int64", "float", "double", "enum")
_MOST_TAGGED = 128
_MOST_PATTERNS_TRIED = 64
_ALTERNATIVES = {"$ref", "anyOf"}
_VALUES = {"enum", "const"}  # pydantic 2.9 writes both for a Literal
_RULES_FOR_NAMES = (_VALUES, {"pattern", "format"}, {"minLength", "maxLength"})  # one set applies
_SHAPES = {"properties", "required", "items", "prefixItems", "additionalProperties"}


def enforceable(schema: Mapping[str, Any], param: str) -> tuple[Schema, dict[str, Schema]]:
    """The rewritten schema, and what its references point to, by `$ref`. Raises ValueError.

    Two things in them are not for llguidance: `uniqueItems`, which stays on items that list their
    values, and a `pattern` that is a list of two which both apply.
    """
    rewriter = _Rewriter(plain(schema, param), param)
    root = rewriter.rewritten(rewriter.root, "#")
    definitions: dict[str, Schema] = {}
    for path, target in rewriter.targets:  # the list grows; a long chain needs no deep stack
        definitions[f"#/$defs/{len(definitions)}"] = rewriter.rewritten(target, path)
    # A small model invents additional properties without end, so forbid them by default. That is
    # not safe where schemas combine, as one may name the properties that another would forbid.
    if not any(map(_combines, rewriter.nodes)):
        for node in rewriter.nodes:
            named = node.get("properties")
            if named and all(key in named for key in node.get("required", ())):
                node.setdefault("additionalProperties", False)
    return root, definitions


class _Rewriter:
    def __init__(self, root: Json, param: str) -> None:
        self.root = root
        self.nodes: list[Json] = []
        self.targets: list[tuple[str, object]] = []  # of references, each with its place
        self._param = param
        self._references: dict[str, str] = {}
        self._done: dict[int, Schema] = {}  # by the identity of the given node
        self._properties = 0
        self._has_bad_syntax = cache(patterns.has_bad_syntax)
        self._expansions = 0

    def rewritten(self, schema: object, path: str) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"{path} must be a schema, not {reprlib.repr(schema)}")
        if id(schema) not in self._done:
            heed_stop()
            node = self._node(schema, path)
            is_nullable = schema.get("nullable") is True
            self._done[id(schema)] = {"anyOf": [node, {"type": "null"}]} if is_nullable else node
        return self._done[id(schema)]

    def _node(self, schema: Json, path: str) -> Schema:
        node: Json = {}
        for key, value in _in_latest_draft(schema).items():
            if key in _AS_GIVEN:
                node[key] = value
            elif key == "type":
                is_list = isinstance(value, list)
                node[key] = [str(each).lower() for each in value] if is_list else str(value).lower()
            elif key == "required" and isinstance(value, list):
                node[key] = list(map(str, value))
            elif key == "$ref":
                node[key] = self._reference(str(value), path)
            elif key in ONE_SCHEMA:
                node[key] = self.rewritten(value, f"{path}/{key}")
            elif key in (*LISTS, "oneOf", *TABLES):
                node[key] = self._all(value, key, path)
            elif key == "not" and value in ({}, True):
                return False
            elif key == "uniqueItems" and value and self._lists_values(schema.get("items")):
                node[key] = True
            elif not (_says_nothing(key, value) or key in ("pattern", "format", "propertyNames")):
                self._warn(f"the keyword {key!s:.64}", path)
        self._add_patterns(node, schema, path)
        self._add_names(node, schema.get("propertyNames", True), path)
        self._expand_key_patterns(node, path)
        self._count_properties(node)
        if (options := node.pop("oneOf", None)) is not None:
            if not _exclude_each_other(schema["oneOf"], self.root):
                self._warn("the rule that a value fits only one alternative of oneOf", path)
            _require(node, "anyOf", options)
        if "anyOf" in node:
            node["anyOf"] = [option for option in node["anyOf"] if option is not False]
            if not node["anyOf"]:
                return False
        if node.keys() == {"allOf"} and len(node["allOf"]) == 1:
            only: Schema = node["allOf"][0]
            return only
        self.nodes.append(node)
        return node

    def _all(self, value: object, key: str, path: str) -> list[Schema] | dict[str, Schema]:
        if key in TABLES and isinstance(value, dict):
            return {str(at): self.rewritten(v, f"{path}/{key}/{at}") for at, v in value.items()}
        if key not in TABLES and isinstance(value, list):
            return [self.rewritten(v, f"{path}/{key}/{at}") for at, v in enumerate(value)]
        raise ValueError(f"{key} at {path} must be {'an object' if key in TABLES else 'a list'}")

    def _reference(self, given: str, path: str) -> str:
        if not given.startswith("#"):
            raise ValueError(f"$ref at {path} must point within the schema, so start with #")
        if given not in self._references:
            target = referent({"$ref": given}, self.root)
            if target is None and (target := self._anchors.get(given)) is None:
                raise ValueError(f"$ref at {path} points to {given}, which is not in the schema")
            self._references[given] = f"#/$defs/{len(self.targets)}"
            self.targets.append((given, target))
        return self._references[given]

    @cached_property
    def _anchors(self) -> dict[str, Json]:
        found, values = {}, list[Any]([self.root])
        for value in values:
            if isinstance(value, dict):
                name = value.get("$anchor") or value.get("$id") or value.get("id")
                found[f"#{name.lstrip('#')}" if isinstance(name, str) else ""] = value
            if isinstance(value, dict | list):
                values += value.values() if isinstance(value, dict) else value
        return found

    def _lists_values(self, schema: object) -> bool:
        return any("enum" in each for each in alternatives(schema, self.root))

    def _add_patterns(self, node: Json, schema: Json, path: str) -> None:
        kind, pattern = schema.get("format"), schema.get("pattern")
        if pattern is not None and (usable := self._pattern(pattern, path)) is not None:
            node["pattern"] = usable
        if kind in _FORMATS:
            node["format"] = kind
        elif own := patterns.FORMAT_PATTERNS.get(str(kind)):
            node["pattern"] = [node["pattern"], own] if "pattern" in node else own
        elif kind is not None and kind not in _FREE_FORMATS and pattern is None:
            self._warn(f"the format {kind!s:.64}", path)

    def _pattern(self, given: object, path: str) -> str | None:
        pattern, is_exact = patterns.without_look_around(str(given))
        is_tried = self._has_bad_syntax.cache_info().currsize < _MOST_PATTERNS_TRIED
        if is_tried and self._has_bad_syntax(pattern):
            pattern = patterns.with_plain_classes(pattern)
        if is_tried and self._has_bad_syntax(pattern):
            self._warn(f"the pattern {given!s:.150}, whose syntax is not known,", path)
            return None
        if not is_exact:
            self._warn(f"the look-around or back-reference in the pattern {given!s:.150}", path)
        return pattern

    def _add_names(self, node: Json, schema: object, path: str) -> None:
        """Turn `propertyNames` into the properties, or the pattern of keys, that it allows."""
        [rules, *others] = alternatives(schema, self.root) or [{"enum": []}]
        rules = {key: value for key, value in rules.items() if key != "type"}
        if not (rules or others):
            return
        names = [rules["const"]] if "const" in rules else rules.get("enum")
        pattern = rules.get("pattern") or patterns.FORMAT_PATTERNS.get(str(rules.get("format")))
        if rules.keys() <= {"minLength", "maxLength"}:
            pattern = rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
        is_usable = not (others or node.keys() & set(TABLES)) and (type(names) is list or pattern)
        if not (is_usable and any(rules.keys() <= keys for keys in _RULES_FOR_NAMES)):
            self._warn("the keyword propertyNames", path)
        if not is_usable:
            return
        values = node.get("additionalProperties", True)
        if isinstance(names, list):
            node["properties"] = dict.fromkeys(map(str, names), self._shared(values, path))
        else:
            node["patternProperties"] = {str(pattern): values}
        node["additionalProperties"] = False

    def _expand_key_patterns(self, node: Json, path: str) -> None:
        """A pattern that matches only a few keys becomes their properties, so that none repeats."""
        for given, schema in node.pop("patternProperties", {}).items():
            pattern = self._pattern(given, path)
            pattern = "" if pattern is None else pattern
            self._expansions += 1
            is_tried = self._expansions <= _MOST_PATTERNS_TRIED
            if (names := patterns.all_matches(pattern) if is_tried else None) is None:
                self._warn("the rule that no key of patternProperties appears twice", path)
                node.setdefault("patternProperties", {})[pattern] = schema
                continue
            shared = self._shared(schema, path)
            for name in names:
                named = node.setdefault("properties", {})
                named[name] = {"allOf": [named[name], shared]} if name in named else shared

    def _shared(self, schema: Schema, path: str) -> Schema:
        """A reference to a rewritten schema. Copies of it would multiply with each nesting."""
        if isinstance(schema, bool):
            return schema
        self._done[id(schema)] = schema
        self.targets.append((path, schema))
        return {"$ref": f"#/$defs/{len(self.targets) - 1}"}

    def _count_properties(self, node: Json) -> None:
        """Any optional property may come next, so their cost grows with their number squared."""
        named = node.get("properties", {})
        self._properties += len(named)
        if (count := self._properties) > MAX_PROPERTIES:
            raise ValueError(f"it has {count} properties or more; the limit is {MAX_PROPERTIES}")
        if (count := len(named.keys() - set(node.get("required", ())))) > MAX_OPTIONAL:
            raise ValueError(
                f"an object has {count} optional properties; the limit is {MAX_OPTIONAL}"
            )
        if node.get("minProperties") in range(len(set(node.get("required", ()))) + 1):
            del node["minProperties"]  # the required ones are enough
        # llguidance counts properties only if none is optional, or up to one.
        for key in ("minProperties", "maxProperties"):
            if count and node.get(key, 0) not in (0, 1):
                del node[key]
                self._warn(f"the keyword {key}", "an object with optional properties")

    def _warn(self, subject: str, path: str) -> None:
        warn(f"{self._param}: {subject} is not enforced, at {path}", self._param, kind=subject)


def _in_latest_draft(schema: Json) -> Json:
    """Older drafts write a tuple as a list of `items`, followed by `additionalItems`."""
    names = {"additionalItems": ""}
    if isinstance(schema.get("items"), list):
        names |= {"items": "prefixItems", "additionalItems": "items"}
    if not schema.keys() & {"additionalProperties", "allOf", "anyOf", "oneOf", "$ref"}:
        names["unevaluatedProperties"] = "additionalProperties"
    return {new: value for key, value in schema.items() if (new := names.get(key, key))}


def _says_nothing(key: object, value: object) -> bool:
    is_off = key in ("uniqueItems", "not", "required") and value is False
    return is_off or key in ANNOTATIONS or key == "nullable" or str(key).startswith("x-")


def _require(node: Json, key: str, value: object) -> None:
    """Add a keyword that the node may already have."""
    if key in node:
        node["allOf"] = [*node.get("allOf", ()), {key: value}]
    else:
        node[key] = value


def _exclude_each_other(options: list[Any], root: Json) -> bool:
    """Whether their types, their listed values or a required tag tell the options apart."""
    if len({id(referent(option, root)) for option in options}) < len(options):
        return False
    by_type = defaultdict(list)
    for option in options:
        if not (types := types_of(option, root)):
            return len(options) == 1
        for kind in types:
            by_type[kind].append(referent(option, root))
    return all(
        len(same) == 1 or _differ(same) or (kind == "object" and _are_tagged(same))
        for kind, same in by_type.items()
    )


def _differ(schemas: list[Any]) -> bool:
    """Whether each schema lists its values, and no two share one."""
    listed = [
        each.get("enum", [each["const"]] if "const" in each else None) if type(each) is dict else 0
        for each in schemas
    ]
    values = [repr(value) for each in listed if isinstance(each, list) for value in each]
    return all(isinstance(each, list) for each in listed) and len(set(values)) == len(values)


def _are_tagged(schemas: list[Any]) -> bool:
    tags = []
    for schema in schemas[:_MOST_TAGGED]:
        match schema:
            case {"properties": dict(named), "required": list(required)}:
                tags.append({name: named.get(name) for name in map(str, required[:_MOST_TAGGED])})
    return len(tags) == len(schemas) and any(
        _differ([each.get(name) for each in tags]) for name in tags[0]
    )


def _combines(node: Json) -> bool:
    keys = node.keys()
    if keys & {"allOf", "minProperties"}:
        return True
    return len(keys & _ALTERNATIVES) + bool(keys & _VALUES) + bool(keys & _SHAPES) > 1
