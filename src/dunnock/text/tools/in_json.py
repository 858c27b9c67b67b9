"""The formats whose arguments are a JSON object: Hermes and Qwen, Llama 3, Mistral, Granite."""

import json
from typing import Any

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.calls import CallFormat, CallScanner
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.scanner import Reading, Write, as_json, ignore

_ARGUMENT_KEYS = ("arguments", "parameters", "args")


def read_objects(scanner: CallScanner) -> Reading[None]:
    """Objects with a name and arguments: one, a list, or several in a row."""
    yield from scanner.takes("[")
    yield from _call(scanner)
    while True:
        end = scanner.at
        yield from scanner.takes(",", ";")
        if (yield from scanner.peek()) != "{":
            scanner.at = end
            break
        yield from _call(scanner)
    while (yield from scanner.takes("]", "}", ";")):  # small models lose count of their brackets
        pass


def read_arguments(scanner: CallScanner, write: Write) -> Reading[None]:
    """An object. Some models quote it, as OpenAI's API does, or write an empty value for none."""
    if (yield from scanner.takes("{")):
        return (yield from scanner.pairs("}", write))
    if (yield from scanner.peek()) == "}":
        write("{}")
        return
    pieces: list[str] = []
    yield from scanner.value(pieces.append)
    value = json.loads("".join(pieces)) or "{}"
    if not isinstance(value, str) or not (text := as_json(value)).startswith("{"):
        raise ValueError("not an object")
    write(text)


def _call(scanner: CallScanner, is_inner: bool = False) -> Reading[None]:
    name, is_begun, held = "", False, list[str]()
    yield from scanner.expect("{")
    yield from scanner.takes("{")  # Qwen2.5 learned doubled braces from a fault in its template
    while True:
        key = yield from scanner.key()
        yield from scanner.expect(":")
        if key == "function" and (yield from scanner.peek()) == "{" and not (name or is_inner):
            yield from _call(scanner, is_inner=True)
            yield from scanner.takes("}")
            return
        if key in ("name", "function") and not name:
            name = yield from scanner.name()
        elif key in _ARGUMENT_KEYS and held:  # Granite writes them before the name, and again after
            again: list[str] = []
            yield from read_arguments(scanner, again.append)
            if "".join(again) != "".join(held):
                raise ValueError("two sets of arguments")
        elif key in _ARGUMENT_KEYS and not is_begun:
            if is_begun := bool(name):
                scanner.begin(name)
            yield from read_arguments(scanner, scanner.write if is_begun else held.append)
        elif key in ("type", "id"):
            yield from scanner.value(ignore)
        else:
            raise ValueError("not a call")
        if not (yield from scanner.takes(",")) or (yield from scanner.peek()) == "}":
            break
    is_closed = yield from scanner.takes("}")
    if not is_begun:
        is_over = is_closed or (yield from scanner.peek()) in ("<", "")
        needs_arguments = name in scanner.tools and scanner.tools[name].parameters.get("required")
        if not is_over or not (held or scanner.has_opener or (is_closed and not needs_arguments)):
            raise ValueError("not a call")
        scanner.begin(name)
        scanner.write("".join(held) or "{}")
    scanner.end()


def name_then_object(scanner: CallScanner) -> Reading[None]:
    if (yield from scanner.peek()) in ("[", "{"):
        return (yield from read_objects(scanner))
    name = yield from scanner.name()
    if (yield from scanner.takes("[CALL_ID]")):
        yield from scanner.key()
    yield from scanner.takes("[ARGS]")
    yield from scanner.bracketed_call(name)


def _format(before: str, after: str, **fields: Any) -> CallFormat:
    """A call is `before`, its arguments and `after`. NAME stands for the function's name."""

    def grammar(rules: Rules, name: str, schema: Json) -> str:
        head, tail = rules.text(before.replace("NAME", name)), rules.text(after) if after else ""
        return f"{head} {rules.json(schema)} {tail}"

    def write(name: str, arguments: Json) -> str:
        return before.replace("NAME", name) + json.dumps(arguments, ensure_ascii=False) + after

    return CallFormat(grammar=grammar, write=write, **{"parse": read_objects, **fields})


def _list_format(opener: str, **fields: Any) -> CallFormat:
    fields |= {"opener": opener, "closer": "", "between": ", ", "brackets": ("[", "]")}
    return _format('{"name": "NAME", "arguments": ', "}", **fields)


HERMES = _format(
    '\n{"name": "NAME", "arguments": ',
    "}\n",
    opener="<tool_call>",
    closer="</tool_call>",
    body_starts=('{"name"', "\n{"),
    between="\n",
)
LLAMA = _format(
    '{"name": "NAME", "parameters": ',
    "}",
    opener="",
    closer="",
    between=None,
    body_starts=("\n{", "\n["),
)
MISTRAL = _format(
    "NAME[ARGS]",
    "",
    opener="[TOOL_CALLS]",
    closer="",
    parse=name_then_object,
    markers=("[ARGS]", "[CALL_ID]"),
    short_ids=True,
)
OLDER_MISTRAL = _list_format("[TOOL_CALLS]", short_ids=True)
# Granite 3.1 is told to write its token, like the other versions, but spells out the other opener.
GRANITE = _list_format("<|tool_call|>", other_opener="<tool_call>")
