"""An answer as Anthropic's message, whole or as events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass

from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.server.answers import finished
from dunnock.server.anthropic.dialect import event
from dunnock.server.encoding import Json
from dunnock.text.tools.calls import ToolCall

PING_SECONDS = 2.0  # of silence; an agent that hears nothing for long sends its request again
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none, and nothing checks it
_EMPTY = {"text": {"text": ""}, "thinking": {"thinking": "", "signature": ""}}


@dataclass
class MessageReply:
    head: Json
    answers: ResultStream
    max_tokens: int | None  # these two are as the request gave them
    stop_sequences: Sequence[str]
    shows_thinking: bool
    _index: int = 0  # of the block under way, or of the next
    _open: str | None = None  # the type of the block under way

    async def whole(self) -> Json:
        [answer] = map(finished, await self.answers.finish())
        blocks: list[Json] = []
        if answer.reasoning:
            thought = answer.reasoning if self.shows_thinking else ""
            blocks.append({"type": "thinking", "thinking": thought, "signature": _SIGNATURE})
        if answer.text or not answer.tool_calls:
            blocks.append({"type": "text", "text": answer.text})
        blocks += (_use(call) | {"input": json.loads(call.arguments)} for call in answer.tool_calls)
        return self.head | {"content": blocks, **self._ending(answer), "usage": self._usage()}

    async def events(self) -> AsyncGenerator[str, None]:
        """The first waits a moment for the prefix cache's count. The last has the final counts."""
        loop, has_begun = asyncio.get_running_loop(), False
        deadline = loop.time() + PING_SECONDS
        while not self.answers.is_done:
            try:
                async with asyncio.timeout_at(deadline):
                    delta = await anext(self.answers, None)
                due = list(self._of_delta(delta)) if delta else []
            except TimeoutError:
                due = []
            if not due and loop.time() >= deadline:
                due = [{"type": "ping"}]
            if due and not has_begun:
                start: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                message = self.head | start | {"usage": self._usage() | {"output_tokens": 0}}
                has_begun, due = True, [{"type": "message_start", "message": message}, *due]
            if due:
                yield "".join(map(event, due))
                deadline = loop.time() + PING_SECONDS

    def _of_delta(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write("thinking", delta.reasoning if self.shows_thinking else "")
        if delta.text:
            yield from self._write("text", delta.text)
        for call in delta.tool_calls:
            yield from self._begin(_use(call) | {"input": {}})
            yield self._delta(type="input_json_delta", partial_json=call.arguments)
            yield from self._close()
        if delta.completion is not None:
            answer = finished(delta.completion)
            if not (answer.text or answer.tool_calls):
                yield from self._write("text", "")  # clients expect a block, if only an empty one
            yield from self._close()
            yield {"type": "message_delta", "delta": self._ending(answer), "usage": self._usage()}
            yield {"type": "message_stop"}

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._open != kind:
            yield from self._begin({"type": kind, **_EMPTY[kind]})
        if text:
            yield self._delta(type=f"{kind}_delta", **{kind: text})

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=_SIGNATURE)
        if self._open is not None:
            yield {"type": "content_block_stop", "index": self._index}
            self._open, self._index = None, self._index + 1

    def _ending(self, answer: Completion) -> Json:
        reason, stop = "tool_use" if answer.tool_calls else "end_turn", None
        if answer.finish_reason == "length":
            is_full = len(answer.token_ids) < (self.max_tokens or 0)
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif (
            found := self.answers.first.stop_string
        ) in self.stop_sequences and not answer.tool_calls:
            reason, stop = "stop_sequence", found
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt. Storing a prefix costs nothing extra."""
        status = self.answers.first
        return {
            "input_tokens": len(status.prompt_tokens) - status.cached_tokens,
            "cache_read_input_tokens": status.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(status.generated_tokens),
        }


def _use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name}
