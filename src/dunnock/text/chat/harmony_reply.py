"""Reading an answer in harmony, the format of gpt-oss, as its tokens arrive.

An answer is a series of messages, such as
`<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>`.
The header before `<|message|>` says whether the body is reasoning, text or a call's arguments.
Only the special tokens count as markers, so a body may spell one out.
"""

import re
from collections.abc import Collection

from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tokenizer.stream import TextStream
from dunnock.text.tools.calls import CallPart, CallScanner, ToolCall
from dunnock.text.tools.in_json import HERMES, read_arguments
from dunnock.text.tools.scanner import Reading

_LONGEST_HEADER = 256  # characters after a marker; with more, the model has left out <|message|>
_CHANNEL = re.compile("analysis|commentary|final")
_RECIPIENT = re.compile(r"(?:to=\s*|(?=functions\.))([\w.-]*)", re.ASCII)
_GLUED = re.compile(rf"(?:{_CHANNEL.pattern}|json|\.)$")
_LONE_RECIPIENT = re.compile(r"(?: to(?:=[\w.-]*(?: json)?|$))?")
_HEADER_WORDS = re.compile(rf"(?:[\s?]|assistant|json|{_CHANNEL.pattern}|to=[\w.-]*)*")
_OTHER_ROLE = re.compile(r"<\|start\|>(?:user|system|developer|functions\.\S* to=assistant)")


class HarmonyReader:
    """Does for harmony what `ReplyReader` does for other formats. Stop strings skip headers."""

    def __init__(self, reply: ReplyFormat) -> None:
        assert reply.harmony
        self.reasoning: list[str] = []
        self.text: list[str] = []
        self.calls: list[ToolCall] = []
        self.call_parts: list[CallPart] = []
        self.is_done = False  # the one call has been made, or the model has begun another's turn
        self._reply = reply
        self._markers = reply.harmony.markers
        self._header = ""  # the header under way, up to and including its last marker
        self._tail = ""  # the rest of that header
        # The list that the body under way goes to. It is None within a header.
        self._body = {"analysis": self.reasoning, "final": self.text}.get(reply.harmony.place)
        self._gap = ""  # what separates that body from an earlier one in the same list
        self._call: tuple[CallScanner, Reading[None]] | None = None

    @property
    def is_free(self) -> bool:
        """Whether this is the middle of reasoning or prose, where a grammar allows any text."""
        is_prose = self._body is self.text and not (self._reply.verbatim or self._reply.must_call)
        return self._call is None and (is_prose or self._body is self.reasoning)

    def read(self, token: int, stream: TextStream) -> None:
        if marker := self._markers.get(token):
            self._write(stream.flush())
            stream.push(token)  # a stop string may name the marker
            stream.flush()
            self._mark(marker, stream)
        elif self._body is not None:
            self._write(stream.push(token))
        else:
            self._write(stream.decode(token))
            if len(self._tail) > _LONGEST_HEADER:
                self._open_unmarked(stream, is_aside="<|channel|>" in self._header)

    def end(self, stream: TextStream, *, is_cut: bool) -> None:
        """`is_cut` says that the model did not choose to end here, so an open call is broken."""
        self._write(stream.flush())
        if self._body is None and not (is_cut and self._header):
            self._open_unmarked(stream, is_aside=False, may_call=not is_cut)
        self._close(stream, is_cut)

    def _mark(self, marker: str, stream: TextStream) -> None:
        if marker == "<|message|>":
            if self._body is None:
                self._open(self._header + self._tail)
        elif self._body is None and marker in ("<|channel|>", "<|constrain|>"):
            self._header, self._tail = self._header + self._tail + marker, ""
        else:
            if self._body is None:
                self._open_unmarked(stream, is_aside=True)
            self._close(stream, is_cut=stream.stopped)
            self._header = marker

    def _open(self, header: str, *, is_aside: bool = False, may_call: bool = True) -> None:
        """Start a body. With `is_aside`, it is reasoning unless its channel is the final one."""
        self._header = self._tail = ""
        self.is_done |= bool(_OTHER_ROLE.match(header))
        # The model sometimes writes a stray channel before the one that it means.
        *_, channel = "", *_CHANNEL.findall(_RECIPIENT.sub(" ", header))
        is_thought = channel == "analysis" or (is_aside and channel != "final")
        tools = self._reply.tools
        if may_call and not self.is_done and (name := _function(header, tools)):
            scanner = CallScanner("", tools, HERMES.new_id, has_opener=True)
            self._call, is_thought = (scanner, _read_call(scanner, name)), False
        self._body = self.reasoning if is_thought else self.text
        self._gap = "\n\n" if self._body else ""

    def _open_unmarked(self, stream: TextStream, *, is_aside: bool, may_call: bool = True) -> None:
        """Start a body that had no <|message|>. It begins where the words of a header end."""
        words = (_HEADER_WORDS if self._header else _LONE_RECIPIENT).match(self._tail)
        assert words
        body = self._tail[words.end() :]
        is_stray = is_aside and not body  # the model has dropped this header and starts anew
        self._open(self._header + words[0], is_aside=is_aside, may_call=may_call and not is_stray)
        self._write(stream.release(body))

    def _close(self, stream: TextStream, is_cut: bool) -> None:
        self._write(stream.flush())
        if self._call:
            self._call[0].is_complete = not is_cut
            self._scan(last=True)
        self._body = None

    def _write(self, text: str) -> None:
        if not text or self.is_done:
            return
        if self._body is None:
            self._tail += text
        elif self._call:
            self._call[0].text += text
            self._scan(last=False)
        else:
            self._body.append(self._gap + text)
            self._gap = ""

    def _scan(self, *, last: bool) -> None:
        """Read on in a call's arguments. Whatever is not part of a whole call becomes text."""
        assert self._call
        scanner, reading = self._call
        try:
            next(reading)
            is_over = last
        except (StopIteration, ValueError):
            is_over = True
        self.call_parts += scanner.parts
        self.calls += [ToolCall(index=len(self.calls), **call._asdict()) for call in scanner.whole]
        scanner.parts, scanner.whole = [], []
        self.is_done |= self._reply.one_call and bool(self.calls)
        if is_over:
            self._call = None
            self._write(scanner.text[scanner.settled :].lstrip())


def _read_call(scanner: CallScanner, name: str) -> Reading[None]:
    is_empty = not (yield from scanner.peek())
    scanner.begin(name)
    if is_empty:
        scanner.write("{}")
    else:
        yield from read_arguments(scanner, scanner.write)
    scanner.end()
    while (yield from scanner.takes("}", "]")):  # the model may lose count of its brackets
        scanner.settled = scanner.at


def _function(header: str, names: Collection[str]) -> str | None:
    """The offered function that a header names, perhaps with no namespace or a word glued on."""
    for recipient in _RECIPIENT.findall(header):
        name = recipient.removeprefix("functions.")
        for each in (name, name.removeprefix("functions."), _GLUED.sub("", name)):
            if each in names and recipient != "assistant":
                return str(each)
    return None
