"""An answer as the events of OpenAI's Responses API. The last one holds the whole response."""

import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from itertools import count

from dunnock.engine.results import Completion, Delta
from dunnock.errors import DunnockError
from dunnock.server.answers import finished
from dunnock.server.encoding import Json, to_json
from dunnock.server.openai.response_tools import Origin
from dunnock.text.tools.calls import CallPart

_TEXT, _REASONING = "output_text", "reasoning_text"
_ITEMS: dict[str, Json] = {
    _TEXT: {"type": "message", "role": "assistant"},
    _REASONING: {"type": "reasoning", "summary": []},
}
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_FIRST_STRING = re.compile(r'\{"[^"]*+": "')
_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+')


class ResponseEvents:
    """`keep` gets the finished output. Only a stream shows a call before it is whole."""

    def __init__(
        self,
        head: Json,
        request_id: str,
        origins: Mapping[str, Origin],
        keep: Callable[[list[Json]], None],
        is_streamed: bool,
    ) -> None:
        self._head = head
        self._origins = origins
        self._keep = keep
        self._is_streamed = is_streamed
        self._call: str | None = None  # the id of the call under way
        self._arguments = ""  # that call's, so far
        self._sent = 0  # how far in them a custom tool's input has been sent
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
        whole = {call.id: CallPart(call.id, call.name, call.arguments) for call in delta.tool_calls}
        parts = list(delta.call_parts if self._is_streamed else whole.values())
        if parts and parts[0].id == self._call:
            yield from self._write_call(parts.pop(0))
        if self._call in whole:
            yield from self._close_call("completed")
        if delta.reasoning:
            self._reasoning_tokens = self._tokens
            yield from self._write(_REASONING, delta.reasoning)
        if delta.text:
            yield from self._write(_TEXT, delta.text)
        for part in parts:
            yield from self._write_call(part)
            if part.id in whole:
                yield from self._close_call("completed")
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
        if self._call is not None:  # it never became whole
            yield from self._close_call("incomplete")
        if (kind := self._kind) is not None:
            self._kind, text = None, "".join(self._pieces)
            yield self._within(f"{kind}.done", content_index=0, text=text, **_scores(kind))
            yield self._within("content_part.done", content_index=0, part=_part(kind, text))
            yield self._done(status=status, content=[_part(kind, text)])

    def _write_call(self, part: CallPart) -> Iterator[Json]:
        name, namespace, is_custom = self._origins[part.name]
        if part.id != self._call:
            yield from self._close("completed")
            self._call, self._arguments, self._sent = part.id, "", 0
            item = {"type": "function_call", "call_id": part.id, "name": name, "arguments": ""}
            if is_custom:
                item = {"type": "custom_tool_call", "call_id": part.id, "name": name, "input": ""}
            yield self._begin(item | ({"namespace": namespace} if namespace else {}))
        self._arguments += part.arguments
        if is_custom and (text := self._more_input()):
            yield self._within("custom_tool_call_input.delta", delta=text)
        elif part.arguments and not is_custom:
            yield self._within("function_call_arguments.delta", delta=part.arguments)

    def _more_input(self) -> str:
        """A custom tool's input is the call's first argument, whatever the model has named it."""
        if not self._sent and (opening := _FIRST_STRING.match(self._arguments)):
            self._sent = opening.end()
        if not (self._sent and (found := _IN_STRING.match(self._arguments, self._sent))):
            return ""
        self._sent = found.end()
        return str(json.loads(f'"{found[0]}"'))

    def _close_call(self, status: str) -> Iterator[Json]:
        self._call, text = None, self._arguments
        if "arguments" in self._item:
            name = self._item["name"]
            yield self._within("function_call_arguments.done", name=name, arguments=text)
            yield self._done(status=status, arguments=text)
            return
        if self._sent:
            self._sent = 0
            text = self._more_input()
        else:  # the model wrote no string, so the tool gets what it did write
            yield self._within("custom_tool_call_input.delta", delta=text)
        yield self._within("custom_tool_call_input.done", input=text)
        yield self._done(status=status, input=text)

    def _end(self, completion: Completion) -> Iterator[Json]:
        is_cut = completion.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not (completion.text or completion.tool_calls or is_cut):
            yield from self._write(_TEXT, "")  # clients expect a message, if only an empty one
        yield from self._close(status)
        self._keep(self._output)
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
