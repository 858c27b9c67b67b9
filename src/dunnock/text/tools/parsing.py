"""Reading a block of calls in the model's own format, or in another that it has slipped into."""

import re

from dunnock.text.tools.calls import CallFormat, CallScanner
from dunnock.text.tools.in_json import read_objects
from dunnock.text.tools.in_python import read_python
from dunnock.text.tools.qwen_xml import FUNCTION, read_functions
from dunnock.text.tools.scanner import Reading

_FENCE = "```"
_LANGUAGE = re.compile(r"\w*")


def read_block(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    """A body that is plainly meant as calls, and its closer if that is there."""
    yield from _body(scanner, form)
    yield from scanner.takes(form.closer)
    scanner.settled = scanner.at


def read_closed_block(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    """A body with no opener, in prose. Only its closer shows that it is not an example."""
    yield from _body(scanner, form)
    yield from scanner.expect(form.closer)


def read_whole_answer(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    """A body with no opener, perhaps in a code fence. It counts if nothing else is said."""
    if is_fenced := (yield from scanner.takes(_FENCE)):
        yield from scanner.run(_LANGUAGE)
    yield from _body(scanner, form)
    yield from scanner.takes(_FENCE if is_fenced else form.closer)
    if (yield from scanner.peek()) and not (yield from scanner.sees(form.opener)):
        raise ValueError("expected the end")


def _body(scanner: CallScanner, form: CallFormat) -> Reading[None]:
    start = scanner.at
    is_list = yield from scanner.takes("[")
    parse = form.parse
    if (yield from scanner.peek()) == "{":
        parse = read_objects
    elif is_list or (yield from _is_python(scanner)):
        parse = read_python
    elif (yield from scanner.sees(FUNCTION, "<function ")):
        parse = read_functions
    scanner.at = start
    yield from parse(scanner)


def _is_python(scanner: CallScanner) -> Reading[bool]:
    start = scanner.at
    try:
        yield from scanner.name()
        return bool((yield from scanner.skips("(")))
    except ValueError:
        return False
    finally:
        scanner.at = start
