"""`/v1/chat/completions`"""

from collections import defaultdict
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation, WithJsonSchema

from dunnock.engine.request import Request, chat_request
from dunnock.engine.results import Completion, Delta
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.server.answers import Effort
from dunnock.server.body import optional, put
from dunnock.server.encoding import Json, to_json
from dunnock.server.openai import generating, shaping
from dunnock.server.openai.dialect import OPENAI, envelope
from dunnock.server.openai.generating import GenerationRequest, TopCount
from dunnock.server.openai.logprobs import chat_logprobs, prompt_logprobs
from dunnock.server.route import Exchange, Route, Stream
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.warning import warn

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
    reasoning_effort: Effort | None = optional(
        "`none` turns reasoning off, and any other turns it on. gpt-oss also takes the level."
    )
    add_generation_prompt: bool | None = optional("Open the assistant's turn. True by default.")
    continue_final_message: bool | None = optional("Go on with the last message's text.")
    functions: SkipValidation[list[Json] | None] = optional(
        "The older form of `tools`. A call then comes as `function_call`."
    )

    grammar_fields = (*GenerationRequest.grammar_fields, "tools")
    takes_images = True
    aliases: ClassVar = GenerationRequest.aliases | {"function_call": "tool_choice"}
    inert = GenerationRequest.inert | {
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }
    neutral: ClassVar = GenerationRequest.neutral | {
        "add_special_tokens": (False,),
        "echo": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    @classmethod
    def translated(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("functions") and not data.get("tools"):
            data |= {"tools": data["functions"], "parallel_tool_calls": False}
        elif data.get("functions"):
            raise InvalidRequest("give tools or functions, not both", param="functions")
        elif data.get("function_call") in ("none", "auto"):
            del data["function_call"]
        match data.get("reasoning"):  # OpenRouter's
            case {"effort": effort, **others} if not others:
                put(data, "reasoning_effort", effort, "reasoning")
                del data["reasoning"]
        if isinstance(data.get("think"), str):  # Ollama's level for gpt-oss
            put(data, "reasoning_effort", data.pop("think"), "think")
        for name in ("enable_thinking", "think"):  # Alibaba's and Ollama's
            if type(data.get(name)) is bool and data.get("reasoning_effort") is None:
                data["reasoning_effort"] = "medium" if data.pop(name) else "none"
        return super().translated(data)


async def chat(body: ChatRequest, exchange: Exchange) -> Json | Stream:
    """Write the next turn of a conversation, as OpenAI's route does."""
    model = await exchange.model(body.model, GENERATE)
    tokenizer = model.llm.tokenizer
    names = body.own_names | {"prompt": "messages"}
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    with generating.naming(names):
        prepared = await exchange.compute(_prepare, body, model.llm)
    answers = model.answers([prepared])
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = envelope(f"chatcmpl-{exchange.id}", kind, model.name)
    if body.stream:
        choices = _ChatChoices(tokenizer, bool(body.functions), exchange.settings.stream_tool_calls)
        events = generating.chunks(body, head, answers, choices.of_delta)
        return Stream(events, answers.cancel)
    completions = await generating.whole_answers(answers)
    return head | _reply(body, tokenizer, completions)


def _prepare(body: ChatRequest, llm: AsyncLLM) -> Request:
    if body.top_logprobs and not body.logprobs:
        warn("top_logprobs has no effect unless logprobs is true", "top_logprobs")
    most = body.max_completion_tokens
    params = body.params(
        max_tokens=body.max_tokens if most is None else most,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    request = chat_request(
        llm.engine.context,
        body.messages,
        params,
        body.priority or 0,
        keep=body.kept_tokens(params, llm),
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=bool(body.continue_final_message),
        **body.turn_options(llm, body.reasoning_effort, "reasoning_effort"),
    )
    return body.showing_special(request, llm.tokenizer)


def _reply(body: ChatRequest, tokenizer: Tokenizer, completions: list[Completion]) -> Json:
    choices: list[Json] = [
        {
            "index": index,
            "message": _message(completion),
            "logprobs": chat_logprobs(tokenizer, completion.logprobs),
            "finish_reason": completion.finish_reason,
        }
        for index, completion in enumerate(completions)
    ]
    for choice in choices if body.functions else ():
        _as_function_call(choice, "message")
    reply: Json = {"choices": choices, "usage": generating.usage(completions, len(completions))}
    if (scores := completions[0].prompt_logprobs) is not None:
        reply["prompt_logprobs"] = prompt_logprobs(tokenizer, scores, body.prompt_logprobs or 0)
    return reply


def _message(completion: Completion) -> Json:
    content = None if completion.tool_calls and not completion.text else completion.text
    return completion.message | {"content": content, "refusal": None}


def _as_function_call(choice: Json, key: str) -> Json:
    """Put a choice in the form that goes with `functions`."""
    if calls := choice[key].pop("tool_calls", None):
        choice[key]["function_call"] = calls[0]["function"]
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
    return choice


class _ChatChoices:
    """The choices of one stream's chunks."""

    def __init__(self, tokenizer: Tokenizer, has_functions: bool, streams_calls: bool) -> None:
        self._tokenizer = tokenizer
        self._has_functions = has_functions
        self._streams_calls = streams_calls
        self._call_ids: defaultdict[int, list[str]] = defaultdict(list)  # for each choice
        self._begun: set[int] = set()

    def of_delta(self, delta: Delta) -> str | Json:
        calls = self._calls(delta) if delta.tool_calls or delta.call_parts else None
        has_more = delta.reasoning or calls or delta.completion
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
        if calls:
            choice["delta"]["tool_calls"] = calls
        if delta.logprobs is not None:
            choice["logprobs"] = chat_logprobs(self._tokenizer, delta.logprobs)
        choice["finish_reason"] = delta.finish_reason
        return _as_function_call(choice, "delta") if self._has_functions else choice

    def _calls(self, delta: Delta) -> list[Json]:
        if not self._streams_calls:
            return [{"index": call.index, **call.as_dict()} for call in delta.tool_calls]
        entries, ids = [], self._call_ids[delta.index]
        for part in delta.call_parts:
            entry: Json = {"function": {"arguments": part.arguments}}
            if ids[-1:] != [part.id]:
                ids.append(part.id)
                function = {"name": part.name, "arguments": part.arguments}
                entry = {"id": part.id, "type": "function", "function": function}
            entries.append({"index": len(ids) - 1, **entry})
        return entries


ROUTES = (Route(OPENAI, "POST", "/v1/chat/completions", ChatRequest, chat),)
