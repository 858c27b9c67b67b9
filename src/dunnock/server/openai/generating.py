"""What the routes that generate share: their fields, their usage and the frame of a reply."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.errors import InvalidRequest, SchedulerError
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.sampling.params import (
    CONSTRAINTS,
    MAX_CHOICES,
    MAX_STOP_TOKENS,
    MAX_STOPS,
    SamplingParams,
)
from dunnock.server.body import Body, Fields, optional
from dunnock.server.encoding import Json, encode, to_json
from dunnock.server.errors import SHUTTING_DOWN
from dunnock.server.openai.dialect import DONE, event
from dunnock.server.openai.shaping import schema_of

MAX_TOP_LOGPROBS = 20
MAX_ECHOED = 1_000_000

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_SAMPLING = frozenset(field.name for field in fields(SamplingParams))


class StreamOptions(Fields):
    include_usage: bool | None = None

    inert = frozenset({"include_obfuscation"})
    neutral: ClassVar = {"continuous_usage_stats": (False,)}


class SamplingFields(Body):
    # `SamplingParams` checks the fields that share its names, so each rule is written once.
    temperature: float | None = optional("0 always takes the likeliest token.")
    top_k: int | None = optional("0 or -1 keeps every token.")
    top_p: float | None = optional("From 0 to 1.")
    min_p: float | None = optional("From 0 to 1.")
    seed: int | None = optional("Makes sampling repeatable.")
    priority: int | None = optional("From -2 to 1. Lower goes first.")
    stream: bool | None = optional("Reply with server-sent events.")


class GenerationRequest(SamplingFields):
    max_tokens: int | None = optional("The longest answer.")
    min_tokens: int | None = optional("The shortest answer.")
    n: int | None = optional(f"Answers for each prompt, up to {MAX_CHOICES}.")
    stop: SkipValidation[str | list[str] | None] = optional(f"Up to {MAX_STOPS}.")
    stop_token_ids: SkipValidation[list[int] | None] = optional(f"Up to {MAX_STOP_TOKENS}.")
    ignore_eos: bool | None = optional("Go on past the model's end tokens.")
    repetition_penalty: float | None = optional("Above 0; 1 turns it off.")
    presence_penalty: float | None = optional("From -2 to 2.")
    frequency_penalty: float | None = optional("From -2 to 2.")
    logit_bias: SkipValidation[dict[str, float] | None] = optional(
        "Token ids, each with a number from -100 to 100."
    )
    prompt_logprobs: TopCount | None = optional(
        "Score the prompt, with this many rivals a token. Not for streams."
    )
    response_format: dict[str, Any] | None = optional(
        "Its `type` is `text`, `json_object` or `json_schema`."
    )
    json_schema: SkipValidation[dict[str, Any] | str | None] = optional(
        "The answer is JSON that fits this schema."
    )
    regex: str | None = optional("The whole answer matches this.")
    choices: SkipValidation[list[str] | None] = optional("The answer is one of these.")
    grammar: str | None = optional("The answer follows this Lark or GBNF grammar.")
    truncate_prompt_tokens: int | None = optional(
        "Keep this many of the prompt's last tokens; -1 keeps what fits.", ge=-1
    )
    stream_options: StreamOptions | None = optional(
        "`include_usage` ends a stream with the totals."
    )

    grammar_fields: ClassVar[tuple[str, ...]] = (*CONSTRAINTS, "response_format")
    inert = frozenset({"user", "cache_prompt"})
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "skip_special_tokens": (True,),
        "use_beam_search": (False,),
    }

    def params(self, **own: Any) -> SamplingParams:
        """`own` has the values that a route spells in its own way."""
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("a stream cannot carry prompt_logprobs", param="prompt_logprobs")
        values = {name: value for name, value in self if name in _SAMPLING} | own
        if (schema := schema_of(self.response_format, "response_format")) is not None:
            if given := [name for name in CONSTRAINTS if values[name] is not None]:
                why = f"response_format and {given[0]} cannot both be set"
                raise InvalidRequest(why, param="response_format")
            values["json_schema"] = schema
        return SamplingParams(**values)

    @property
    def own_names(self) -> dict[str, str]:
        """For `naming`: the engine's name for a value, and this request's field."""
        return {"json_schema": "response_format"} if self.json_schema is None else {}

    def kept_tokens(self, params: SamplingParams, llm: AsyncLLM) -> int | None:
        """How many of the prompt's last tokens to keep, if it is to be truncated."""
        keep = self.truncate_prompt_tokens
        if keep == -1:
            keep = llm.max_model_len - (1 if params.max_tokens is None else params.max_tokens)
        if keep is not None and keep < 1:
            why = "truncate_prompt_tokens leaves no room for the prompt"
            raise InvalidRequest(why, param="truncate_prompt_tokens")
        return keep


@contextmanager
def naming(names: Mapping[str, str]) -> Iterator[None]:
    """Make an error name the request's field, where the engine has another name for it."""
    try:
        yield
    except InvalidRequest as error:
        error.param = names.get(error.param or "", error.param)
        raise


def check_echo_size(tokens: int, top: int | None, param: str) -> None:
    """Listing a prompt costs the engine little, so no other limit bounds such a reply."""
    if (size := tokens * (1 + (top or 0))) > MAX_ECHOED:
        why = f"the reply would list {size} prompt tokens and rivals; the limit is {MAX_ECHOED}"
        raise InvalidRequest(why, param=param)


def usage(completions: Sequence[Completion], n: int) -> Json:
    """The totals of all answers, in order. A prompt counts once, whatever `n` is."""
    prompt = sum(len(first.prompt_token_ids) for first in completions[::n])
    generated = sum(len(completion.token_ids) for completion in completions)
    cached = sum(first.cached_tokens for first in completions[::n])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


async def whole_answers(answers: ResultStream) -> list[Completion]:
    return [finished(completion) for completion in await answers.finish()]


async def chunks(
    body: GenerationRequest,
    head: Json,
    deltas: AsyncIterator[Delta],
    choice_of: Callable[[Delta], str | Json],
) -> AsyncGenerator[str, None]:
    """An event for each delta. For speed, `choice_of` gives a plain token's choice as text."""
    opening = f'data: {to_json(head)[:-1]},"choices":['
    ended: dict[int, Completion] = {}
    async for delta in deltas:
        if delta.completion is not None:
            ended[delta.index] = finished(delta.completion)
        choice = choice_of(delta)
        text = choice if isinstance(choice, str) else "".join(await encode(choice))
        yield f"{opening}{text}]}}\n\n"
    if body.stream_options and body.stream_options.include_usage:
        totals = usage([ended[index] for index in sorted(ended)], body.n or 1)
        yield event(head | {"choices": [], "usage": totals})
    yield DONE


def finished(completion: Completion) -> Completion:
    # A client that cancels no longer reads, so only a shutdown can have cancelled this.
    if completion.finish_reason == "cancelled":
        raise SchedulerError(SHUTTING_DOWN)
    return completion
