"""The formats whose arguments are a JSON object: Hermes and Qwen, Llama 3, Mistral."""

import json
from collections.abc import Mapping
from typing import Any

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.calls import CallFormat, Parsed, Tool
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.values import Scanner, decode


def _objects(body: str, tools: Mapping[str, Tool]) -> Parsed:
    """Objects with a name and arguments: one, a list, or several in a row."""
    scanner, found = Scanner(body), []
    while not scanner.is_at_end():
        value = scanner.json()
        found += value if isinstance(value, list) else [value]
        scanner.takes(";")
    return [_named(call) for call in found]


def _named(call: Any) -> tuple[str, Json]:
    known = {"name", "arguments", "parameters", "type", "id"}
    if not isinstance(call, dict) or not call.keys() <= known:
        raise ValueError("not a call")
    return str(call.get("name")), _object(call.get("arguments", call.get("parameters", {})))


def _object(value: Any) -> Json:
    if isinstance(value, str):  # some models quote it, as OpenAI's API does
        value = decode(value)
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value


def _name_then_object(body: str, tools: Mapping[str, Tool]) -> Parsed:
    name, _, arguments = body.partition("[ARGS]")
    return [(name.partition("[CALL_ID]")[0].strip(), _object(decode(arguments)))]


def _format(before: str, after: str, **fields: Any) -> CallFormat:
    """A call is `before`, its arguments and `after`. NAME stands for the function's name."""

    def grammar(rules: Rules, name: str, schema: Json) -> str:
        head, tail = rules.text(before.replace("NAME", name)), rules.text(after) if after else ""
        return f"{head} {rules.json(schema)} {tail}"

    def write(name: str, arguments: Json) -> str:
        return before.replace("NAME", name) + json.dumps(arguments, ensure_ascii=False) + after

    return CallFormat(grammar=grammar, write=write, **{"parse": _objects, **fields})


HERMES = _format(
    '\n{"name": "NAME", "arguments": ',
    "}\n",
    opener="<tool_call>",
    closer="</tool_call>",
    between="\n",
)
LLAMA = _format('{"name": "NAME", "parameters": ', "}", opener="", closer="", between=None)
MISTRAL = _format(
    "NAME[ARGS]",
    "",
    opener="[TOOL_CALLS]",
    closer="",
    parse=_name_then_object,
    markers=("[ARGS]", "[CALL_ID]"),
    short_ids=True,
)
OLDER_MISTRAL = _format(
    '{"name": "NAME", "arguments": ',
    "}",
    opener="[TOOL_CALLS]",
    closer="",
    between=", ",
    brackets=("[", "]"),
    short_ids=True,
)
