"""`/v1/completions`"""

import codecs
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from pydantic import Field, SkipValidation

from dunnock.checks import token_ids
from dunnock.engine.request import Request, prompt_requests, truncated
from dunnock.engine.results import Completion, Delta
from dunnock.engine.stream import ResultStream
from dunnock.errors import InvalidRequest
from dunnock.llm.asynchronous import AsyncLLM
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.logprobs import Logprob
from dunnock.sampling.params import SamplingParams
from dunnock.server.body import optional
from dunnock.server.encoding import Json, to_json
from dunnock.server.openai import generating
from dunnock.server.openai.dialect import OPENAI, envelope
from dunnock.server.openai.generating import GenerationRequest, TopCount
from dunnock.server.openai.logprobs import TextLogprobs, prompt_logprobs
from dunnock.server.route import Exchange, Route, Stream
from dunnock.stopping import heed_stop
from dunnock.text.infilling import Infilling, infilling_of
from dunnock.text.tokenizer.tokenizer import Tokenizer, encode_prompt
from dunnock.warning import warn

MAX_ANSWERS = 2048
_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionRequest(GenerationRequest):
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]] = Field(
        description="Text or token ids, or a list of either."
    )
    max_tokens: int | None = Field(
        _DEFAULT_MAX_TOKENS, description="The longest answer. With null, it runs to its end."
    )
    echo: bool | None = optional("Put the prompt before each answer.")
    logprobs: TopCount | None = optional("Score tokens, with this many rivals each.")
    best_of: int | None = optional("More than `n` is ignored, with a warning.")
    suffix: str | None = optional(
        "The text after the answer, for a model that fills in the middle."
    )
    add_special_tokens: bool | None = optional("If false, no BOS is added to a text.")


@dataclass(frozen=True)
class _Prompt:
    tokens: list[int]
    text: str  # empty unless the reply needs it


async def completions(body: CompletionRequest, exchange: Exchange) -> Json | Stream:
    """Continue one prompt or several, as OpenAI's route does."""
    model = await exchange.model(body.model, GENERATE)
    with generating.naming(body.own_names):
        prompts, prepared = await exchange.compute(_prepare, body, model.llm)
    choices, params = _TextChoices(body, model.llm.tokenizer, prompts), prepared[0].params
    answers = model.answers(prepared)
    head = envelope(f"cmpl-{exchange.id}", "text_completion", model.name)
    if body.stream:
        scored = params.prompt_logprobs is not None
        deltas = _with_prompt_scores(answers, params.n) if scored else answers
        return Stream(generating.chunks(body, head, deltas, choices.of_delta), answers.cancel)
    results = await generating.whole_answers(answers)
    return head | {
        "choices": choices.of_completions(results),
        "usage": generating.usage(results, params.n),
    }


def _prepare(body: CompletionRequest, llm: AsyncLLM) -> tuple[list[_Prompt], list[Request]]:
    most = body.max_tokens
    if "max_tokens" not in body.model_fields_set:
        most = max(_DEFAULT_MAX_TOKENS, body.min_tokens or 0)
    tops = (body.prompt_logprobs, body.logprobs if body.echo else None)
    top = max((count for count in tops if count is not None), default=None)
    params = body.params(max_tokens=most, prompt_logprobs=top)
    if body.best_of not in (None, 1, params.n):
        warn("best_of is not supported, and has no effect", "best_of")
    infilling = infilling_of(llm.tokenizer) if body.suffix else None
    if infilling:
        params = replace(params, stop_token_ids=[*params.stop_token_ids, *infilling.ends])

    given: object = body.prompt
    listed = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
    if (count := len(listed) * params.n) > MAX_ANSWERS:
        why = f"the prompts and n make {count} answers; the limit is {MAX_ANSWERS}"
        raise InvalidRequest(why, param="prompt")
    prompts = [_prompt(each, body, params, llm, infilling) for each in listed]
    if body.echo or top is not None:
        tokens = params.n * sum(len(prompt.tokens) for prompt in prompts)
        generating.check_echo_size(tokens, top, "echo" if body.echo else "prompt_logprobs")
    ids = [prompt.tokens for prompt in prompts]
    requests = prompt_requests(llm.engine.context, ids, params, body.priority or 0)
    return prompts, [body.showing_special(request, llm.tokenizer) for request in requests]


