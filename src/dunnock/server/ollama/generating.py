"""`/api/chat` and `/api/generate`"""

import json
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import SkipValidation

from dunnock.checks import bad_param, token_ids
from dunnock.engine.request import Request, prompt_requests
from dunnock.engine.results import Completion, Delta
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.logprobs import Logprob
from dunnock.sampling.ollama_options import sampling_settings
from dunnock.sampling.params import SamplingParams
from dunnock.server.answers import MAX_TOP_LOGPROBS, MORE_ROOM, Effort, finished, with_effort
from dunnock.server.body import optional
from dunnock.server.encoding import Json, encode
from dunnock.server.ollama.conversations import as_messages, shortened, with_latest_images
from dunnock.server.ollama.dialect import OLLAMA, ModelUse, Stopwatch, timestamp
from dunnock.server.route import Exchange, Route, Stream
from dunnock.text.chat.image_prompt import with_start
from dunnock.text.chat.prompting import next_turn
from dunnock.text.chat.reply import ReplyFormat
from dunnock.text.infilling import infilling_of
from dunnock.text.tokenizer.tokenizer import Tokenizer, encode_prompt
from dunnock.warning import warn

_USUAL_TEMPERATURE = 0.8  # Ollama's, where the model has none
_ANSWER_ROOM = 512  # tokens that truncation leaves free

Part = Delta | Completion


