"""LFM2's calls, a Python list: `[f(x=1, y="text"), g()]`."""

import json
from collections.abc import Mapping

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import Argument, arguments_of, in_order
from dunnock.text.tools.calls import CallFormat, Parsed, Tool
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.values import Scanner


def _parse(body: str, tools: Mapping[str, Tool]) -> Parsed:
    def call() -> tuple[str, Json]:
        name = scanner.key()
        scanner.expect("(")
        if not scanner.takes("**{"):
            return name, scanner.pairs("=", ")")
        arguments = scanner.pairs(":", "}")
        scanner.expect(")")
        return name, arguments

    scanner = Scanner(body)
    calls = scanner.listed(call, "]") if scanner.takes("[") else [call()]
    scanner.end()
    return calls


def _grammar(rules: Rules, name: str, schema: Json) -> str:
    def written(argument: Argument) -> str:
        value = '("True" | "False")' if argument.is_any_boolean else rules.json(argument.schema)
        return f"{rules.text(f'{argument.name}=')} {value}"

    arguments = arguments_of(schema)
    if arguments is None:
        listed = f'"**" {rules.json(schema)}'
    else:
        listed = in_order(rules, arguments, written, ", ")
    return f'{rules.text(f"{name}(")} {listed} ")"'


def _write(name: str, arguments: Json) -> str:
    def literal(value: object) -> str:
        is_word = value is None or isinstance(value, bool)
        return repr(value) if is_word else json.dumps(value, ensure_ascii=False)

    return f"{name}({', '.join(f'{key}={literal(value)}' for key, value in arguments.items())})"


LFM = CallFormat(
    opener="<|tool_call_start|>",
    closer="<|tool_call_end|>",
    between=", ",
    brackets=("[", "]"),
    parse=_parse,
    grammar=_grammar,
    write=_write,
)
