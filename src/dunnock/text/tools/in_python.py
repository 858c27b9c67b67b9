"""Calls as a Python list, `[f(x=1, y="text"), g()]`: LFM2's format, and often Llama's."""

import json

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import Argument, arguments_of, in_any_order
from dunnock.text.tools.calls import CallFormat, CallScanner
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.scanner import Reading


def read_python(scanner: CallScanner) -> Reading[None]:
    yield from scanner.takes("[")
    while True:
        name = yield from scanner.name()
        yield from scanner.expect("(")
        named = scanner.begin(name).parameters.get("properties")
        if (yield from scanner.takes("**{", "{")):
            yield from scanner.pairs("}", scanner.write)
            yield from scanner.expect(")")
        else:
            yield from scanner.pairs(")", scanner.write, [*named] if type(named) is dict else [])
        scanner.end()
        yield from scanner.takes(",", ";")
        yield from scanner.takes("]")
        scanner.settled = scanner.at
        if not (yield from _has_more(scanner)):
            return


def _has_more(scanner: CallScanner) -> Reading[bool]:
    """Whether another call follows, perhaps in a list of its own. If so, move up to its name."""
    start = scanner.at
    yield from scanner.takes(",", ";")
    yield from scanner.takes("[")
    if not (has_more := (yield from scanner.bracket_after_name()) == "("):
        scanner.at = start
    return has_more


def _grammar(rules: Rules, name: str, schema: Json) -> str:
    def written(argument: Argument) -> str:
        value = '"True" | "False"' if argument.is_any_boolean else rules.json(argument.whole_schema)
        null = ' | "None"' * ("null" in argument.types)
        return f"{rules.text(f'{argument.name}=')} ({value}{null})"

    arguments = arguments_of(schema)
    if arguments is None:
        listed = f'"**" {rules.json(schema)}'
    else:
        listed = in_any_order(rules, arguments, written, ", ")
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
    body_starts=("[",),
    parse=read_python,
    grammar=_grammar,
    write=_write,
)
