"""`/v1/messages` and `/v1/messages/count_tokens`"""

from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from dunnock.engine.request import Request, prompt_requests
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.server.answers import MORE_ROOM, Effort, can_reason, with_effort
from dunnock.server.anthropic.blocks import as_functions, as_messages
from dunnock.server.anthropic.dialect import ANTHROPIC, LOST_THREAD
from dunnock.server.anthropic.replies import MessageReply
from dunnock.server.body import Body, Fields, optional
from dunnock.server.encoding import Json
from dunnock.server.errors import ApiError
from dunnock.server.route import Exchange, Route, Stream
from dunnock.text.chat.prompting import next_turn
from dunnock.text.chat.reply import ReplyFormat
from dunnock.warning import warn


class ThinkingConfig(Fields):
    type: str
    budget_tokens: int | None = None
    display: str | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Fields):
    effort: Effort | None = None
    format: dict[str, Any] | None = None


class MessagesRequest(Body):
    messages: SkipValidation[list[Json]] = Field(
        description="Each has a `role`, and `content` as text or blocks. The assistant's, if it is "
        "last, is continued."
    )
    system: SkipValidation[str | list[Json] | None] = optional("Text, or blocks of it.")
    max_tokens: int | None = optional("The longest answer.", ge=0)
    stream: bool | None = optional("Reply with server-sent events.")
    temperature: float | None = optional("0 always takes the likeliest token.")
    top_k: int | None = optional("0 keeps every token.")
    top_p: float | None = optional("From 0 to 1.")
    stop_sequences: SkipValidation[list[str] | None] = optional("Texts that end the answer.")
    tools: SkipValidation[list[Json] | None] = optional("Each has a `name` and an `input_schema`.")
    tool_choice: ToolChoice | None = optional("Its `type` is `auto`, `any`, `tool` or `none`.")
    thinking: ThinkingConfig | None = optional("Reasoning is off unless this turns it on.")
    output_config: OutputConfig | None = optional("`format` gives a schema, and `effort` a level.")
    output_format: dict[str, Any] | None = optional("The older place of `output_config.format`.")
    thread: dict[str, Any] | None = optional("No thread is held, so `continue` is a 404.")

    takes_images = True
    grammar_fields = ("tools", "output_config", "output_format")
    inert = frozenset(
        {"metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics"}
        | {"context_management", "betas", "anthropic_beta", "anthropic_version"}
        | {"user_profile_id", "workspace_id"}
    )
    neutral: ClassVar = {"container": (None,), "mcp_servers": ([],)}

    @property
    def schema_of_answer(self) -> Json | None:
        form = (self.output_config and self.output_config.format) or self.output_format
        if form and not isinstance(form.get("schema"), dict):
            raise InvalidRequest("output_config.format needs a schema", param="output_config")
        return form["schema"] if form else None


async def messages(body: MessagesRequest, exchange: Exchange) -> Json | Stream:
    """Write the next turn of a conversation, as Anthropic's route does."""
    if body.thread and body.thread.get("type") != "create":
        raise ApiError(
            404, LOST_THREAD, "this server holds no threads; send the whole conversation"
        )
    model = await exchange.model(body.model, GENERATE)
    request = await exchange.compute(_prepare, body, model.llm)
    reply = MessageReply(
        {"id": f"msg_{exchange.id}", "type": "message", "role": "assistant", "model": model.name},
        model.answers([request]),
        body.max_tokens,
        request.params.stop if body.stop_sequences else (),
        shows_thinking=not (body.thinking and body.thinking.display == "omitted"),
    )
    return Stream(reply.events(), reply.answers.cancel) if body.stream else await reply.whole()


async def count_tokens(body: MessagesRequest, exchange: Exchange) -> Json:
    """Give the `input_tokens` that the same request would have."""
    model = await exchange.model(body.model, GENERATE)
    tokens, _ = await exchange.compute(_turn, body, model.llm)
    return {"input_tokens": len(tokens)}


def _prepare(body: MessagesRequest, llm: AsyncLLM) -> Request:
    params = SamplingParams(
        **body.model_dump(include={"max_tokens", "temperature", "top_k", "top_p"}),
        stop=body.stop_sequences or (),
        json_schema=body.schema_of_answer,
    )
    tokens, reply = _turn(body, llm)
    if len(tokens) >= llm.max_model_len:  # agents compact their history when they read these words
        why = f"Prompt is too long: {len(tokens)} tokens > {llm.max_model_len - 1} maximum"
        raise ContextLengthExceeded(f"{why}; shorten it, or {MORE_ROOM}", param="messages")
    return prompt_requests(llm.engine.context, [tokens], params, reply=reply)[0]


def _turn(body: MessagesRequest, llm: AsyncLLM) -> tuple[list[int], ReplyFormat]:
    conversation, choice = as_messages(body.system, body.messages), body.tool_choice
    last = conversation[-1]
    if len(conversation) > 1 and last == {"role": "assistant", "content": ""}:
        conversation.pop()
    names = {"any": "required", "tool": {"name": choice and choice.name}}
    return next_turn(
        llm.model.chat_template,
        conversation,
        tools=as_functions(body.tools or []),
        tool_choice=choice and names.get(choice.type, choice.type),
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        chat_template_kwargs=with_effort(None, llm, _effort(body, llm), "thinking"),
        continue_final_message=last is conversation[-1]
        and last["role"] == "assistant"
        and "tool_calls" not in last,
        is_constrained=body.schema_of_answer is not None,
    )


def _effort(body: MessagesRequest, llm: AsyncLLM) -> Effort | None:
    thinking = body.thinking
    if not can_reason(llm.model.chat_template.source(has_tools=False)):
        return (
            "medium" if thinking and thinking.type == "enabled" else None
        )  # only that one insists
    if thinking is None or thinking.type == "disabled":
        return "none"
    if thinking.budget_tokens and thinking.budget_tokens + 1 < (body.max_tokens or 0):
        warn("budget_tokens is not enforced: only max_tokens limits the reasoning", "thinking")
    return (body.output_config and body.output_config.effort) or "medium"


ROUTES = (
    Route(ANTHROPIC, "POST", "/v1/messages", MessagesRequest, messages),
    Route(ANTHROPIC, "POST", "/v1/messages/count_tokens", MessagesRequest, count_tokens),
)
