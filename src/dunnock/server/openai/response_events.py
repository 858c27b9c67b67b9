"""An answer as the events of OpenAI's Responses API. The last one holds the whole response."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from itertools import count

from dunnock.engine.results import Completion, Delta
from dunnock.errors import DunnockError
from dunnock.server.encoding import Json, to_json
from dunnock.server.openai.generating import finished
from dunnock.text.tools.calls import ToolCall

_TEXT, _REASONING = "output_text", "reasoning_text"
_ITEMS: dict[str, Json] = {
    _TEXT: {"type": "message", "role": "assistant"},
    _REASONING: {"type": "reasoning", "summary": []},
}
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class ResponseEvents:
    def __init__(self, head: Json, request_id: str) -> None:
        self._head = head
        self._request_id = request_id
        self._output: list[Json] = []  # the items that are done
        self._item: Json = {}  # the item under way, as it was at its start
        self._kind: str | None = None  # the kind of its text; None if no text is under way
        self._pieces: list[str] = []
        self._tokens = self._reasoning_tokens = 0

    async def stream(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[str, None]:
        numbers = count()

        def framed(event: Json) -> str:
            data = to_json(event | {"sequence_number": next(numbers)})
            return f"event: {event['type']}\ndata: {data}\n\n"

        try:
            async for event in self.of(deltas):
                yield framed(event)
        except DunnockError as error:
            fault = {"code": "server_error", "message": str(error)}
            yield framed(self._whole("failed", "failed", error=fault))

    async def of(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Json, None]:
        yield self._whole("created", "in_progress")
        yield self._whole("in_progress", "in_progress")
        async for delta in deltas:
            for event in self._of_delta(delta):
                yield event

    def _of_delta(self, delta: Delta) -> Iterator[Json]:
        self._tokens += len(delta.token_ids)
        if delta.reasoning:
            self._reasoning_tokens = self._tokens
            yield from self._write(_REASONING, delta.reasoning)
        if delta.text:
            yield from self._write(_TEXT, delta.text)
        for call in delta.tool_calls:
            yield from self._close("completed")
            yield from self._call(call)
        if delta.completion is not None:
            yield from self._end(finished(delta.completion))

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if kind != self._kind:
            yield from self._close("completed")
            self._kind, self._pieces = kind, []
            yield self._begin(_ITEMS[kind] | {"content": []})
            yield self._within("content_part.added", content_index=0, part=_part(kind, ""))
        if text:
            self._pieces.append(text)
            yield self._within(f"{kind}.delta", content_index=0, delta=text, **_scores(kind))

    def _close(self, status: str) -> Iterator[Json]:
        if (kind := self._kind) is not None:
            self._kind, text = None, "".join(self._pieces)
            yield self._within(f"{kind}.done", content_index=0, text=text, **_scores(kind))
            yield self._within("content_part.done", content_index=0, part=_part(kind, text))
            yield self._done(status=status, content=[_part(kind, text)])

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        yield self._begin(item)
        yield self._within("function_call_arguments.delta", delta=call.arguments)
        yield self._within("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._done(status="completed", arguments=call.arguments)

    def _end(self, completion: Completion) -> Iterator[Json]:
        is_cut = completion.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not (completion.text or completion.tool_calls or is_cut):
            yield from self._write(_TEXT, "")  # clients expect a message, if only an empty one
        yield from self._close(status)
        prompt, answer = len(completion.prompt_token_ids), len(completion.token_ids)
        cached = {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0}
        yield self._whole(
            status,
            status,
            completed_at=None if is_cut else int(time.time()),
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            usage={
                "input_tokens": prompt,
                "input_tokens_details": cached,
                "output_tokens": answer,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": prompt + answer,
            },
        )

    def _begin(self, item: Json) -> Json:
        index = len(self._output)
        label = f"{_PREFIXES[item['type']]}_{self._request_id}_{index}"
        self._item = {"id": label, "status": "in_progress", **item}
        return {"type": "response.output_item.added", "output_index": index, "item": self._item}

    def _within(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        return {"type": f"response.{name}", **place, **fields}

    def _done(self, **fields: object) -> Json:
        index, item = len(self._output), self._item | fields
        self._output.append(item)
        return {"type": "response.output_item.done", "output_index": index, "item": item}

    def _whole(self, name: str, status: str, **fields: object) -> Json:
        state = {"status": status, "error": None, "incomplete_details": None}
        response = self._head | state | {"output": list(self._output)} | fields
        return {"type": f"response.{name}", "response": response}


def _part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text} | (
        {"annotations": [], "logprobs": []} if kind == _TEXT else {}
    )


def _scores(kind: str) -> Json:
    return {"logprobs": []} if kind == _TEXT else {}
