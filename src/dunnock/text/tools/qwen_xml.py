"""Qwen3.5's calls: `<function=f>`, then `<parameter=x>` around each bare value."""

import json
import re
from collections.abc import Mapping
from typing import Any

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import Argument, arguments_of, in_order, referent
from dunnock.text.tools.calls import NAME, CallFormat, Parsed, Tool
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.values import Scanner, decode

_FUNCTION = re.compile(rf"\s*<function=({NAME})>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
_END = "</parameter>"
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "number", float: "number"}


def _parse(body: str, tools: Mapping[str, Tool]) -> Parsed:
    if (function := _FUNCTION.fullmatch(body)) is None:
        raise ValueError("not a function")
    name, rest = function.groups()
    if rest.lstrip().startswith("{"):
        return [(name, decode(rest))]
    root, arguments = tools[name].parameters, {}
    named = root.get("properties")
    while rest.strip():
        if (parameter := _PARAMETER.match(rest)) is None:
            raise ValueError("not a parameter")
        schema = named.get(parameter[1]) if isinstance(named, dict) else None
        arguments[parameter[1]], rest = _value(rest[parameter.end() :], schema, root)
    return [(name, arguments)]


def _value(text: str, schema: Any, root: Json) -> tuple[Any, str]:
    """A value and the text after it. Nothing marks a string, so only the schema can tell."""
    argument = Argument("", schema if isinstance(schema, dict) else {}, False)
    if not (argument.is_any_string or argument.words):
        scanner, types = Scanner(text), _types(schema, root)
        try:
            value = scanner.value()
            scanner.expect(_END)
        except ValueError:
            pass
        else:
            kind = "null" if value is None else _TYPES.get(type(value))
            if isinstance(value, str) or kind in types or "string" not in types:
                return value, scanner.rest
    end = text.index(_END)
    return text[:end].removesuffix("\n"), text[end + len(_END) :]


def _types(schema: Any, root: Json, depth: int = 0) -> set[str]:
    """The types that a schema names, with integer as number. Empty if it may be any."""
    if not isinstance(schema, dict) or depth > 3:
        return set()
    if named := schema.get("type"):
        listed = named if isinstance(named, list) else [named]
        return {"number" if each == "integer" else str(each) for each in listed}
    if isinstance(words := schema.get("enum"), list) and all(isinstance(w, str) for w in words):
        return {"string"}
    target = referent(schema, root) if "$ref" in schema else None
    options = schema.get("anyOf") or schema.get("oneOf") or [target]
    found = (
        [_types(each, root, depth + 1) for each in options[:16]] if type(options) is list else []
    )
    return set().union(*found) if all(found) else set()


def _grammar(rules: Rules, name: str, schema: Json) -> str:
    def written(argument: Argument) -> str:
        head = f"<parameter={argument.name}>\n"
        if argument.is_any_string:
            return f"{rules.text(head)} {rules.through(_END)} {rules.text(chr(10))}"
        if words := argument.words:
            return " | ".join(rules.text(f"{head}{word}\n{_END}\n") for word in words)
        tail = rules.text(f"\n{_END}\n")
        return f"{rules.text(head)} {rules.json(argument.schema)} {tail}"

    head, tail = rules.text(f"\n<function={name}>\n"), rules.text("</function>\n")
    if (arguments := arguments_of(schema)) is None:
        return f"{head} {rules.json(schema)} {rules.text(chr(10))} {tail}"
    return f"{head} {in_order(rules, arguments, written, '')} {tail}"


def _write(name: str, arguments: Json) -> str:
    lines = [f"\n<function={name}>"]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines += [f"<parameter={key}>", text, _END]
    return "\n".join([*lines, "</function>\n"])


QWEN_XML = CallFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    between="\n",
    parse=_parse,
    grammar=_grammar,
    write=_write,
)
