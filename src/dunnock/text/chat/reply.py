"""Telling an answer's reasoning, text and tool calls apart, as it arrives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dunnock.text.tokenizer.stream import TextStream
from dunnock.text.tools.calls import CallFormat, CallPart, CallScanner, ToolCall
from dunnock.text.tools.offers import Tool
from dunnock.text.tools.parsing import read_block, read_block_in_prose, read_whole_answer
from dunnock.text.tools.qwen_xml import FUNCTION
from dunnock.text.tools.scanner import Reading


class Thinking(NamedTuple):
    opener: str
    closer: str
    gap: str  # what the model writes between the closer and its answer
    answer_opener: str = ""  # some models put tags around the answer too
    answer_closer: str = ""


# A prompt in harmony ends between two messages, after the role in a header, or within a channel.
Place = Literal["between", "header", "analysis", "final"]


class Harmony(NamedTuple):
    markers: Mapping[int, str]  # the format's special tokens, by id
    place: Place
    may_think: bool


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What an answer may hold besides text. With the defaults, all of it is text."""

    thinking: Thinking | None = None  # the answer may start with such a block
    starts_thinking: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    harmony: Harmony | None = None  # takes the place of `thinking` and `calls`
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that it may call
    must_call: bool = False  # and then every tool is strict
    one_call: bool = False
    verbatim: bool = False  # the text follows a constraint, so nothing in it is a marker
    stop: tuple[str, ...] = ()  # strings that end the turn
    shown: frozenset[int] = frozenset()  # special tokens whose text the reader needs


class _Block(NamedTuple):
    scanner: CallScanner
    reading: Reading[None]
    before: str  # the space and opener, which are restored if no call follows
    is_sure: bool  # if not, its calls count only once all of it has been read


