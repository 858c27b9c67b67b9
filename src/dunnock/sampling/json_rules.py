"""Grammars for JSON in which an object's keys need not come in the schema's order.

llguidance writes keys in order, so a key that the model has skipped could never come. Objects with
a choice of order, and whatever contains them, are therefore written here as rules whose 64-bit
parameter records the keys so far. Every other part of a schema goes to llguidance.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from dunnock.sampling.schemas import LISTS, ONE_SCHEMA, TABLES, Schema, enforceable
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.lark import Member, Rules, quoted
from dunnock.warning import warn

MAX_GRAMMAR_LENGTH = 1 << 20  # characters, with the schemas of all tools

# One line, spaced as `json.dumps` does it. A model cannot pad that, and most of it is forced.
# Rules here split it into the same terminals as llguidance's, since the longest terminal wins.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRING = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
_BITS = 64
_MOST_KEYS_AT_ONCE = 900  # each takes two of the 2,000 items that llguidance follows at one point
_MOST_MERGED = 32  # schemas that describe one object
_MOST_NESTED_MERGES = 4  # merging recursive objects would never end
IN_ORDER = "in {}, keys must come in the schema's order, so one that is skipped cannot come later"
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYS = {"type", "items", "prefixItems", "minItems", "maxItems", "uniqueItems"}


class JsonRules(Rules):
    """Without `frees_order`, all keys keep the schema's order, which is cheaper to compile."""

    def __init__(self, tokenizer: Tokenizer, *, frees_order: bool) -> None:
        super().__init__(tokenizer)
        self.frees_order = frees_order
        self.has_free_order = False  # whether `frees_order` has made a difference
        self.grammars: list[Json] = []  # those that the rules refer to by name
        self._names: dict[str, str] = {}  # of those grammars, by their schema's text
        self._length = 0

    def rule(self, body: str, options: str = "") -> str:
        self._length += len(body)
        check_length(self._length)
        return super().rule(body, options)

    def json(self, schema: Mapping[str, Any]) -> str:
        return _Schema(self, schema, "tools", keeps_required=False).expression()

    def answer(self, schema: Mapping[str, Any]) -> str:
        """Its required keys keep their order, since an author may rely on reasons coming first."""
        return _Schema(self, schema, "json_schema", keeps_required=True).expression()

    def members(
        self,
        members: Sequence[Member],
        separator: str,
        ordered: Set[str] = frozenset(),
        other: str = "",
    ) -> str:
        """The required members in `ordered` keep their order. Once all the required ones are
        there, `other` may come any number of times.

        The parameter has a bit for each free member, and above those a count of the ordered ones.
        """
        required = [expression for expression, is_required in members if is_required]
        optional = [expression for expression, is_required in members if not is_required]
        ordered = set(required) if len(members) > _BITS else ordered
        counted = [each for each in required if each in ordered]
        loose = [each for each in required if each not in ordered]
        free = loose + optional
        width = len(free) + len(counted).bit_length()
        between = self.text(separator) if separator else ""
        if width > _BITS and optional:
            warn(IN_ORDER.format(f"an object with over {_BITS - 8} optional keys"), None)
        if len(members) + bool(other) < 2 or not free or width > _BITS or not self.frees_order:
            return self._in_order(members, between, other)
        self.has_free_order = True
        one, rest = f"one{len(self.lines)}", f"rest{len(self.lines)}"
        counter = f"[{len(free)}:{width}]"
        options = [f"{each} {rest}::set_bit({i}) %if bit_clear({i})" for i, each in enumerate(free)]
        options += [
            f"{each} {rest}::incr({counter}) %if eq({counter}, {i})"
            for i, each in enumerate(counted)
        ]
        is_counted, is_set = f"eq({counter}, {len(counted)})", f"is_ones([0:{len(loose)}])"
        is_done = (
            f"and({is_counted}, {is_set})" if counted and loose else is_set if loose else is_counted
        )
        if_done = f"%if {is_done}" if required else ""
        options += [f"{other} {rest}::_ {if_done}"] if other else []
        full = (len(counted) + 1 << len(free)) - 1
        if_room = "" if other else f"%if ne(_, {full:#x})"
        self.lines.append(f"{one}::_ : {' | '.join(options)}")
        self.lines.append(f'{rest}::_ : "" {if_done} | {between} {one}::_ {if_room}')
        return self.rule(f"{one}::0x0" if required else f'{one}::0x0 | ""')

    def _in_order(self, members: Sequence[Member], between: str, other: str) -> str:
        # What may follow, if no member has been written yet and if one has.
        later = self.rule(f"({between} {other})*") if other else ""
        first = self.rule(f"({other} {later})?") if other else ""
        for one, is_required in reversed(members):
            if is_required:
                first, later = self.rule(f"{one} {later}"), self.rule(f"{between} {one} {later}")
            else:
                first = self.rule(f"{one} {later} | {first}")
                later = self.rule(f"({between} {one})? {later}")
        return first

    def delegated(self, schema: Json) -> str:
        """An expression for a schema that llguidance compiles."""
        text = json.dumps(schema, allow_nan=False)
        if text not in self._names:
            self._length += len(text)
            check_length(self._length)
            name = self._names[text] = f"schema{len(self._names)}"
            self.grammars.append({"name": name, "json_schema": schema | {"x-guidance": _LAYOUT}})
        return f"@{self._names[text]}"


