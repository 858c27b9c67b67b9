"""Gemma 4's calls: `call:f{x:1,y:<|"|>text<|"|>}`, with the keys in order."""

import json
from collections.abc import Mapping

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import Argument, arguments_of, in_order
from dunnock.text.tools.calls import CallFormat, Parsed, Tool
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.values import GEMMA_QUOTE, Scanner


def _parse(body: str, tools: Mapping[str, Tool]) -> Parsed:
    scanner = Scanner(body)
    scanner.expect("call:")
    name = scanner.key()
    scanner.expect("{")
    arguments = scanner.pairs(":", "}")
    scanner.end()
    return [(name, arguments)]


def _grammar(rules: Rules, name: str, schema: Json) -> str:
    def written(argument: Argument) -> str:
        head = f"{argument.name}:{GEMMA_QUOTE}"
        if argument.is_any_string:
            return f"{rules.text(head)} {rules.through(GEMMA_QUOTE)}"
        if words := argument.words:
            return " | ".join(rules.text(f"{head}{word}{GEMMA_QUOTE}") for word in words)
        return f"{rules.text(f'{argument.name}:')} {rules.json(argument.schema)}"

    # Each name has a character after it, so that none is the start of another.
    if (arguments := arguments_of(schema)) is None:
        return f"{rules.text(f'call:{name} ')} {rules.json(schema)}"
    arguments.sort(key=lambda argument: argument.name.lower())
    listed = in_order(rules, arguments, written, ",")
    return f"{rules.text(f'call:{name}{{')} {listed} {rules.text('}')}"


def _write(name: str, arguments: Json) -> str:
    return f"call:{name}{json.dumps(arguments, ensure_ascii=False)}"


GEMMA = CallFormat(
    opener="<|tool_call>",
    closer="<tool_call|>",
    parse=_parse,
    grammar=_grammar,
    write=_write,
    markers=(GEMMA_QUOTE,),
    stop=("<|tool_response>",),
)
