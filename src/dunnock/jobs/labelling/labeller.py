"""Answers for any number of prompts, in order and in bounded memory."""

import json
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from dunnock.engine.request import Request, chat_request
from dunnock.engine.results import Completion
from dunnock.engine.stream import ResultStream
from dunnock.errors import InferenceError, InvalidRequest
from dunnock.jobs.labelling.choices import Choices
from dunnock.jobs.labelling.columns import Answer
from dunnock.jobs.lines import Row
from dunnock.llm.adapting import require_at_most_one, use_by_default
from dunnock.llm.blocking import LLM
from dunnock.pooling.recipe import GENERATE
from dunnock.sampling.params import SamplingParams
from dunnock.stopping import WAKE_SECONDS, deferring_signals

# Without a limit, one row on which the model repeats itself would run until the context is full.
MAX_TOKENS, MAX_TOKENS_WITH_REASONING = 1024, 8192
_AHEAD_ROWS, _AHEAD_CHARACTERS = 512, 1 << 24  # past the oldest row that has no answer yet


@dataclass(frozen=True)
class Question:
    """All that is asked of each row, besides its prompt."""

    params: SamplingParams
    system: str | None
    turn: Mapping[str, Any]  # options of `LLM.chat`


class Labeller:
    """One model, and a thread for each row that is being answered. `options` are `LLM`'s."""

    def __init__(self, model: str, question: Question, options: Mapping[str, Any]) -> None:
        require_at_most_one(options.get("adapters") or {})
        self._llm = llm = LLM(model, **options)
        self._question, self._params = question, _greedy_by_default(question.params)
        self._threads = ThreadPoolExecutor(2 * llm.engine.batcher.policy.max_running)
        self._texts = list(dict.fromkeys(question.params.choices or ()))
        self._choices = lru_cache(16)(self._choices_after)
        try:
            llm.pooler.recipe.require(GENERATE, llm.pooler.name)
            use_by_default(llm.engine.context, llm.adapters)
            reply = self._request("?").reply  # what is wrong for every row is refused here
        except BaseException:
            self.close()
            raise
        self._may_reason = bool(reply and (reply.thinking or reply.harmony))
        self._takes_likeliest = _leaves_logits_alone(self._params)
        if self._params.max_tokens is None:
            most = MAX_TOKENS_WITH_REASONING if self._may_reason else MAX_TOKENS
            self._params = replace(self._params, max_tokens=max(most, self._params.min_tokens))
        template = llm.model.chat_template.source(has_tools=False)
        self.identity = [llm.model.identity.hex(), template]
        self.identity += [adapter.digest.hex() for adapter in llm.adapters.values()]

    def answers(self, rows: Iterable[Row]) -> Generator[Answer, None, None]:
        """One for each row. A row's `line` keys its random draws. It raises if the engine dies."""
        running: deque[tuple[Future[Answer], int]] = deque()
        waiting, characters = iter(rows), 0
        while True:
            while len(running) < _AHEAD_ROWS and characters < _AHEAD_CHARACTERS:
                if (row := next(waiting, None)) is None:
                    break
                with deferring_signals():  # an exception in there could leave a lock held
                    running.append((self._threads.submit(self._answer, row), len(row.text)))
                characters += len(row.text)
            if not running:
                return
            with deferring_signals():
                done = [each.result() for each in wait([running[0][0]], WAKE_SECONDS).done]
            if done:
                characters -= running.popleft()[1]
                yield done[0]

    def close(self) -> None:
        with deferring_signals():
            self._threads.shutdown(wait=False, cancel_futures=True)
            self._llm.close()
            self._threads.shutdown()

    def _request(self, prompt: str) -> Request:
        system, messages = self._question.system, [{"role": "user", "content": prompt}]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        return chat_request(self._llm.engine.context, messages, self._params, **self._question.turn)

    def _answer(self, row: Row) -> Answer:
        if row.error or not row.text.strip():
            return Answer(error=row.error or "the prompt is empty")
        try:
            request = replace(self._request(row.text), first_choice=row.line)
            if self._texts and self._takes_likeliest and not self._may_reason:
                return self._choose(request, None)
            completion = self._generate(request)
            return self._choose(request, completion) if self._texts else self._checked(completion)
        except (InvalidRequest, InferenceError) as error:
            return Answer(error=str(error))

    def _generate(self, request: Request) -> Completion:
        with ResultStream(self._llm.engine, [request]) as stream:
            stream.skip_deltas()
            for _ in stream:
                pass
        [completion] = stream.completions()
        if completion.finish_reason == "length":
            raise self._cut_off(len(completion.token_ids), completion.text)
        return completion

    def _cut_off(self, tokens: int, text: str = "") -> InferenceError:
        is_own = tokens == self._params.max_tokens
        cause = "raise --max-tokens" if is_own else "the context is full"
        start = f"; it began: {text}" if text else ""
        return InferenceError(f"the answer was cut off at {tokens} tokens ({cause}){start}")

    def _checked(self, completion: Completion) -> Answer:
        text = completion.text
        if self._params.json_schema is not None:
            try:
                json.dumps(json.loads(text), allow_nan=False)  # a number may be past any float
            except (ValueError, RecursionError):
                return Answer(error=f"the answer cannot be read as JSON: {text}")
        return Answer(text if self._params.constraint else text.strip())

    def _choose(self, request: Request, completion: Completion | None) -> Answer:
        """The choices are scored where the answer starts, so after any reasoning."""
        if completion is not None and completion.text not in self._texts:
            return Answer(error=f"the answer stopped before it was a choice: {completion.text}")
        before, lead = ([], "") if completion is None else self._before_text(completion)
        choices = self._choices(lead)
        shares = choices.probabilities(self._llm.engine, request, before)
        best = shares.index(max(shares))
        if completion is not None and not self._takes_likeliest:
            best = self._texts.index(completion.text)
        elif len(before) + len(choices.tokens[best]) > request.max_tokens:
            raise self._cut_off(request.max_tokens)
        return Answer(self._texts[best], round(shares[best], 6))

    def _before_text(self, completion: Completion) -> tuple[list[int], str]:
        """The tokens before the answer's text, and what its first token has before that text."""
        tokenizer, tokens, spelled = self._llm.tokenizer, list(completion.token_ids), b""
        if tokens and tokens[-1] in {*tokenizer.end_tokens, *self._params.stop_token_ids}:
            tokens.pop()
        text = completion.text.encode()
        while tokens and text not in spelled:
            spelled = tokenizer.token_to_bytes(tokens.pop()) + spelled
        return tokens, spelled[: max(spelled.rfind(text), 0)].decode(errors="ignore")

    def _choices_after(self, lead: str) -> Choices:
        return Choices(self._llm.tokenizer, [lead + text for text in self._texts])


def _greedy_by_default(params: SamplingParams) -> SamplingParams:
    """A table's answers are repeatable, unless a setting asks for sampling."""
    asked = (params.temperature, params.top_k, params.top_p, params.min_p)
    return replace(params, temperature=0) if asked == (None,) * len(asked) else params


def _leaves_logits_alone(params: SamplingParams) -> bool:
    """Whether nothing is asked for that only picking token after token could honour."""
    penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
    ends = params.stop, params.stop_token_ids, params.min_tokens, params.ignore_eos
    return params.temperature == 0 and not any((*penalties, *ends, params.logit_bias))
