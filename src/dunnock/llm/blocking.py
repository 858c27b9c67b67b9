"""A model behind calls that wait for their answers."""

from collections.abc import Generator, Sequence
from typing import Self

from dunnock.engine.request import Priority, Request
from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.llm.base import Messages, Params, Prompt, TemplateOptions, ToolChoice, Tools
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

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: TemplateOptions = None,
        priority: Priority | int = Priority.NORMAL,
        adapter: str | None = None,
    ) -> Completion:
        """The next turn of a conversation."""
        requests = self._request(
            messages,
            params,
            priority,
            adapter,
            is_chat=True,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._finish(requests)[0]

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
            is_chat=False,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._deltas(requests)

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
