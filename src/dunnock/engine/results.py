"""An answer, whole and in pieces."""

from dataclasses import dataclass, field
from typing import Any, Literal

from dunnock.sampling.logprobs import Logprob
from dunnock.text.tools.calls import CallPart, ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
Ending = FinishReason | Literal["error"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]  # with the end token or stop string that `text` leaves out
    finish_reason: FinishReason
    logprobs: list[Logprob] | None  # one for each of `token_ids`, if asked for
    prompt_logprobs: list[Logprob | None] | None  # one for each prompt token; the first is None
    prompt_token_ids: list[int]
    cached_tokens: int  # of the prompt, found in the prefix cache
    reasoning: str | None = None  # a chat answer's think block, which `text` leaves out
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message


@dataclass(frozen=True, kw_only=True, slots=True)
class Delta:
    """What one token added to an answer. `text` is empty while it is held back."""

    index: int  # the answer's place among those of its call
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None  # on the first delta of a prompt's first
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each comes whole
    call_parts: tuple[CallPart, ...] = ()  # the same calls as they are written; provisional
    completion: Completion | None = None  # on the last delta

    @property
    def finish_reason(self) -> FinishReason | None:
        return None if self.completion is None else self.completion.finish_reason


@dataclass(frozen=True, slots=True)
class End:
    """The only result of a pooling job, and the last of an answer that has failed."""

    index: int
    ending: Ending
    error: str | None
