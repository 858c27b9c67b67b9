"""A model behind calls that wait for their answers."""

from collections.abc import Generator, Sequence
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Self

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
from dunnock.llm.pooling import PoolingCalls
from dunnock.progress import track
from dunnock.sampling.params import SamplingParams
from dunnock.stopping import WAKE_SECONDS

_LONG_LIST = 8  # answers, from which on a terminal shows a progress bar


class LLM(PoolingCalls):
    """A model and its engine. Calls from many threads are batched together."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        priority: Priority | int = Priority.NORMAL,
    ) -> list[Completion]:
        """`n` answers for each prompt, in order. `params` may have one entry for each prompt."""
        return self._finish(self._call(prompts, params, priority))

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
    ) -> Completion:
        """The next turn of a conversation."""
        call = self._chat_call(
            messages,
            one_answer(params),
            priority,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._finish(call)[0]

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
    ) -> Generator[Delta, None, None]:
        """One answer, a token at a time. Closing or dropping the stream cancels it."""
        call = self._stream_call(
            prompt,
            one_answer(params),
            priority,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._deltas(call)

    def close(self) -> None:
        """Cancel what is running, and free the model."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _deltas(self, call: Call) -> Generator[Delta, None, None]:
        # As a method, the generator keeps its `LLM` alive.
        events: SimpleQueue[Delta | Failure] = SimpleQueue()
        try:
            call.start(events.put)
            while not call.is_done:
                try:
                    event = events.get(timeout=WAKE_SECONDS)
                except Empty:
                    continue
                yield call.receive(event)
        finally:
            call.cancel()

    def _finish(self, call: Call) -> list[Completion]:
        with closing(self._deltas(call)) as deltas:
            ends = (delta for delta in deltas if delta.completion is not None)
            for _ in ends if len(call) < _LONG_LIST else track(ends, "Generating", len(call)):
                pass
        return call.completions()


def interleaved(
    llm: LLM, prompts: Sequence[Prompt], params: Params
) -> tuple[Call, Generator[Delta, None, None]]:
    """One batch, and the deltas of all of its answers as they come."""
    call = llm._call(prompts, params, Priority.NORMAL)
    return call, llm._deltas(call)