def check_length(length: int) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"it has {length} characters or more; the limit is {MAX_GRAMMAR_LENGTH}")


class _Schema:
    """Writes the rules for one schema and its definitions."""

    def __init__(
        self, rules: JsonRules, schema: Mapping[str, Any], param: str, keeps_required: bool
    ) -> None:
        self._rules, self._param, self._keeps_required = rules, param, keeps_required
        self._root, self._definitions = enforceable(schema, param)
        self._prefix = f"part{len(rules.lines)}_"
        self._names: dict[str, str] = {}  # of rules, by reference
        self._unwritten: list[str] = []
        self._delegations: dict[str, str] = {}  # expressions, by their schema's text
        self._merges = 0  # how many merged objects enclose the part being written
        self._free = self._free_references()

    def expression(self) -> str:
        expression = self._expression(self._root)
        for reference in self._unwritten:  # the list grows
            body = self._expression(self._definitions[reference])
            self._rules.lines.append(f"{self._names[reference]}: {body}")
        return expression

    def _free_references(self) -> set[str]:
        """The definitions that lead to a choice of order."""
        users, free = defaultdict(list), []
        for reference, schema in self._definitions.items():
            for node in _nodes(schema):
                users[node.get("$ref")].append(reference)
                free += [reference] * self._has_choice(node)
        for reference in free:  # the list grows
            free += users.pop(reference, ())
        return set(free)

    def _has_choice(self, node: Json) -> bool:
        may_move = not self._keeps_required and len(node.get("properties", ())) > 1
        return may_move or "uniqueItems" in node or _may_skip_a_key(node)

    def _expression(self, schema: Schema) -> str:
        is_free = (self._has_choice(n) or n.get("$ref") in self._free for n in _nodes(schema))
        if isinstance(schema, bool) or not self._rules.frees_order or not any(is_free):
            return self._delegated(schema)
        self._rules.has_free_order = True
        keys, kind = schema.keys(), schema.get("type")
        if keys == {"$ref"}:
            if (reference := schema["$ref"]) not in self._names:
                self._names[reference] = f"{self._prefix}{len(self._names)}"
                self._unwritten.append(reference)
            return self._names[reference]
        if keys == {"anyOf"} or (keys == {"anyOf", "type"} and self._are(schema["anyOf"], kind)):
            self._check_width(schema["anyOf"])
            return self._rules.rule(" | ".join(map(self._expression, schema["anyOf"])))
        if kind in ("object", None) and keys <= _OBJECT_KEYS:
            return self._object(schema)
        if kind in ("array", None) and keys <= _ARRAY_KEYS and _has_counts(schema):
            return self._array(schema)
        if kind and isinstance(kind, list) and keys <= _OBJECT_KEYS | _ARRAY_KEYS:
            typed = (_as_type(schema, each) for each in dict.fromkeys(kind))
            return self._rules.rule(" | ".join(map(self._expression, typed)))
        if self._merges < _MOST_NESTED_MERGES and (objects := self._as_objects(schema)):
            self._check_width(objects)
            self._merges += 1
            # A key that only some alternatives require is optional to the model that writes it.
            required = [set(each["required"]) for each in objects]
            loose = (set.union(*required) - set.intersection(*required)) & schema.get(
                "properties", {}
            ).keys()
            options = [self._object(each, loose) for each in objects]
            self._merges -= 1
            return self._rules.rule(" | ".join(options))
        return self._delegated(schema)

    def _check_width(self, options: Sequence[Schema]) -> None:
        """The parser follows all keys of all alternatives at once, and too many fail an answer."""
        waiting, seen, width = list(options), set(), 0
        for option in waiting:  # the list grows
            if isinstance(option, dict) and id(option) not in seen:
                seen.add(id(option))
                width += 1 + len(option.get("properties", ()))
                if width > _MOST_KEYS_AT_ONCE:
                    raise ValueError("its alternatives have too many keys")
                waiting += [*option.get("anyOf", ()), *option.get("allOf", ())]
                waiting += [self._definitions[option["$ref"]]] if "$ref" in option else []

    def _as_objects(self, schema: Json) -> list[Json]:
        """A plain object for each alternative of a schema that combines objects, or else none."""
        common = {key: value for key, value in schema.items() if key != "anyOf"}
        options = schema.get("anyOf", [True])
        if len(options) > _MOST_MERGED:
            return []
        merged = [self._merged([common, option]) for option in options]
        return [] if None in merged else list(filter(None, merged))

    def _merged(self, parts: list[Schema]) -> Json | None:
        """One object that means what all the parts do, if they are simple enough."""
        named: Json = {}
        required: list[str] = []
        closed = []  # the names of each part that allows no others
        for part in parts:  # the list grows
            if part is True:
                continue
            if part is False or len(parts) > _MOST_MERGED or not _can_merge(part):
                return None
            parts += [self._definitions[part["$ref"]]] if "$ref" in part else []
            parts += part.get("allOf", ())
            required += part.get("required", ())
            own = part.get("properties", {})
            closed += [own.keys()] * (part.get("additionalProperties") is False)
            for name, value in own.items():
                named[name] = {"allOf": [named[name], value]} if name in named else value
        if any(names != named.keys() for names in closed):
            return None
        return {"properties": named, "required": required, "additionalProperties": not closed}

    def _are(self, options: list[Schema], kind: object) -> bool:
        found = (self._followed(option) for option in options)
        return all(isinstance(each, dict) and each.get("type") == kind for each in found)

    def _followed(self, schema: Schema) -> Schema:
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            return self._definitions[schema["$ref"]]
        return schema

    def _object(self, schema: Json, loose: Set[str] = frozenset()) -> str:
        """The keys in `loose` may come anywhere, even if they are required."""
        rules, required = self._rules, dict.fromkeys(schema.get("required", ()))
        values, named = schema.get("additionalProperties", True), schema.get("properties", {})
        named = named | {name: values for name in required if name not in named}
        keys = {name: quoted(json.dumps(name, ensure_ascii=False)) for name in named}
        pairs = {
            name: rules.rule(f'{keys[name]} ": " {self._expression(value)}')
            for name, value in named.items()
            if value is not False or name in required
        }
        members = [(pair, name in required) for name, pair in pairs.items()]
        ordered = {pairs[name] for name in required if self._keeps_required and name not in loose}
        other = ""
        if values is not False:
            key, others = f"KEY{len(rules.lines)}", " | ".join(keys.values())
            rules.lines.append(f"{key}: {_STRING}" + (f" & ~({others})" if others else ""))
            other = rules.rule(f'{key} ": " {self._expression(values)}')
        listed = rules.members(members, ", ", ordered, other)
        return rules.rule(f'"{{" {listed} "}}"')

    def _array(self, schema: Json) -> str:
        rules, items = self._rules, schema.get("items", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if "uniqueItems" in schema:
            return self._set(schema, least, most)
        first = (schema.get("prefixItems") or [items])[:most]
        listed = ""
        if items is not False and (most is None or most > len(first)):
            counts = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            listed = rules.rule(f'(", " {self._expression(items)}){{{counts}}}')
        elif least > len(first):
            return self._delegated(schema)  # which says that nothing fits it
        for index, item in reversed(list(enumerate(first))):
            body = f"{quoted(', ') * bool(index)} {self._expression(item)} {listed}"
            listed = rules.rule(body if index < least else f"({body})?")
        return rules.rule(f'"[" {listed} "]"')

    def _set(self, schema: Json, least: int, most: int | None) -> str:
        """An array of listed values, none of which repeats."""
        rules, items = self._rules, self._followed(schema["items"])
        given = isinstance(items, dict) and items.keys() <= {"type", "enum"} and items.get("enum")
        listed = given if isinstance(given, list) and len(given) <= _BITS else []
        values = {json.dumps(each): each for each in listed}
        if not values or least > len(values) or "prefixItems" in schema:
            return self._delegated(schema)
        typed = {"type": items["type"]} if isinstance(items, dict) and "type" in items else {}
        most = len(values) if most is None else min(most, len(values))
        one, rest = f"one{len(rules.lines)}", f"rest{len(rules.lines)}"
        options = [
            f"{self._delegated(typed | {'const': value})} {rest}::set_bit({i}) %if bit_clear({i})"
            for i, value in enumerate(values.values())
        ]
        rules.lines.append(f"{one}::_ : {' | '.join(options)}")
        more = f'", " {one}::_ %if bit_count_lt(_, {most})'
        rules.lines.append(f'{rest}::_ : "" %if bit_count_ge(_, {least}) | {more}')
        options = [f'"[" {one}::0x0 "]"'] * bool(most) + ['"[" "]"'] * (not least)
        return rules.rule(" | ".join(options))

    def _delegated(self, schema: Schema) -> str:
        if schema is False:
            raise ValueError("no value fits it")
        if (text := json.dumps(schema)) not in self._delegations:
            self._delegations[text] = self._rules.delegated(self._with_definitions(schema))
        return self._delegations[text]

    def _with_definitions(self, schema: Schema) -> Json:
        root = self._for_llguidance(schema)
        definitions: Json = {}
        references = [node["$ref"] for node in _nodes(schema) if "$ref" in node]
        for reference in references:  # the list grows
            if (name := reference.rpartition("/")[2]) not in definitions:
                target = self._definitions[reference]
                definitions[name] = self._for_llguidance(target)
                references += [node["$ref"] for node in _nodes(target) if "$ref" in node]
        root = root if isinstance(root, dict) else {}
        return root | ({"$defs": definitions} if definitions else {})

    def _for_llguidance(self, schema: Schema) -> Schema:
        """A copy in llguidance's keywords, with a warning for what only our rules could enforce."""
        if isinstance(schema, bool):
            return schema
        node = dict(schema)
        if node.pop("uniqueItems", False):
            warn(f"{self._param}: the keyword uniqueItems is not enforced here", self._param)
        if self._rules.frees_order and _may_skip_a_key(node):
            place = "a schema that combines others, counts its keys or has patternProperties"
            warn(IN_ORDER.format(place), self._param)
        for key in node.keys() & {*ONE_SCHEMA}:
            node[key] = self._for_llguidance(node[key])
        for key in node.keys() & {*LISTS}:
            node[key] = list(map(self._for_llguidance, node[key]))
        for key in node.keys() & {*TABLES}:
            node[key] = {name: self._for_llguidance(each) for name, each in node[key].items()}
        if isinstance(node.get("pattern"), list):  # its own, and that of its format
            node["pattern"], second = node["pattern"]
            node["allOf"] = [*node.get("allOf", ()), {"pattern": second}]
        return node


def _nodes(schema: Schema) -> Iterator[Json]:
    """The schema and all within it. References are not followed."""
    if isinstance(schema, dict):
        yield schema
        inner = [schema[key] for key in ONE_SCHEMA if key in schema]
        inner += [each for key in LISTS for each in schema.get(key, ())]
        for each in inner + [each for key in TABLES for each in schema.get(key, {}).values()]:
            yield from _nodes(each)


def _may_skip_a_key(node: Json) -> bool:
    """Whether it has an optional key, and another key that a model could write first."""
    named = node.get("properties", {}).keys()
    has_others = len(named) > 1 or node.get("additionalProperties") is not False
    return has_others and bool(named - set(node.get("required", ())))


def _as_type(schema: Json, kind: str) -> Json:
    """The schema for those of its values that have one type."""
    keys = {"object": _OBJECT_KEYS, "array": _ARRAY_KEYS}.get(kind, set())
    return {key: value for key, value in schema.items() if key in keys} | {"type": kind}


def _can_merge(part: Json) -> bool:
    return (
        part.keys() <= _OBJECT_KEYS | {"$ref", "allOf"}
        and part.get("type", "object") == "object"
        and isinstance(part.get("additionalProperties", True), bool)
    )


def _has_counts(schema: Json) -> bool:
    least, most = schema.get("minItems", 0), schema.get("maxItems", 2**31 - 1)
    return type(least) is type(most) is int and 0 <= least <= most < 2**31
