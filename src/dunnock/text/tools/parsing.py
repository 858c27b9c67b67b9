"""Reading a block of calls in the model's own format, or in another that it has slipped into."""

import re

from dunnock.text.tools.calls import CallFormat, CallScanner
from dunnock.text.tools.in_json import name_then_object, read_objects
from dunnock.text.tools.in_python import read_python
from dunnock.text.tools.qwen_xml import FUNCTION, read_functions
from dunnock.text.tools.scanner import Reading

_FENCE = "```"
_LANGUAGE = re.compile(r"\w*")
# What models put around calls in place of their own opener and closer, or inside them.
_WRAPPERS = {
    _FENCE: _FENCE,
    "<|python_tag|>": "",
    **{
        f"<{tag}>": f"</{tag}>" for tag in ("tool_call", "tools", "function_call", "function_calls")
    },
}


def read_block(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    """A body that is plainly meant as calls, and its closer if that is there."""
    yield from _wrapped_body(scanner, form)
    scanner.settled = scanner.at
    while (yield from scanner.takes(form.closer or _WRAPPERS.get(form.other_opener, ""))):
        scanner.settled = scanner.at
    if (yield from scanner.takes(*form.openers)) and not (yield from scanner.peek()):
        scanner.settled = scanner.at  # the model wrote the opener in place of the closer
    scanner.at = scanner.settled


def read_block_in_prose(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    """A body with no opener. Only its closer, or else the turn's end, shows it is no example."""
    yield from _body(scanner, form)
    if form.closer:
        yield from scanner.expect(form.closer)
    elif (yield from scanner.peek()):
        raise ValueError("expected the end")


def read_whole_answer(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    """Bodies with no opener, perhaps in code fences. They count if nothing else is said."""
    while True:
        yield from _wrapped_body(scanner, form)
        yield from scanner.takes(form.closer)
        if not (yield from scanner.peek()) or (yield from scanner.sees(*form.openers)):
            return


def _wrapped_body(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    wrapper = yield from scanner.takes(*_WRAPPERS)
    if wrapper == _FENCE:
        yield from scanner.run(_LANGUAGE)
    yield from _body(scanner, form)
    yield from scanner.takes(_WRAPPERS.get(wrapper, ""))


def _body(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    start = scanner.at
    is_list = yield from scanner.takes("[")
    parse = form.parse
    if (yield from scanner.peek()) == "{":
        parse = read_objects
    elif is_list or (after := (yield from scanner.bracket_after_name())) == "(":
        parse = read_python
    elif after == "{" and scanner.has_opener:
        parse = name_then_object
    elif (yield from scanner.sees(FUNCTION, "<function ")):
        parse = read_functions
    scanner.at = start
    yield from parse(scanner)
