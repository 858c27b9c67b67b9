"""Reading a person's text, and showing an answer as it comes."""

import io
import json
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Protocol, TextIO

from dunnock.errors import InvalidRequest

if TYPE_CHECKING:
    from dunnock.engine.results import Completion, Delta
    from dunnock.sampling.params import SamplingParams

INTERRUPTED, BROKEN_PIPE = 130, 141  # what a shell reports for those two signals

# A terminal would obey control characters, so an answer's are shown as their Unicode pictures.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}
_VISIBLE |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def utf8_stdin() -> TextIO:
    """Standard input as UTF-8, with or without a byte-order mark, and with any line endings."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    return sys.stdin or io.StringIO()


def piped_lines() -> Iterator[str]:
    try:
        yield from utf8_stdin()
    except UnicodeDecodeError:
        raise InvalidRequest("standard input is not UTF-8 text") from None


def notice(message: str) -> None:
    shown = message.translate(_VISIBLE) if sys.stderr and sys.stderr.isatty() else message
    print(f"dunnock: {shown}", file=sys.stderr)


def print_table(*rows: tuple[str, ...]) -> None:
    """In aligned columns. The last may be of any length."""
    cells = [[cell.replace("\n", " ").translate(_VISIBLE) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


class AnswerWriter(Protocol):
    def write(self, text: str) -> None: ...

    def end(self) -> None:
        """Show whatever is held back, and end the line."""


class _PlainWriter:
    def write(self, text: str) -> None:
        print(text, end="", flush=True)

    def end(self) -> None:
        print(flush=True)


def show(
    deltas: "Generator[Delta, None, None]",
    params: "SamplingParams",
    shown: list[str],
    writer: AnswerWriter | None = None,
) -> "Completion | None":
    """Print an answer and end its line. `shown` gets the text, even if Ctrl-C cuts it short.

    Reasoning goes to standard error, and each tool call gets a line of JSON.
    """
    completion, is_thinking, writer = None, False, writer or _PlainWriter()
    table = _VISIBLE if sys.stdout.isatty() else {}
    try:
        with closing(deltas):
            for delta in deltas:
                if delta.reasoning:
                    is_thinking = True
                    print(delta.reasoning.translate(_VISIBLE), end="", file=sys.stderr, flush=True)
                if is_thinking and (delta.text or delta.completion):
                    is_thinking = False
                    print("\n", file=sys.stderr, flush=True)
                shown.append(delta.text)
                writer.write(delta.text.translate(table))
                completion = delta.completion
    finally:
        if any(shown) or not (completion and completion.tool_calls):
            writer.end()
    if completion is not None:
        for call in completion.tool_calls:
            print(
                json.dumps({"name": call.name, "arguments": json.loads(call.arguments)}), flush=True
            )
        warn_if_cut(completion, params)
    return completion


def warn_if_cut(completion: "Completion", params: "SamplingParams") -> None:
    if completion.finish_reason == "length" and len(completion.token_ids) != params.max_tokens:
        length = len(completion.prompt_token_ids) + len(completion.token_ids)
        notice(f"the answer stops here, because the context is full at {length} tokens")
