"""The calls that an answer makes, and what all their formats have in common."""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from dunnock.text.tokenizer.vocabulary import Json
from dunnock.text.tools.lark import Rules
from dunnock.text.tools.offers import Tool
from dunnock.text.tools.scanner import Reading, Scanner

_NAME = re.compile(r"[A-Za-z0-9_.-]{0,129}")


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    index: int  # its place among the calls of its answer
    id: str
    name: str
    arguments: str  # a JSON object

    def as_dict(self) -> Json:
        """The call as an entry of a message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class CallPart(NamedTuple):
    """The next piece of a call's arguments. The call may yet turn out broken, and become text."""

    id: str
    name: str
    arguments: str


def joined(parts: list[CallPart]) -> tuple[CallPart, ...]:
    """The same text, in one part for each call."""
    calls = groupby(parts, lambda part: (part.id, part.name))
    return tuple(CallPart(*key, "".join(part.arguments for part in own)) for key, own in calls)


class CallScanner(Scanner):
    """A block of calls. For each, its format's parser calls `begin`, `write` and `end`."""

    def __init__(
        self, text: str, tools: Mapping[str, Tool], new_id: Callable[[], str], *, has_opener: bool
    ) -> None:
        super().__init__(text)
        self.has_opener = has_opener  # without one, a mere name may be a mention of the tool
        self.tools = tools
        self.parts: list[CallPart] = []
        self.whole: list[CallPart] = []
        self.settled = 0  # where the last whole call ends
        self._new_id = new_id
        self._pieces: list[str] = []
        self._id = self._name = ""

    def name(self) -> Reading[str]:
        """A tool's name, with or without quotes. Any other word raises as early as it can."""
        yield from self.peek()
        quote = yield from self.skips('"', "'")
        start = self.at
        name = self.match(_NAME)
        while self.at == len(self.text) and not self.is_complete:
            if not any(known.startswith(name) for known in self.tools):
                break
            self.at = start
            yield
            name = self.match(_NAME)
        if name not in self.tools or (yield from self.skips(quote)) != quote:
            self.at = start
            raise ValueError("not a tool")
        return name

    def bracketed_call(self, name: str) -> Reading[None]:
        """The rest of a call after its name. With no arguments, a model may write no brackets."""
        bracket = yield from self.takes("{", "(")
        if not bracket and not (self.has_opener and (yield from self.peek()) in ("", "<", "[")):
            raise ValueError("expected arguments")
        self.begin(name)
        if bracket:
            yield from self.pairs("}" if bracket == "{" else ")", self.write)
        else:
            self.write("{}")
        self.end()

    def bracket_after_name(self) -> Reading[str]:
        """The bracket that follows, if a tool's name comes next. The scanner does not move."""
        start = self.at
        try:
            yield from self.name()
            return (yield from self.skips("(")) or (yield from self.takes("{"))
        except ValueError:
            return ""
        finally:
            self.at = start

    def begin(self, name: str) -> Tool:
        if name not in self.tools:
            raise ValueError("not a tool")
        self._id, self._name, self._pieces = self._new_id(), name, []
        self.parts.append(CallPart(self._id, name, ""))
        return self.tools[name]

    def write(self, arguments: str) -> None:
        if arguments:
            self._pieces.append(arguments)
            self.parts.append(CallPart(self._id, self._name, arguments))

    def end(self) -> None:
        self.whole.append(CallPart(self._id, self._name, "".join(self._pieces)))
        self.settled = self.at


Parser = Callable[[CallScanner], Reading[None]]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a family of models writes calls. A block of them is `opener`, a body and `closer`."""

    opener: str  # if empty, a block is the whole answer
    closer: str
    parse: Parser  # reads a body
    grammar: Callable[[Rules, str, Json], str]  # for one call, given its name and schema
    write: Callable[[str, Json], str]  # one call, for a template that cannot write past ones
    other_opener: str = ""  # which some models of the family write instead
    body_starts: tuple[str, ...] = ()  # by which a body is found in prose, if it has no opener
    between: str | None = ""  # separates two calls; None if a turn holds only one
    brackets: tuple[str, str] | None = None  # around a turn's calls, where one block holds all
    markers: tuple[str, ...] = ()  # within a body; they may be special tokens
    stop: tuple[str, ...] = ()  # what the model writes to hand over to the tools
    short_ids: bool = False  # its templates refuse any id but nine letters or digits

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(each for each in (self.opener, self.other_opener) if each)

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"
