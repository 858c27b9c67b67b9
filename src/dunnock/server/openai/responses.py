"""`/v1/responses`"""

import time
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, SkipValidation

from dunnock.engine.request import Request, chat_request
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.server.answers import Effort
from dunnock.server.body import Fields, optional
from dunnock.server.encoding import Json, to_json
from dunnock.server.openai import shaping
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.openai.generating import SamplingFields, naming
from dunnock.server.openai.response_events import ResponseEvents
from dunnock.server.openai.response_items import as_messages, whole_input
from dunnock.server.openai.response_tools import ResponseTools
from dunnock.server.recent import Recent
from dunnock.server.route import Exchange, Route, Stream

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
    effort: Effort | None = None

    neutral: ClassVar = {"summary": ("auto", "none"), "context": ("auto",)}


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
    store: bool | None = optional("Keep it in memory for a later request. True by default.")
    previous_response_id: str | None = optional("Go on from a recent response.")
    truncation: Literal["auto", "disabled"] | None = optional(
        "`auto` drops the start of a prompt that is too long."
    )

    takes_images = True
    grammar_fields = ("text", "tools")
    inert = frozenset(
        {"user", "client_metadata", "service_tier", "safety_identifier", "stream_options"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    neutral: ClassVar = {
        "background": (False,),
        "conversation": (None,),
        "include": ([], ["reasoning.encrypted_content"]),  # reasoning always comes as plain text
        "prompt": (None,),
        "top_logprobs": (0,),
    }
    refused: ClassVar = {
        "background": "leave it out, and wait for the reply",
        "conversation": "use previous_response_id, or send the whole conversation as input",
        "prompt": "send the prompt's text as instructions",
    }


class _Turn(NamedTuple):
    request: Request
    settings: Json  # those that a response repeats
    tools: ResponseTools
    items: str  # its whole input as JSON, if that is to be stored


async def responses(body: ResponseRequest, exchange: Exchange) -> Json | Stream:
    """Answer as OpenAI's Responses API does. Recent responses are kept in memory."""
    model, recent = await exchange.model(body.model, GENERATE), exchange.models.recent
    with naming(_NAMES, truncating="truncation to auto"):
        turn = await exchange.compute(_prepare, body, model.llm, recent)
    head: Json = {"id": f"resp_{exchange.id}", "object": "response", "created_at": int(time.time())}

    def keep(output: list[Json]) -> None:
        if turn.items:
            texts = list(map(to_json, output))
            recent.keep(head["id"], f"[{','.join([turn.items[1:-1], *texts])}]")
            for item, text in zip(output, texts, strict=True):
                recent.keep(item["id"], f"[{text}]")

    answers = model.answers([turn.request])
    head |= {"model": model.name} | turn.settings
    events = ResponseEvents(head, exchange.id, turn.tools.origins, keep, bool(body.stream))
    if body.stream:
        return Stream(events.stream(answers), answers.cancel)
    with answers:
        async with aclosing(events.of(answers)) as all_events:
            async for event in all_events:
                last: Json = event.get("response", {})
    return last


def _prepare(body: ResponseRequest, llm: AsyncLLM, recent: Recent) -> _Turn:
    items = whole_input(body.input, body.previous_response_id, recent)
    tools, choice = ResponseTools(body.tools), body.tool_choice
    if isinstance(choice, dict) and "name" in choice:
        choice = choice | {"name": tools.name_of(choice)}
    room = llm.max_model_len - min(body.max_output_tokens or 1024, llm.max_model_len // 2)
    form = body.text.format if body.text else None
    effort = body.reasoning.effort if body.reasoning else None
    params = SamplingParams(
        max_tokens=body.max_output_tokens,
        json_schema=shaping.schema_of(form, "text"),
        **body.model_dump(include={"temperature", "top_p", "top_k", "min_p", "seed"}),
    )
    prepared = chat_request(
        llm.engine.context,
        as_messages(items, body.instructions, tools),
        params,
        body.priority or 0,
        keep=room if body.truncation == "auto" else None,
        **body.turn_options(llm, effort, "reasoning")
        | {"tools": tools.functions, "tool_choice": choice},
    )
    settings = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "temperature": prepared.params.temperature,
        "top_p": prepared.params.top_p,
        "text": {"format": form or {"type": "text"}},
        "tools": tools.echo,
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "reasoning": {"effort": effort, "summary": None},
        "metadata": body.metadata or {},
        "previous_response_id": body.previous_response_id,
        "store": body.store is not False,
        "truncation": body.truncation or "disabled",
    }
    return _Turn(prepared, settings, tools, to_json(items) if settings["store"] else "")


ROUTES = (Route(OPENAI, "POST", "/v1/responses", ResponseRequest, responses),)
