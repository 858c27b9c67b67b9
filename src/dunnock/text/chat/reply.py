"""Telling an answer's reasoning, text and tool calls apart, as it arrives."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dunnock.text.tools.calls import CallFormat, Tool, ToolCall


class Thinking(NamedTuple):
    opener: str
    closer: str
    gap: str  # what the model writes between the closer and its answer


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What an answer may hold besides text. With the defaults, all of it is text."""

    thinking: Thinking | None = None  # the answer may start with such a block
    starts_thinking: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that it may call
    must_call: bool = False
    one_call: bool = False
    verbatim: bool = False  # the text follows a constraint, so nothing in it is a marker
    stop: tuple[str, ...] = ()  # strings that end the turn
    shown: frozenset[int] = frozenset()  # special tokens whose text the reader needs


class ReplyReader:
    """Parses a streamed answer, however it is chunked. A call that fails to parse stays text.

    Space around reasoning and calls is dropped. The three lists only grow.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.calls: list[ToolCall] = []
        self._reply = reply
        self._rest = ""  # text that is not yet parsed
        self._space = ""  # the space before a block, restored if that is not a call
        self._searched = 0  # where to resume the search for a block's end
        self._state = self._answer
        if reply.thinking:
            self._state = self._thought if reply.starts_thinking else self._start

    @property
    def is_done(self) -> bool:
        """Whether the one call that was allowed has been made."""
        return self._reply.one_call and bool(self.calls)

    @property
    def is_free(self) -> bool:
        """Whether this is the middle of reasoning or prose, where a grammar allows any text."""
        prose = self._state == self._prose and not self._reply.must_call
        return (prose or self._state == self._thought) and not self._rest.strip()

    def push(self, text: str, *, last: bool = False) -> None:
        self._rest += text
        while self._rest and not self.is_done and self._state(last):
            pass
        if last and self._state == self._block and not self.is_done:
            self._block(last)

    # Each state takes what it can of `_rest`, and says whether it has moved on to another.

    def _start(self, last: bool) -> bool:
        assert self._reply.thinking
        opener = self._reply.thinking.opener
        text = self._rest if self._reply.verbatim else self._rest.lstrip()
        if text.startswith(opener):
            self._rest, self._state = text[len(opener) :], self._thought
        elif last or not opener.startswith(text):
            self._state = self._answer
        return self._state != self._start

    def _thought(self, last: bool) -> bool:
        assert self._reply.thinking
        closer = self._reply.thinking.closer
        if not self.reasoning:
            self._rest = self._rest.lstrip()
        thought, closed, after = self._rest.partition(closer)
        if not (closed or last):
            thought = thought[: _safe_length(thought, closer)]
        if thought := thought.rstrip():
            self.reasoning.append(thought)
        self._rest = after if closed else self._rest[len(thought) :]
        if closed:
            self._state = self._gap
        return bool(closed)

    def _gap(self, last: bool) -> bool:
        assert self._reply.thinking
        gap = self._reply.thinking.gap
        if self._reply.verbatim and len(self._rest) < len(gap):
            return False
        self._rest = self._rest.removeprefix(gap) if self._reply.verbatim else self._rest.lstrip()
        if self._rest or self._reply.verbatim:
            self._state = self._answer
        return bool(self._rest)

    def _answer(self, last: bool) -> bool:
        calls, text = self._reply.calls, self._rest.lstrip()
        if calls is None:
            self._state = self._plain
        elif calls.opener and not self._reply.verbatim:
            self._state = self._prose
        elif text.startswith(calls.opener or "{"):
            self._open(len(self._rest) - len(text))
        elif last or not calls.opener.startswith(text):
            self._state = self._plain
        return self._state != self._answer

    def _plain(self, last: bool) -> bool:
        self._emit(len(self._rest))
        return False

    def _prose(self, last: bool) -> bool:
        assert self._reply.calls
        opener = self._reply.calls.opener
        if (start := self._rest.find(opener)) >= 0:
            self._open(start)
        elif last and not self.calls:
            self._emit(len(self._rest))
        else:
            safe = len(self._rest) if last else _safe_length(self._rest, opener)
            self._emit(len(self._rest[:safe].rstrip()))
        return start >= 0

    def _block(self, last: bool) -> bool:
        calls = self._reply.calls
        assert calls
        # A closer may stand within a string, so the block ends at the first that makes it parse.
        boundary = calls.closer or calls.opener
        while boundary and (end := self._rest.find(boundary, self._searched)) >= 0:
            if self._take(end, len(calls.closer)):
                return True
            self._searched = end + 1
        self._searched = max(self._searched, len(self._rest) - len(boundary))
        if last and not self._take(len(self._rest), 0):
            self._rest, self._state = self._space + calls.opener + self._rest, self._plain
            self._emit(len(self._rest))
        return False

    def _open(self, start: int) -> None:
        assert self._reply.calls
        after = self._rest[start + len(self._reply.calls.opener) :]
        self._rest = self._rest[:start]
        self._emit(len(self._rest.rstrip()))
        self._space, self._rest, self._searched, self._state = self._rest, after, 0, self._block

    def _take(self, end: int, skip: int) -> bool:
        """Read the block that ends at `end`, if it holds calls of the tools on offer."""
        reply = self._reply
        assert reply.calls
        try:
            found = [
                (reply.tools[name].name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
                for name, arguments in reply.calls.parse(self._rest[:end], reply.tools)
            ]
        except (ValueError, KeyError, RecursionError):
            return False
        for name, arguments in found[: 1 if reply.one_call else None]:
            # An escape in the answer can make half of a surrogate pair, so escape it again.
            arguments = arguments.encode(errors="backslashreplace").decode()
            label = reply.calls.new_id()
            self.calls.append(
                ToolCall(index=len(self.calls), id=label, name=name, arguments=arguments)
            )
        if found:
            self._rest, self._state = self._rest[end + skip :], self._prose
        return bool(found)

    def _emit(self, length: int) -> None:
        if length:
            self.text.append(self._rest[:length])
            self._rest = self._rest[length:]


def _safe_length(text: str, marker: str) -> int:
    """How much of `text` cannot be the start of `marker`."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
