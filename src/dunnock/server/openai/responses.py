"""`/v1/responses`, with no stored state."""

import time
from contextlib import aclosing
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, SkipValidation

from dunnock.checks import shown
from dunnock.engine.request import Request, chat_request
from dunnock.engine.stream import ResultStream
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.server.body import Fields, optional
from dunnock.server.encoding import Json
from dunnock.server.openai import shaping
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.openai.generating import SamplingFields, naming
from dunnock.server.openai.response_events import ResponseEvents
from dunnock.server.route import Exchange, Route, Stream
from dunnock.text.tools.calls import read_tools

_NAMES = {
    "prompt": "input",
    "messages": "input",
    "json_schema": "text",
    "max_tokens": "max_output_tokens",
}


def _first_bad_entry(given: object) -> object:
    """pydantic would make an error for each of a body's many entries, while it holds the GIL."""
    entries = given.items() if isinstance(given, dict) else ()
    return next(({key: value} for key, value in entries if type(value) is not str), given)


class TextOptions(Fields):
    format: dict[str, Any] | None = None

    neutral: ClassVar = {"verbosity": ("medium",)}


class ReasoningOptions(Fields):
    effort: shaping.Effort | None = None

    neutral: ClassVar = {"summary": ("auto",), "context": ("auto",)}


class ResponseRequest(shaping.TurnFields, SamplingFields):
    input: SkipValidation[str | list[dict[str, Any]]] = Field(
        description="Text, or the whole conversation: messages, reasoning, calls and their output."
    )
    instructions: str | None = optional("A system message to start with.")
    max_output_tokens: int | None = optional("The longest answer.", ge=1)
    temperature: float | None = optional("0 always takes the likeliest token.", le=2)
    text: TextOptions | None = optional("`format` may ask for JSON, or give a schema.")
    reasoning: ReasoningOptions | None = optional("An `effort` of `none` turns it off.")
    metadata: Annotated[dict[str, str], BeforeValidator(_first_bad_entry)] | None = optional(
        "Comes back in the reply."
    )

    grammar_fields = ("text", "tools")
    inert = frozenset(
        {"user", "store", "service_tier", "safety_identifier", "stream_options"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    neutral: ClassVar = {
        "background": (False,),
        "conversation": (None,),
        "include": ([], ["reasoning.encrypted_content"]),  # reasoning always comes as plain text
        "previous_response_id": (None,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }


async def responses(body: ResponseRequest, exchange: Exchange) -> Json | Stream:
    """Answer as OpenAI's Responses API does. Nothing is stored, so send the whole conversation."""
    model = exchange.models.choose(body.model, GENERATE)
    with naming(_NAMES):
        prepared, settings = await exchange.compute(_prepare, body, model.llm)
    answers = ResultStream(model.llm.engine, [prepared])
    head = {"id": f"resp_{exchange.id}", "object": "response", "created_at": int(time.time())}
    events = ResponseEvents(head | {"model": model.name} | settings, exchange.id)
    if body.stream:
        return Stream(events.stream(answers), answers.cancel)
    with answers:
        async with aclosing(events.of(answers)) as all_events:
            async for event in all_events:
                last: Json = event.get("response", {})
    return last


def _prepare(body: ResponseRequest, llm: AsyncLLM) -> tuple[Request, Json]:
    """The engine's request, and the settings that a response repeats."""
    form = body.text.format if body.text else None
    effort = body.reasoning.effort if body.reasoning else None
    params = SamplingParams(
        max_tokens=body.max_output_tokens,
        json_schema=shaping.schema_of(form, "text"),
        **body.model_dump(include={"temperature", "top_p", "top_k", "min_p", "seed"}),
    )
    prepared = chat_request(
        llm.engine.context,
        _messages(body),
        params,
        body.priority or 0,
        **body.turn_options(llm, effort, "reasoning"),
    )
    unset = {"type": "function", "parameters": None, "strict": False}
    settings = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "temperature": prepared.params.temperature,
        "top_p": prepared.params.top_p,
        "text": {"format": form or {"type": "text"}},
        "tools": [unset | t.declaration["function"] for t in read_tools(body.tools).values()],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "reasoning": {"effort": effort, "summary": None},
        "metadata": body.metadata or {},
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }
    return prepared, settings


def _messages(body: ResponseRequest) -> list[Json]:
    items: object = body.input
    if items and isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not items or not isinstance(items, list) or not all(type(item) is dict for item in items):
        raise InvalidRequest("input must be text or a list of items, and not empty", param="input")
    messages: list[Json] = []

    def answer(*later: str) -> Json:
        """The assistant message for the next item. A new one starts if it has any of `later`."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in later):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                answer("content")["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                if thought := _thought(item, index):
                    turn = answer("reasoning_content", "content", "tool_calls")
                    turn["reasoning_content"] = thought
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                answer().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case kind:
                why = f"input[{index}] has the type {shown(kind)}, which is not supported"
                raise InvalidRequest(why, param="input")
    return _instructed(messages, body.instructions) if body.instructions else messages


def _instructed(messages: list[Json], instructions: str) -> list[Json]:
    """Some templates take only one system message, so the input's own joins the instructions."""
    content: object = instructions
    match messages:
        case [{"role": "system" | "developer", "content": str(own)}, *rest]:
            content, messages = f"{instructions}\n\n{own}", rest
        case [{"role": "system" | "developer", "content": list(parts)}, *rest]:
            content, messages = [f"{instructions}\n", *parts], rest
    return [{"role": "system", "content": content}, *messages]


def _thought(item: Json, index: int) -> str:
    parts = item.get("content") or item.get("summary") or []
    try:
        return "\n".join(part["text"] for part in parts)
    except (TypeError, KeyError):
        raise InvalidRequest(f"input[{index}] has a part with no text", param="input") from None


ROUTES = (Route(OPENAI, "POST", "/v1/responses", ResponseRequest, responses),)