class OllamaTurn(ModelUse):
    stream: bool | None = optional("Reply with a line of JSON for each token. True by default.")
    format: Literal["json"] | dict[str, Any] | None = optional("`json`, or a JSON Schema.")
    think: bool | Effort | None = optional("Switches reasoning. gpt-oss also takes a level.")
    truncate: bool | None = optional("Drop the oldest turns that do not fit. True by default.")
    logprobs: bool | None = optional("Score each token of the answer.")
    top_logprobs: int | None = optional("Rivals a token.", ge=0, le=MAX_TOP_LOGPROBS)

    grammar_fields: ClassVar[tuple[str, ...]] = ("format",)
    takes_images = True
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"shift": (False,)}

    def params(self, llm: AsyncLLM) -> SamplingParams:
        settings = sampling_settings(dict(self.options or ()))
        if settings["temperature"] is None and llm.model.sampling_defaults.temperature is None:
            settings["temperature"] = _USUAL_TEMPERATURE
        window = self.options and self.options.repeat_last_n
        penalty = settings["repetition_penalty"] or llm.model.sampling_defaults.repetition_penalty
        if window and window > 0 and penalty not in (None, 1):
            warn("repeat_last_n has no effect: the penalty covers the whole context", "options")
        if self.top_logprobs and not self.logprobs:
            warn("top_logprobs has no effect unless logprobs is true", "top_logprobs")
        return SamplingParams(
            **settings,
            json_schema={"type": "object"} if self.format == "json" else self.format,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def turn(
        self, llm: AsyncLLM, messages: list[Json], tools: Any = None
    ) -> tuple[list[int], ReplyFormat]:
        """A last message of the assistant's is continued, as Ollama's templates leave it open."""
        levels: dict[object, Effort] = {True: "medium", False: "none"}
        effort = levels[self.think] if isinstance(self.think, bool) else self.think
        last = messages[-1]
        return next_turn(
            llm.model.chat_template,
            messages,
            tools=tools,
            chat_template_kwargs=with_effort(None, llm, effort, "think"),
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
            is_constrained=self.format is not None,
        )


class OllamaChatRequest(OllamaTurn):
    messages: SkipValidation[list[Json] | None] = optional("With none, the model is only loaded.")
    tools: SkipValidation[list[Json] | None] = optional("Functions that the model may call.")

    grammar_fields = ("format", "tools")


class OllamaGenerateRequest(OllamaTurn):
    prompt: str | None = optional("With none, the model is only loaded.")
    system: str | None = optional("In place of the model's own system message.")
    suffix: str | None = optional(
        "The text after the answer, for a model that fills in the middle."
    )
    raw: bool | None = optional("Skip the chat template.")
    context: SkipValidation[list[int] | None] = optional("An earlier reply's, to go on from it.")
    images: SkipValidation[list[str] | None] = optional("Image files, each in base64.")

    neutral: ClassVar = OllamaTurn.neutral | {"template": (None,)}
    refused: ClassVar = {"template": "render it yourself, and set raw"}

    @classmethod
    def translated(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super().translated(data)
        if "".join(str(data.get("template")).split()) == "{{.Prompt}}":  # how editors ask for raw
            data |= {"template": None, "raw": True}
        return data


async def chat(body: OllamaChatRequest, exchange: Exchange) -> Json | Stream:
    """Write the next turn of a conversation, as Ollama's route does."""
    if not body.messages:
        return await _only_load(body, exchange) | {"message": {"role": "assistant", "content": ""}}
    return await _answer(body, exchange, _chat_request, _message)


async def generate(body: OllamaGenerateRequest, exchange: Exchange) -> Json | Stream:
    """Answer one prompt, as Ollama's route does."""
    if not (body.prompt or body.suffix or body.images):
        return await _only_load(body, exchange) | {"response": ""}

    context: list[int] = []

    def prepare(body: OllamaGenerateRequest, llm: AsyncLLM) -> Request:
        request = _prompt_request(body, llm)
        context[:] = request.tokens
        for span in reversed(request.spans):  # as in Ollama, a context holds no image
            del context[span.start : span.stop]
        return request

    def response(part: Part) -> Json:
        fields: Json = {"response": part.text} | _thinking(part)
        whole = part.completion if isinstance(part, Delta) else part
        if whole is not None and not (body.raw or body.suffix):
            fields["context"] = iter(context + whole.token_ids)
        return fields

    return await _answer(body, exchange, prepare, response)


async def _only_load(body: OllamaTurn, exchange: Exchange) -> Json:
    if is_unload := body.keep_seconds == 0:
        await exchange.models.unload(entry := await exchange.models.find(body.model))
    else:
        entry = (await body.served(exchange, None)).entry
    ending = {"done": True, "done_reason": "unload" if is_unload else "load"}
    return {"model": body.name_for(entry), "created_at": timestamp(), **ending}


def _chat_request(body: OllamaChatRequest, llm: AsyncLLM) -> Request:
    messages, params = as_messages(body.messages), body.params(llm)
    messages = messages if body.truncate is False else with_latest_images(messages)
    tokens, reply = body.turn(llm, messages, body.tools)
    if body.truncate is not False and len(tokens) > (most := _most_tokens(llm, params)):
        kept = shortened(messages, lambda some: len(body.turn(llm, some, body.tools)[0]), most)
        if len(kept) < len(messages):
            tokens, reply = body.turn(llm, kept, body.tools)
    return prompt_requests(llm.engine.context, [tokens], params, reply=reply)[0]


def _prompt_request(body: OllamaGenerateRequest, llm: AsyncLLM) -> Request:
    params, prompt, reply = body.params(llm), body.prompt or "", None
    if (body.raw or body.suffix) and body.images:
        raise InvalidRequest("images need the chat template; leave out raw and suffix", param="raw")
    if (body.raw or body.suffix) and (body.system or body.context):
        warn("system and context have no effect beside raw or suffix", "system")
    if body.suffix and not body.raw:
        infilling = infilling_of(llm.tokenizer)
        params = replace(params, stop_token_ids=infilling.ends)
        tokens = infilling.prompt(prompt, body.suffix, add_special=True)
    elif body.raw:
        if body.suffix:
            warn("suffix has no effect beside raw", "suffix")
        tokens = encode_prompt(llm.tokenizer, prompt)
    else:
        system = [{"role": "system", "content": body.system}] if body.system else []
        asked: Json = {"role": "user", "content": prompt}
        asked |= {"images": body.images} if body.images else {}
        tokens, reply = body.turn(llm, [*system, asked])
        if body.context:
            tokens = _after_context(body, llm, tokens, _most_tokens(llm, params))
    return prompt_requests(llm.engine.context, [tokens], params, reply=reply)[0]


def _after_context(
    body: OllamaGenerateRequest, llm: AsyncLLM, tokens: list[int], most: int
) -> list[int]:
    earlier = token_ids(body.context, llm.model.vocabulary, bad_param("context"))
    start = tokens[:1] if tokens[:1] == llm.tokenizer.encode("")[:1] else []  # a BOS
    earlier = earlier[len(start) :] if earlier[: len(start)] == start else earlier
    if body.truncate is not False and (excess := len(earlier) + len(tokens) - most) > 0:
        warn("the start of context is left out, as it does not fit", "context")
        earlier = earlier[excess:]
    return with_start(start + earlier, tokens, len(start))


def _most_tokens(llm: AsyncLLM, params: SamplingParams) -> int:
    """Of a prompt that can be shortened."""
    room = min(params.max_tokens or _ANSWER_ROOM, _ANSWER_ROOM, llm.max_model_len // 4)
    return llm.max_model_len - room


async def _answer(
    body: OllamaTurn,
    exchange: Exchange,
    prepare: Callable[[Any, AsyncLLM], Request],
    content: Callable[[Part], Json],
) -> Json | Stream:
    watch = Stopwatch()
    model = await body.served(exchange, GENERATE)
    watch.lap("load_duration")
    try:
        request = await exchange.compute(prepare, body, model.llm)
    except ContextLengthExceeded as error:
        error.args = (f"{error}; shorten it, or {MORE_ROOM}",)
        raise
    answers, tokenizer = model.answers([request]), model.llm.tokenizer
    name = body.name_for(model.entry)

    def reply(part: Part, whole: Completion | None) -> Json:
        fields = {"model": name, "created_at": timestamp(), **content(part), "done": bool(whole)}
        if part.logprobs:
            fields["logprobs"] = (_logprob(tokenizer, each) for each in part.logprobs)
        if whole is None:
            return fields
        watch.lap("eval_duration")
        counts = {
            "prompt_eval_count": len(whole.prompt_token_ids),
            "eval_count": len(whole.token_ids),
        }
        reason = "length" if finished(whole).finish_reason == "length" else "stop"
        return fields | {"done_reason": reason, **counts, **watch.durations()}

    async def lines() -> AsyncGenerator[str, None]:
        async for delta in answers:
            watch.lap("prompt_eval_duration")
            parts = [replace(delta, completion=None)] if _has_content(delta) else []
            if whole := delta.completion:  # some clients read nothing but totals from the last line
                parts.append(Delta(index=0, text="", token_ids=[], completion=whole))
            for part in parts:
                yield "".join(await encode(reply(part, part.completion))) + "\n"

    if body.stream is not False:
        return Stream(lines(), answers.cancel)
    with answers:
        async for _ in answers:
            watch.lap("prompt_eval_duration")
    [whole] = answers.completions()
    return reply(whole, whole)


def _has_content(delta: Delta) -> bool:
    return bool(delta.text or delta.reasoning or delta.tool_calls or delta.logprobs)


def _message(part: Part) -> Json:
    message: Json = {"role": "assistant", "content": part.text} | _thinking(part)
    if part.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "function": {
                    "index": call.index,
                    "name": call.name,
                    "arguments": json.loads(call.arguments),
                },
            }
            for call in part.tool_calls
        ]
    return {"message": message}


def _thinking(part: Part) -> Json:
    return {"thinking": part.reasoning} if part.reasoning else {}


def _logprob(tokenizer: Tokenizer, entry: Logprob) -> Json:
    def scored(token: int, logprob: float) -> Json:
        data = tokenizer.token_to_bytes(token, special=True)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    rivals = {"top_logprobs": [scored(*rival) for rival in entry.top]} if entry.top else {}
    return scored(entry.token_id, entry.logprob) | rivals


ROUTES = (
    Route(OLLAMA, "POST", "/api/chat", OllamaChatRequest, chat),
    Route(OLLAMA, "POST", "/api/generate", OllamaGenerateRequest, generate),
)