def _prompt(
    given: object,
    body: CompletionRequest,
    params: SamplingParams,
    llm: AsyncLLM,
    infilling: Infilling | None,
) -> _Prompt:
    def refusal(why: str) -> Exception:
        return InvalidRequest(why, param="prompt")

    heed_stop()
    if infilling and body.suffix:
        if not isinstance(given, str) or body.echo or body.truncate_prompt_tokens:
            why = "suffix needs a prompt of text, and neither echo nor truncate_prompt_tokens"
            raise InvalidRequest(why, param="suffix")
        whole = infilling.prompt(given, body.suffix, body.add_special_tokens is not False)
    elif given in ("", []):
        raise refusal("the prompt is empty")
    elif isinstance(given, str) and body.add_special_tokens is False:
        whole = llm.tokenizer.encode(given, add_special=False)
    elif isinstance(given, str):
        whole = encode_prompt(llm.tokenizer, given)
    elif isinstance(given, list):
        whole = token_ids(given, llm.model.vocabulary, refusal)
    else:
        raise refusal("prompt must be text or token ids, or a list of either")
    tokens = truncated(whole, body.kept_tokens(params, llm), llm.tokenizer)
    if isinstance(given, str) and tokens is whole:
        return _Prompt(tokens, given)
    fits = len(tokens) <= llm.max_model_len  # a longer prompt is about to be refused
    is_needed = fits and (body.echo or body.logprobs is not None)
    return _Prompt(tokens, _text_of(llm.tokenizer, tokens) if is_needed else "")


def _text_of(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """A character that the last tokens leave unfinished belongs to the answer."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(b"".join(map(tokenizer.token_to_bytes, tokens[-3:])))
    text = tokenizer.decode(tokens, special=True)
    return text.removesuffix("\ufffd") if decoder.getstate()[0] else text


async def _with_prompt_scores(answers: ResultStream, n: int) -> AsyncIterator[Delta]:
    """Only a prompt's first choice has its logprobs, so the others wait until that one begins."""
    scores: dict[int, list[Logprob | None]] = {}
    held: dict[int, list[Delta]] = {}
    async for delta in answers:
        prompt = delta.index // n
        held.setdefault(prompt, []).append(delta)
        if delta.prompt_logprobs is not None:
            scores[prompt] = delta.prompt_logprobs
        if prompt in scores:
            for each in held.pop(prompt):
                yield replace(each, prompt_logprobs=scores[prompt])


class _TextChoices:
    """The choices of one reply, whole or a delta at a time."""

    def __init__(
        self, body: CompletionRequest, tokenizer: Tokenizer, prompts: list[_Prompt]
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._is_plain = not body.echo and body.logprobs is None
        self._begun: dict[int, TextLogprobs] = {}

    def of_delta(self, delta: Delta) -> str | Json:
        if self._is_plain and delta.completion is None:
            return (
                f'{{"index":{delta.index},"text":{to_json(delta.text)},'
                '"logprobs":null,"finish_reason":null}'
            )
        return self._choice(delta.index, delta)

    def of_completions(self, completions: list[Completion]) -> Iterator[Json]:
        for index, completion in enumerate(completions):
            choice = self._choice(index, completion)
            if (top := self._body.prompt_logprobs) is not None:
                scores = completion.prompt_logprobs or []
                choice["prompt_logprobs"] = prompt_logprobs(self._tokenizer, scores, top)
            yield choice

    def _choice(self, index: int, part: Delta | Completion) -> Json:
        body = self._body
        prompt = self._prompts[index // (body.n or 1)]
        echoes = body.echo and index not in self._begun
        if index not in self._begun:
            self._begun[index] = TextLogprobs(self._tokenizer, body.logprobs or 0, prompt.text)
        logprobs = None
        if part.logprobs is not None:
            logprobs = self._begun[index].of_answer(part.logprobs)
            if echoes:
                before = self._begun[index].of_prompt(prompt.tokens, part.prompt_logprobs or [])
                logprobs = {key: chain(before[key], column) for key, column in logprobs.items()}
        return {
            "index": index,
            "text": prompt.text + part.text if echoes else part.text,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
        }


ROUTES = (Route(OPENAI, "POST", "/v1/completions", CompletionRequest, completions),)
