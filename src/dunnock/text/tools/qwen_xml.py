"""Qwen3.5's calls: `<function=f>`, then `<parameter=x>` around each bare value."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.arguments import Argument, arguments_of, in_any_order, type_name
from dunnock.text.tools.calls import CallFormat, CallScanner
from dunnock.text.tools.in_json import read_arguments
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.offers import Tool
from dunnock.text.tools.scanner import Reading, Write, as_json, escaped, ignore

FUNCTION = "<function="
_END = "</parameter>"
_AFTER_FUNCTION = ("</tool_call>", "<tool_call>", FUNCTION)
_IN_TAG = re.compile(r"[^<>\n]*")
_BEFORE_TAG = re.compile(r"(?:[^<\n]++|\n(?=[^<]))*+")
_NULLS = ("null", "None")

_Ends = Callable[[], Reading[bool]]  # `_ends_value`, for one parameter


def read_functions(scanner: CallScanner) -> Reading[None]:
    while True:
        yield from scanner.expect("<function")
        name = yield from _name(scanner)
        following = yield from scanner.peek()
        if following not in ("{", "<") and not scanner.has_opener:
            raise ValueError("only a mention")
        tool = scanner.begin(name)
        if following == "{":
            yield from read_arguments(scanner, scanner.write)
        else:
            yield from _parameters(scanner, tool)
        if not (yield from scanner.takes("</function>")) and not (yield from _is_over(scanner)):
            raise ValueError("not a parameter")
        scanner.end()
        yield from scanner.peek()
        if not (yield from scanner.sees(FUNCTION)):
            scanner.at = scanner.settled
            return


def _name(scanner: CallScanner) -> Reading[str]:
    """The rest of a tag, which models write as `=x>`, `="x">` or ` name="x">`."""
    inside = yield from scanner.run(_IN_TAG)
    if not (yield from scanner.skips(">")):
        return ""
    return inside.partition("=")[2].removesuffix("/").strip().strip("\"'")


def _is_over(scanner: CallScanner, words: tuple[str, ...] = _AFTER_FUNCTION) -> Reading[bool]:
    """Whether the text ends here or one of `words` follows. The scanner does not move."""
    start = scanner.at
    is_over = not (yield from scanner.peek()) or bool((yield from scanner.sees(*words)))
    scanner.at = start
    return is_over


def _parameters(scanner: CallScanner, tool: Tool) -> Reading[None]:
    named = tool.parameters.get("properties")
    named = named if isinstance(named, dict) else {}
    written: set[str] = set()
    scanner.write("{")
    while (yield from scanner.takes("<parameter")):
        if not (name := (yield from _name(scanner))):
            raise ValueError("not a parameter")
        has_own_line = bool((yield from scanner.skips("\n")))
        argument = Argument(name, named.get(name), tool.parameters)
        ends = partial(_ends_value, scanner, tool, named.keys() - written, has_own_line)
        write = ignore if name in written else scanner.write
        key = f'{", " if written else ""}"{escaped(name)}": '
        if (yield from _value(scanner, tool, argument, ends, key, write)):
            written.add(name)
    yield from scanner.takes(_END)  # models write one even where there is no parameter
    scanner.write("}")


def _value(
    scanner: CallScanner, tool: Tool, argument: Argument, ends: _Ends, key: str, write: Write
) -> Reading[bool]:
    """Write `key` and the value, unless that is empty. Only the schema tells a string from JSON."""
    lengths, types = argument.lengths, argument.types
    is_bare = (lengths is not None) if tool.strict else types - {"null"} == {"string"}
    may_be_null = "null" in types and (yield from scanner.sees(*_NULLS))
    if is_bare and not argument.words:
        start = scanner.at
        scanner.at += len(may_be_null or "")
        if may_be_null and (yield from ends()):
            write(f"{key}null")
            return True
        scanner.at = start
        write(f'{key}"')
        if tool.strict and lengths:  # the grammar lets nothing end the value before this
            shortest = yield from scanner.ahead(lengths[0])
            scanner.at += len(shortest)
            write(escaped(shortest))
        yield from _bare_text(scanner, ends, lambda text: write(escaped(text)))
        write('"')
        return True
    pieces: list[str] = []
    yield from _bare_text(scanner, ends, pieces.append)
    if value := _typed("".join(pieces), argument, is_json=tool.strict):
        write(key + value)
    return bool(value)


def _typed(text: str, argument: Argument, *, is_json: bool) -> str:
    """The JSON for a bare value, or the empty string if it is to be left out."""
    types, words = argument.types, argument.words or ()
    if text not in words:
        if not text.strip() and (words or (types and "string" not in types)):
            return ""
        with suppress(ValueError):
            value = as_json(text)
            kind = type_name(json.loads(value))
            is_other = kind != "string" and (not types or kind in types)
            if is_json or is_other or words or (types and "string" not in types):
                return value
    return f'"{escaped(text)}"'


def _bare_text(scanner: CallScanner, ends: _Ends, write: Write) -> Reading[None]:
    while True:
        write(scanner.match(_BEFORE_TAG))
        if (yield from ends()):
            return
        if not (character := (yield from scanner.ahead(1))):
            raise ValueError("the value is not closed")
        scanner.at += 1
        write(character)


def _ends_value(
    scanner: CallScanner, tool: Tool, awaited: Collection[str], has_own_line: bool
) -> Reading[bool]:
    """Whether the value ends here. If so, move past its closer, where the model has written one.

    A value may mention the tags, so one counts only before what would follow it in a call. If the
    value began on a line of its own, a tag in the middle of a line needs more proof.
    """
    start = scanner.at
    yield from scanner.skips("\n")
    tag = scanner.at
    is_in_place = scanner.text[tag - 1] == "\n" or not has_own_line
    if tool.strict:
        ends = bool((yield from scanner.skips(f"{_END}\n")))
    elif (yield from scanner.skips(_END)):
        end = scanner.at
        if is_in_place or (yield from scanner.sees("\n")):
            ends = yield from _is_over(scanner, ("<parameter", "</function>", *_AFTER_FUNCTION))
        elif (yield from scanner.takes("<parameter")):
            ends = (yield from _name(scanner)) in awaited
        else:
            yield from scanner.takes("</function>")
            ends = yield from _is_over(scanner)
        scanner.at = end
    else:
        ends = False
        if (yield from scanner.skips("</function>", "</tool_call>")):
            ends = yield from _is_over(scanner)
        elif is_in_place and (yield from scanner.skips("<parameter")):
            ends = (yield from _name(scanner)) in awaited
        scanner.at = tag
    if not ends:
        scanner.at = start
    return ends


def _grammar(rules: Rules, name: str, schema: Json) -> str:
    def written(argument: Argument) -> str:
        head, nulls = f"<parameter={argument.name}>\n", ["null"] * ("null" in argument.types)
        if words := argument.words:
            return " | ".join(rules.text(f"{head}{word}\n{_END}\n") for word in words + nulls)
        if lengths := argument.lengths:
            least, most = lengths
            text = "|".join([f"(?s:.{{{least},{'' if most is None else most}}})", *nulls])
            value = rules.rule(f'/{text}/ "\\n"? "{_END}\\n"', "[lazy]")
            return f"{rules.text(head)} {value}"
        tail = rules.text(f"\n{_END}\n")
        return f"{rules.text(head)} {rules.json(argument.whole_schema)} {tail}"

    head, tail = rules.text(f"\n<function={name}>\n"), rules.text("</function>\n")
    if (arguments := arguments_of(schema)) is None:
        return f"{head} {rules.json(schema)} {rules.text(chr(10))} {tail}"
    return f"{head} {in_any_order(rules, arguments, written, '')} {tail}"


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
    parse=read_functions,
    grammar=_grammar,
    write=_write,
)