class ReplyReader:
    """Parses a streamed answer, however it is chunked. A call that fails to parse stays text.

    Space around reasoning and calls is dropped. The four lists only grow.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.calls: list[ToolCall] = []
        self.call_parts: list[CallPart] = []
        self._reply = reply
        self._rest = ""  # text that is not yet parsed
        self._text_before_calls = 0  # how many pieces of `text` came before the first call
        self._block: _Block | None = None
        self._is_cut = False
        # A grammar guards a strict tool's arguments only after the format's own opener.
        self._lenient = {name: tool for name, tool in reply.tools.items() if not tool.strict}
        self._state: Callable[[bool], bool] = self._answer
        if reply.thinking:
            self._state = self._thought if reply.starts_thinking else self._start
        self._markers: list[str] = []  # what may start a block within prose
        self._in_thought: ReplyReader | None = None  # looks for calls within the reasoning
        self._thoughts: list[str] = []  # the reasoning as it was written
        if (form := reply.calls) and not reply.verbatim:
            self._markers = [*form.openers, FUNCTION, *form.body_starts]
            if reply.thinking and not reply.must_call:
                self._in_thought = ReplyReader(replace(reply, thinking=None))
                self._in_thought._state = self._in_thought._prose

    @property
    def is_done(self) -> bool:
        """Whether the one call that was allowed has been made."""
        return self._reply.one_call and bool(self.calls) and self._block is None

    @property
    def is_free(self) -> bool:
        """Whether this is the middle of reasoning or prose, where a grammar allows any text."""
        prose = self._state == self._prose and not (self._reply.must_call or self._reply.verbatim)
        return (prose or self._state == self._thought) and not self._rest.strip()

    def read(self, token: int, stream: TextStream) -> None:
        self.push(stream.push(token))

    def end(self, stream: TextStream, *, is_cut: bool) -> None:
        self.push(stream.flush(), last=True, is_cut=is_cut)

    def push(self, text: str, *, last: bool = False, is_cut: bool = False) -> None:
        """`is_cut` says that the model did not choose to end here, so an open call is broken."""
        self._rest += text
        self._is_cut = is_cut
        while (self._rest or self._block) and not self.is_done and self._state(last):
            pass
        if last:
            self._end_thought(may_call=not is_cut)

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
        if not self._thoughts:
            self._rest = self._rest.lstrip()
        thought, closed, after = self._rest.partition(closer)
        if not (closed or last):
            thought = thought[: _safe_length(thought, [closer])]
        thought = thought.rstrip()
        self._rest = after if closed else self._rest[len(thought) :]
        if thought:
            self._thoughts.append(thought)
            self._show_thought(thought)
        if closed:
            self._state = self._gap
        return bool(closed)

    def _gap(self, last: bool) -> bool:
        thinking = self._reply.thinking
        assert thinking
        if self._reply.verbatim:
            if len(self._rest) < len(thinking.gap):
                return False
            self._rest = self._rest.removeprefix(thinking.gap)
        else:
            self._rest, opener = self._rest.lstrip(), thinking.answer_opener
            if opener and self._rest.startswith(opener):
                self._rest = self._rest[len(opener) :]
                self._markers.append(thinking.answer_closer)
                return True
            if not self._rest or (opener.startswith(self._rest) and not last):
                return False
        self._end_thought(may_call=False)
        self._state = self._answer
        return True

    def _answer(self, last: bool) -> bool:
        reply, text = self._reply, self._rest.lstrip()
        start = len(self._rest) - len(text)
        if (form := reply.calls) is None:
            self._state = self._prose if self._markers else self._plain
        elif text.startswith(form.openers or "{"):
            self._open(start, _first(text, form.openers)[1], read_block, reply.tools)
        elif not last and any(each.startswith(text) for each in (*form.openers, FUNCTION)):
            return False
        elif reply.verbatim:
            self._state = self._plain
        else:
            is_plain = text.startswith(("{", "[", FUNCTION))
            self._open(start, "", read_block if is_plain else read_whole_answer, self._lenient)
        return True

    def _plain(self, last: bool) -> bool:
        self._emit(len(self._rest))
        return False

    def _prose(self, last: bool) -> bool:
        start, marker = _first(self._rest, self._markers)
        reply = self._reply
        if not marker:
            safe = len(self._rest) if last else _safe_length(self._rest, self._markers)
            self._emit(safe if last and not self.calls else len(self._rest[:safe].rstrip()))
        elif reply.thinking and marker == reply.thinking.answer_closer:
            self._rest = self._rest[:start].rstrip() + self._rest[start + len(marker) :]
        elif reply.calls and marker in reply.calls.openers:
            self._open(start, marker, read_block, reply.tools)
        else:
            self._open(start, "", read_block if marker == FUNCTION else read_block_in_prose)
        return bool(marker)

    def _calls(self, last: bool) -> bool:
        assert self._block
        scanner, reading, before, is_sure = self._block
        scanner.text += self._rest
        scanner.is_complete, self._rest = last and not self._is_cut, ""
        is_open = is_read = False
        try:
            next(reading)
            if not (is_open := not last):  # the answer is cut, so all the rest is text
                scanner.at = len(scanner.text)
        except StopIteration:
            is_read = True
        except ValueError:
            pass
        if is_sure or is_read:
            self._take(scanner)
        if is_open or self._block is None:
            return False
        self._block, self._state, end = None, self._prose, scanner.at
        if not is_read:
            settled = scanner.settled if is_sure else 0
            # A block with no opener may be ordinary text, in which a real one is still to come.
            # Its whole calls are not read again, since a model may repeat one thousands of times.
            first = len(scanner.text) - len(scanner.text.lstrip()) + 1
            end = max(end, settled, 1) if is_sure else max(first, scanner.settled)
            self._rest = ("" if settled else before) + scanner.text[settled:end]
            self._emit(len(self._rest.rstrip()))
        self._rest += scanner.text[end:]
        return True

    def _open(
        self,
        start: int,
        opener: str,
        read: Callable[[CallScanner, CallFormat], Reading[None]],
        tools: Mapping[str, Tool] | None = None,
    ) -> None:
        form = self._reply.calls
        assert form
        body, self._rest = self._rest[start + len(opener) :], self._rest[:start]
        self._emit(len(self._rest.rstrip()))
        tools = self._lenient if tools is None else tools
        scanner = CallScanner(body, tools, form.new_id, has_opener=bool(opener))
        self._block = _Block(scanner, read(scanner, form), self._rest + opener, read is read_block)
        self._rest, self._state = "", self._calls

    def _take(self, scanner: CallScanner) -> None:
        """Move what the scanner has found into the answer."""
        parts, whole = scanner.parts, scanner.whole
        scanner.parts, scanner.whole = [], []
        if self._reply.one_call and (self.calls or whole):
            only = self.calls[0].id if self.calls else whole[0].id
            if any(part.id != only for part in parts):
                self._block = None  # a second call has begun, which ends the answer
            parts, whole = ([part for part in each if part.id == only] for each in (parts, whole))
        self.call_parts += parts
        if not self.calls:
            self._text_before_calls = len(self.text)
        for call in whole:
            self.calls.append(ToolCall(index=len(self.calls), **call._asdict()))

    def _show_thought(self, thought: str) -> None:
        """Reasoning from its first call on is held back, until it is known what follows."""
        if (inner := self._in_thought) is None:
            self.reasoning.append(thought)
            return
        inner.push(thought)
        stop = inner._text_before_calls if inner.calls else None
        self.reasoning += inner.text[len(self.reasoning) : stop]

    def _end_thought(self, *, may_call: bool) -> None:
        """A call within the reasoning counts only if the model ends its turn with no answer."""
        inner, self._in_thought = self._in_thought, None
        if inner is None:
            return
        inner.push("", last=True)
        # A grammar lets a turn end within reasoning only if it took that for prose, and then it has
        # guarded the call. It has not guarded one in reasoning that was closed.
        is_guarded = self._state == self._thought and not self._reply.starts_thinking
        is_allowed = is_guarded or all(call.name in self._lenient for call in inner.calls)
        if may_call and inner.calls and is_allowed:
            self.reasoning += inner.text[len(self.reasoning) :]
            self.calls += inner.calls
            self.call_parts += inner.call_parts
        elif held := "".join(self._thoughts)[sum(map(len, self.reasoning)) :]:
            self.reasoning.append(held)

    def _emit(self, length: int) -> None:
        if length:
            self.text.append(self._rest[:length])
            self._rest = self._rest[length:]


def _first(text: str, markers: Sequence[str]) -> tuple[int, str]:
    """The first marker in `text` and its place, or else the text's length and no marker."""
    found = ((text.find(marker), marker) for marker in markers)
    return min((each for each in found if each[0] >= 0), default=(len(text), ""))


def _safe_length(text: str, markers: Sequence[str]) -> int:
    """How much of `text` cannot be the start of a marker."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
