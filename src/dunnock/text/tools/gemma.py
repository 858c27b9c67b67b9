"""Gemma 4's calls: `call:f{x:1,y:<|"|>text<|"|>}`."""

import json

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import Argument, arguments_of, in_any_order
from dunnock.text.tools.calls import CallFormat, CallScanner
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.scanner import GEMMA_QUOTE, Reading


def _parse(scanner: CallScanner) -> Reading[None]:
    yield from scanner.takes("call:")
    name = yield from scanner.name()
    yield from scanner.bracketed_call(name)


def _grammar(rules: Rules, name: str, schema: Json) -> str:
    def written(argument: Argument) -> str:
        quote = rules.text(GEMMA_QUOTE)
        if argument.is_any_string:
            values = [f"{quote} {rules.through(GEMMA_QUOTE)}"]
        elif words := argument.words:
            values = [f"{quote} {rules.text(word + GEMMA_QUOTE)}" for word in words]
        else:
            return f"{rules.text(f'{argument.name}:')} {rules.json(argument.whole_schema)}"
        values += ['"null"'] * ("null" in argument.types)
        return f"{rules.text(f'{argument.name}:')} ({' | '.join(values)})"

    # Each name has a character after it, so that none is the start of another.
    if (arguments := arguments_of(schema)) is None:
        return f"{rules.text(f'call:{name} ')} {rules.json(schema)}"
    listed = in_any_order(rules, arguments, written, ",")
    return f"{rules.text(f'call:{name}{{')} {listed} {rules.text('}')}"


def _write(name: str, arguments: Json) -> str:
    return f"call:{name}{json.dumps(arguments, ensure_ascii=False)}"


GEMMA = CallFormat(
    opener="<|tool_call>",
    closer="<tool_call|>",
    parse=_parse,
    grammar=_grammar,
    write=_write,
    body_starts=("call:",),
    markers=(GEMMA_QUOTE,),
    stop=("<|tool_response>",),
)
