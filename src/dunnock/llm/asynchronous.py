"""A model behind calls that an asyncio program awaits."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, Unpack, overload

from dunnock.engine.request import Priority
from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.llm.base import Messages, Params, Prompt, TemplateOptions, ToolChoice, Tools, Turn
from dunnock.llm.conversations import are_many, templated
from dunnock.llm.pooling import AsyncPoolingCalls
from dunnock.sampling.params import SamplingParams


class AsyncLLM(AsyncPoolingCalls):
    """The twin of `LLM`. Cancelling a task cancels its requests. Loading blocks."""

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        priority: Priority | int = Priority.NORMAL,
        adapter: str | None = None,
    ) -> list[Completion]:
        """`n` answers for each prompt, in order. `params` may have one entry for each prompt."""
        requests = await asyncio.to_thread(self._requests, prompts, params, priority, adapter)
        return await ResultStream(self.engine, requests).finish()

    @overload
    async def chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[Turn]
    ) -> Completion: ...

    @overload
    async def chat(
        self, messages: Sequence[Messages], params: Params = None, **options: Unpack[Turn]
    ) -> list[Completion]: ...

    async def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: TemplateOptions = None,
        priority: Priority | int = Priority.NORMAL,
        adapter: str | None = None,
    ) -> Completion | list[Completion]:
        """The next turn of a conversation, or of each in a list, with one `params` or one each."""
        requests = await asyncio.to_thread(
            self._chat_requests,
            messages,
            params,
            priority,
            adapter,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        completions = await ResultStream(self.engine, requests).finish()
        return completions if are_many(messages) else completions[0]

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
        adapter: str | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """One answer, a token at a time. Closing or dropping the stream cancels it."""
        requests = await asyncio.to_thread(
            self._request,
            prompt,
            params,
            priority,
            adapter,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        with ResultStream(self.engine, requests) as stream:
            async for delta in stream:
                yield delta

    async def apply_chat_template(
        self,
        messages: Messages | Sequence[Messages],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = True,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        chat_template_kwargs: TemplateOptions = None,
    ) -> Any:
        """The prompt that `chat` would give the model, as ids or text; for a list, a list."""
        return await asyncio.to_thread(
            templated,
            self.model.chat_template,
            messages,
            tokenize=tokenize,
            add_generation_prompt=add_generation_prompt,
            tools=tools,
            tool_choice=tool_choice,
            chat_template_kwargs=chat_template_kwargs,
        )

    async def close(self) -> None:
        """Cancel what is running, and free the model."""
        await asyncio.to_thread(self.engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
