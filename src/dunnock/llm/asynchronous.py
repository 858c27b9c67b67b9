"""A model behind calls that an asyncio program awaits."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Self
from weakref import WeakValueDictionary

from dunnock.engine.request import Priority
from dunnock.engine.results import Completion, Delta, Failure
from dunnock.llm.base import (
    Messages,
    Params,
    Prompt,
    TemplateOptions,
    ToolChoice,
    Tools,
    one_answer,
)
from dunnock.llm.call import Call
from dunnock.llm.pooling import AsyncPoolingCalls
from dunnock.sampling.params import SamplingParams


class _Bell:
    """Wakes all of an event loop's readers at one go, since a step has a delta for each."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._readers: deque[asyncio.Event] = deque()
        self._is_due = False

    def ring(self, reader: asyncio.Event) -> None:
        """Any thread may call this. It raises once the loop has closed."""
        self._readers.append(reader)
        if not self._is_due or self._loop.is_closed():
            self._is_due = True
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._is_due = False  # first, so that a reader that comes too late rings again
        while self._readers:
            self._readers.popleft().set()


_bells: WeakValueDictionary[asyncio.AbstractEventLoop, _Bell] = WeakValueDictionary()


class _Mailbox:
    """From the engine's thread to one reader on an event loop. Putting never blocks."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._bell = _bells.setdefault(loop, _Bell(loop))
        self._events: deque[Delta | Failure | None] = deque()
        self._arrived = asyncio.Event()

    def put(self, event: Delta | Failure) -> None:
        self._events.append(event)
        self._bell.ring(self._arrived)

    def close(self) -> None:
        self._events.append(None)
        self._arrived.set()

    async def get(self) -> Delta | Failure | None:
        while not self._events:
            self._arrived.clear()
            await self._arrived.wait()
        return self._events.popleft()


class Answers:
    """The deltas of a queued call, its answers interleaved.

    Leaving `with`, calling `cancel` or dropping the object cancels what is unfinished.
    """

    def __init__(self, llm: "AsyncLLM", call: Call) -> None:
        self._llm = llm  # keeps the engine alive
        self._call = call
        self._mailbox = _Mailbox()
        self.prompt_token_ids = [tokens for tokens, _ in call.prompts]
        call.start(self._mailbox.put)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._call.is_done:
            raise StopAsyncIteration
        event = await self._mailbox.get()
        if event is None or self._call.is_done:
            raise StopAsyncIteration
        return self._call.receive(event)

    async def completions(self) -> list[Completion]:
        """Read to the end, and return every answer in order."""
        with self:
            async for _ in self:
                pass
        return self._call.completions()

    def cancel(self) -> None:
        """Call this on the event loop. A reader that is waiting comes to the end."""
        if not self._call.is_done:
            self._call.cancel()
            self._mailbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self._call.cancel()


class AsyncLLM(AsyncPoolingCalls):
    """The twin of `LLM`. Cancelling a task cancels its requests. Loading blocks."""

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        priority: Priority | int = Priority.NORMAL,
    ) -> list[Completion]:
        """`n` answers for each prompt, in order. `params` may have one entry for each prompt."""
        answers = await self._start(partial(self._call, prompts, params, priority))
        return await answers.completions()

    async def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: TemplateOptions = None,
        priority: Priority | int = Priority.NORMAL,
    ) -> Completion:
        """The next turn of a conversation."""
        prepare = partial(
            self._chat_call,
            messages,
            one_answer(params),
            priority,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return (await (await self._start(prepare)).completions())[0]

    async def stream(
        self,
        prompt: Prompt | Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: TemplateOptions = None,
        priority: Priority | int = Priority.NORMAL,
    ) -> AsyncGenerator[Delta, None]:
        """One answer, a token at a time. Closing or dropping the stream cancels it."""
        prepare = partial(
            self._stream_call,
            prompt,
            one_answer(params),
            priority,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        with await self._start(prepare) as answers:
            async for delta in answers:
                yield delta

    async def close(self) -> None:
        """Cancel what is running, and free the model."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _start(self, prepare: Callable[[], Call]) -> Answers:
        return Answers(self, await asyncio.to_thread(prepare))  # tokenizing can take a while
