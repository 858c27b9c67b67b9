"""What the routes that generate share: their fields, their usage and the frame of a reply."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from dunnock.engine.request import Request
from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.sampling.params import (
    CONSTRAINTS,
    MAX_CHOICES,
    MAX_STOP_TOKENS,
    MAX_STOPS,
    SamplingParams,
)
from dunnock.server.answers import MAX_TOP_LOGPROBS, MORE_ROOM, finished
from dunnock.server.body import Body, Fields, optional, put
from dunnock.server.encoding import Json, encode, to_json
from dunnock.server.openai.dialect import DONE, event
from dunnock.server.openai.shaping import schema_of
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.tokenizer.tokenizer import Tokenizer, special_tokens

MAX_ECHOED = 1_000_000

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_SAMPLING = frozenset(field.name for field in fields(SamplingParams))
_UNSET = {"max_tokens": -1, "grammar": "", "stop": ""}
_GUIDES = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}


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
    skip_special_tokens: bool | None = optional("If false, the text spells them out.")
    stream_options: StreamOptions | None = optional(
        "`include_usage` ends a stream with the totals."
    )

    grammar_fields: ClassVar[tuple[str, ...]] = (*CONSTRAINTS, "response_format")
    aliases: ClassVar = {
        "repeat_penalty": "repetition_penalty",
        "stop_sequences": "stop",
        **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
        **{f"guided_{name}": own for name, own in _GUIDES.items()},
    }
    inert = frozenset(
        {"user", "cache_prompt", "id_slot", "keep_alive", "num_gpu", "request_id", "metadata"}
        | {"client_metadata", "guided_decoding_backend"}
    )
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "n_probs"), (0,)),
    }

    @classmethod
    def translated(cls, data: dict[str, Any]) -> dict[str, Any]:
        # llama.cpp's clients write these for "not set", so they disagree with no other field.
        for name in (*_UNSET, *cls.aliases):
            own = cls.aliases.get(name, name)
            if own in _UNSET and data.get(name) == _UNSET[own]:
                data[name] = None
                data.setdefault(own, None)
        if isinstance(outputs := data.get("structured_outputs"), dict):  # vLLM's
            del data["structured_outputs"]
            for name, value in outputs.items():
                if name in _GUIDES:
                    put(data, _GUIDES[name], value, "structured_outputs")
                elif name == "json_object" and value:
                    put(data, "json_schema", {"type": "object"}, "structured_outputs")
                elif value:
                    data[f"structured_outputs.{name}"] = value
        data = super().translated(data)
        pairs = data.get("logit_bias")  # llama.cpp lists pairs
        if isinstance(pairs, list) and all(type(p) is list and len(p) == 2 for p in pairs):
            data["logit_bias"] = {str(token): -100 if b is False else b for token, b in pairs}
        return data

    def params(self, **own: Any) -> SamplingParams:
        """`own` has the values that a route spells in its own way."""
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("a stream cannot carry prompt_logprobs", param="prompt_logprobs")
        values = {name: value for name, value in self if name in _SAMPLING} | own
        if (schema := schema_of(self.response_format, "response_format")) is not None:
            given = [name for name in CONSTRAINTS if values[name] is not None]
            if given == ["json_schema"] and schema == {"type": "object"}:
                schema = values["json_schema"]
            elif given:
                why = f"response_format and {given[0]} cannot both be set"
                raise InvalidRequest(why, param="response_format")
            values["json_schema"] = schema
        return SamplingParams(**values)

    def showing_special(self, request: Request, tokenizer: Tokenizer) -> Request:
        if self.skip_special_tokens is not False:
            return request
        reply = replace(request.reply or ReplyFormat(), shown=special_tokens(tokenizer))
        return replace(request, reply=reply)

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
def naming(
    names: Mapping[str, str], truncating: str = "truncate_prompt_tokens to -1"
) -> Iterator[None]:
    """Make an error name the request's field, where the engine has another name for it."""
    try:
        yield
    except InvalidRequest as error:
        if isinstance(error, ContextLengthExceeded) and error.param == "prompt":
            ways_out = f"shorten it, set {truncating}, or {MORE_ROOM}"
            error.args = (f"{error}; {ways_out}",)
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
