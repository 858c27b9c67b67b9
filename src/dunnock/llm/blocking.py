"""A model behind calls that wait for their answers."""

from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack, overload

from dunnock.engine.request import Priority, Request
from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.llm.base import Messages, Params, Prompt, TemplateOptions, ToolChoice, Tools, Turn
from dunnock.llm.conversations import are_many, templated
from dunnock.llm.pooling import PoolingCalls
from dunnock.progress import track
from dunnock.sampling.params import SamplingParams

_LONG_LIST = 8  # answers, from which on a terminal shows a progress bar


class LLM(PoolingCalls):
    """A model and its engine. Calls from many threads are batched together."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        priority: Priority | int = Priority.NORMAL,
        adapter: str | None = None,
    ) -> list[Completion]:
        """`n` answers for each prompt, in order. `params` may have one entry for each prompt."""
        return self._finish(self._requests(prompts, params, priority, adapter))

    @overload
    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[Turn]
    ) -> Completion: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], params: Params = None, **options: Unpack[Turn]
    ) -> list[Completion]: ...

    def chat(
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
        requests = self._chat_requests(
            messages,
            params,
            priority,
            adapter,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        completions = self._finish(requests)
        return completions if are_many(messages) else completions[0]

    def stream(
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
    ) -> Generator[Delta, None, None]:
        """One answer, a token at a time. Closing or dropping the stream cancels it."""
        requests = self._request(
            prompt,
            params,
            priority,
            adapter,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._deltas(requests)

    def apply_chat_template(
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
        return templated(
            self.model.chat_template,
            messages,
            tokenize=tokenize,
            add_generation_prompt=add_generation_prompt,
            tools=tools,
            tool_choice=tool_choice,
            chat_template_kwargs=chat_template_kwargs,
        )

    def close(self) -> None:
        """Cancel what is running, and free the model."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deltas(self, requests: list[Request]) -> Generator[Delta, None, None]:
        # As a method, the generator keeps its `LLM` alive.
        with ResultStream(self.engine, requests) as stream:
            yield from stream

    def _finish(self, requests: list[Request]) -> list[Completion]:
        count = sum(request.params.n for request in requests)
        with ResultStream(self.engine, requests) as stream:
            stream.skip_deltas()
            ends = (delta for delta in stream if delta.completion is not None)
            for _ in ends if count < _LONG_LIST else track(ends, "Generating", count):
                pass
        return stream.completions()
