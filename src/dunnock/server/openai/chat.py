"""`/v1/chat/completions`"""

from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation, WithJsonSchema

from dunnock.engine.request import Request, chat_request
from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.server.body import optional
from dunnock.server.encoding import Json, to_json
from dunnock.server.openai import generating, shaping
from dunnock.server.openai.dialect import OPENAI, envelope
from dunnock.server.openai.generating import GenerationRequest, TopCount
from dunnock.server.openai.logprobs import chat_logprobs, prompt_logprobs
from dunnock.server.route import Exchange, Route, Stream
from dunnock.text.tokenizer.tokenizer import Tokenizer

_MESSAGE = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"enum": ["system", "developer", "user", "assistant", "tool"]},
        "content": {"type": ["string", "array", "null"], "items": {"type": "object"}},
    },
}
# The chat template checks them.
Messages = SkipValidation[list[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]]]


class ChatRequest(shaping.TurnFields, GenerationRequest):
    messages: Messages = Field(description="Each has a `role`, and `content` as text or parts.")
    max_completion_tokens: int | None = optional("Wins over `max_tokens`.", ge=0)
    logprobs: bool | None = optional("Score each token of the answer.")
    top_logprobs: TopCount | None = optional("Rivals a token. Needs `logprobs`.")
    reasoning_effort: shaping.Effort | None = optional(
        "`none` turns reasoning off, and any other turns it on."
    )

    grammar_fields = (*GenerationRequest.grammar_fields, "tools")
    inert = GenerationRequest.inert | {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }
    neutral: ClassVar = GenerationRequest.neutral | {
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }


async def chat(body: ChatRequest, exchange: Exchange) -> Json | Stream:
    """Write the next turn of a conversation, as OpenAI's route does."""
    model = exchange.models.choose(body.model, GENERATE)
    tokenizer = model.llm.tokenizer
    names = body.own_names | {"prompt": "messages"}
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    with generating.naming(names):
        prepared = await exchange.compute(_prepare, body, model.llm)
    answers = ResultStream(model.llm.engine, [prepared])
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = envelope(f"chatcmpl-{exchange.id}", kind, model.name)
    if body.stream:
        events = generating.chunks(body, head, answers, _ChatChoices(tokenizer).of_delta)
        return Stream(events, answers.cancel)
    completions = await generating.whole_answers(answers)
    return head | _reply(body, tokenizer, completions)


def _prepare(body: ChatRequest, llm: AsyncLLM) -> Request:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
    most = body.max_completion_tokens
    params = body.params(
        max_tokens=body.max_tokens if most is None else most,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    return chat_request(
        llm.engine.context,
        body.messages,
        params,
        body.priority or 0,
        keep=body.kept_tokens(params, llm),
        **body.turn_options(llm, body.reasoning_effort, "reasoning_effort"),
    )


def _reply(body: ChatRequest, tokenizer: Tokenizer, completions: list[Completion]) -> Json:
    choices = [
        {
            "index": index,
            "message": _message(completion),
            "logprobs": chat_logprobs(tokenizer, completion.logprobs),
            "finish_reason": completion.finish_reason,
        }
        for index, completion in enumerate(completions)
    ]
    reply: Json = {"choices": choices, "usage": generating.usage(completions, len(completions))}
    if (scores := completions[0].prompt_logprobs) is not None:
        reply["prompt_logprobs"] = prompt_logprobs(tokenizer, scores, body.prompt_logprobs or 0)
    return reply


def _message(completion: Completion) -> Json:
    content = None if completion.tool_calls and not completion.text else completion.text
    return completion.message | {"content": content, "refusal": None}


class _ChatChoices:
    """The choices of one stream's chunks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._begun: set[int] = set()

    def of_delta(self, delta: Delta) -> str | Json:
        has_more = delta.reasoning or delta.tool_calls or delta.completion
        if delta.index in self._begun and delta.logprobs is None and not has_more:
            return (
                f'{{"index":{delta.index},"delta":{{"content":{to_json(delta.text)}}},'
                '"finish_reason":null}'
            )
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        choice: Json = {"index": delta.index, "delta": role | {"content": delta.text}}
        if delta.reasoning:
            choice["delta"]["reasoning_content"] = delta.reasoning
        if calls := delta.tool_calls:
            choice["delta"]["tool_calls"] = [{"index": c.index, **c.as_dict()} for c in calls]
        if delta.logprobs is not None:
            choice["logprobs"] = chat_logprobs(self._tokenizer, delta.logprobs)
        return choice | {"finish_reason": delta.finish_reason}


ROUTES = (Route(OPENAI, "POST", "/v1/chat/completions", ChatRequest, chat),)
