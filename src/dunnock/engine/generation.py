"""The job of continuing a prompt."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from dunnock.checks import shown, token_ids, whole
from dunnock.core.model import Model
from dunnock.core.sequences import Chunk
from dunnock.engine.job import Job
from dunnock.engine.request import BatchRequest, Ending, Priority, RequestState, age, enter
from dunnock.engine.results import Completion, Delta, Failure
from dunnock.engine.stats import StepReport
from dunnock.errors import ContextLengthExceeded, InvalidRequest
from dunnock.formats.tensor import Floats
from dunnock.sampling.logprobs import logprob_of
from dunnock.sampling.params import SamplingParams, resolve
from dunnock.sampling.prepared import Prepared, with_guide
from dunnock.sampling.sampler import Sampler
from dunnock.text.chat.reply import ReplyFormat, ReplyReader
from dunnock.text.tokenizer.stream import TextStream
from dunnock.text.tokenizer.tokenizer import encode_prompt

Listener = Callable[[Delta | Failure], None]


def checked(
    model: Model, limit: int, prompt: object, params: object
) -> tuple[list[int], SamplingParams]:
    """The prompt's ids and complete parameters, for a sequence of at most `limit` tokens."""
    if not model.generates:
        raise InvalidRequest(f"{model.name} does not generate text")
    params = checked_params(params)
    if isinstance(prompt, str):
        prompt = encode_prompt(model.tokenizer, prompt)
    tokens = token_ids(prompt, model.vocabulary, lambda why: InvalidRequest(why, param="prompt"))
    if not tokens:
        raise InvalidRequest("the prompt is empty", param="prompt")
    room = limit - len(tokens)
    if room < (0 if params.max_tokens == 0 else 1):
        raise ContextLengthExceeded(
            f"the prompt has {len(tokens)} tokens, but prompt and answer together "
            f"may have at most {limit}",
            param="prompt",
        )
    if params.min_tokens > room:
        raise ContextLengthExceeded(
            f"min_tokens is {params.min_tokens}, but a prompt of {len(tokens)} tokens leaves "
            f"room for {room} of {limit}",
            param="min_tokens",
        )
    most = room if params.max_tokens is None else min(room, params.max_tokens)
    params = replace(params, max_tokens=most)
    params = resolve(params, model.sampling_defaults, model.vocabulary)
    return tokens, with_guide(params, model.tokenizer)


def checked_params(params: object) -> SamplingParams:
    if params is not None and not isinstance(params, SamplingParams):
        raise InvalidRequest(f"params must be a SamplingParams, not {shown(params)}")
    return params or SamplingParams()


def checked_priority(priority: object) -> Priority:
    def refusal(why: str) -> Exception:
        return InvalidRequest(why, param="priority")

    return Priority(whole("priority", priority, int(min(Priority)), int(max(Priority)), refusal))


class Generation(Job):
    """One choice of one prompt. `tokens` and `params` come from `checked`.

    Tokens that a grammar forces join `tokens` together, and are computed like a piece of prompt.
    They join the answer at once, or as their logits arrive if it wants logprobs.
    """

    def __init__(
        self,
        model: Model,
        tokens: list[int],
        params: SamplingParams,
        priority: Priority,
        *,
        choice: int = 0,
        index: int = 0,
        listener: Listener | None = None,
    ) -> None:
        # Only the first choice scores the prompt, so that the others can share its pages.
        scores_prompt = params.prompt_logprobs is not None and choice == 0
        super().__init__(
            BatchRequest(
                priority=priority,
                prompt_tokens=tokens,
                logprobs=None if params.logprobs is None else [],
                prompt_logprobs=[None] if scores_prompt else None,
            )
        )
        self._params = params
        self._index = index
        self._listener = listener
        ends = model.tokenizer.end_tokens
        self._sampler = Sampler(params, prompt=tokens, end_tokens=ends, choice=choice)
        reply, guide = ReplyFormat(), None
        if isinstance(params, Prepared):
            reply, guide = params.reply, params.guide
        self._guide = guide and guide.copy()
        self._only_samples = not scores_prompt and params.logprobs is None and guide is None
        stop = (*params.stop, *reply.stop)
        self._text = TextStream(
            model.tokenizer, stop, tokens, min_tokens=params.min_tokens, shown=reply.shown
        )
        self._reader = ReplyReader(reply)
        self._is_cut = False  # the guide has moved past forced tokens that there is no room for
        self._last_token_at = 0.0
        self._delivered = self._mark()
        self._marks: list[tuple[int, ...]] = []  # from before each token that is not yet delivered

    @property
    def is_decoding(self) -> bool:
        return self.request.state is RequestState.DECODING and self.gap <= 1

    @property
    def room(self) -> int:
        return (self._params.max_tokens or 0) - len(self.request.generated_tokens)

    @property
    def _settled(self) -> int:
        """How many of `tokens` are in the prompt or have joined the answer."""
        return len(self.request.prompt_tokens) + len(self.request.generated_tokens)

    def reusable(self) -> int:
        scores = self.request.prompt_logprobs
        if scores is not None and len(scores) < len(self.request.prompt_tokens):
            return len(scores) - 1  # a token's score comes from the logits of the one before
        return self._settled - 1

    def chunk(self, seq_id: int, most: int, rows: int) -> Chunk:
        start, first = self.computed, self.reusable()
        stop = min(start + most, len(self.tokens), max(start, first) + rows)
        wanted = stop if self._params.max_tokens else min(stop, len(self.tokens) - 1)
        outputs = range(max(first - start, 0), wanted - start)
        top = self._sampler.top if self._only_samples else 0
        return Chunk(seq_id, start, self.tokens[start:stop], outputs, remember=True, top=top)

    def advance(self, chunk: Chunk, results: Floats, report: StepReport) -> Ending | None:
        if (scores := self.request.prompt_logprobs) is not None:
            top = self._params.prompt_logprobs or 0
            following = self.request.prompt_tokens[len(scores) : len(scores) + len(results)]
            scores += [logprob_of(results[i], token, top) for i, token in enumerate(following)]
        if self._settled < len(self.tokens):
            for logits in results[: len(self.tokens) - self._settled]:
                if ending := self._add(self.tokens[self._settled], logits, report):
                    return ending
        if self.gap:
            return None
        if not self._params.max_tokens:
            return "length"
        return self._extend(results[-1], report)

    def finish(self, ending: Ending, error: str | None = None) -> None:
        self._reader.push(self._text.flush(), last=True)
        self.request.text = "".join(self._reader.text)
        if ending == "stop" and self._reader.calls:
            ending = "tool_calls"
        super().finish(ending, error)

    def deliver(self) -> None:
        request, reader, ending = self.request, self._reader, self.request.finish_reason
        if self._listener is None or (ending is None and not self._marks):
            return
        if ending == "error":
            self._listener(Failure(self._index, request.error or ""))
            return
        completion = ending and Completion(
            text=request.text,
            token_ids=request.generated_tokens,
            finish_reason=ending,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs,
            prompt_token_ids=request.prompt_tokens,
            cached_tokens=request.cached_tokens,
            reasoning="".join(reader.reasoning) or None,
            tool_calls=reader.calls,
        )
        # One delta a token, however many the step added: drafts must not change a stream's shape.
        marks, self._marks = [self._delivered, *self._marks[1:], self._mark()], []
        self._delivered = marks[-1]
        for before, after in pairwise(marks):
            tokens, texts, thoughts, calls = map(slice, before, after)
            delta = Delta(
                index=self._index,
                text="".join(reader.text[texts]),
                reasoning="".join(reader.reasoning[thoughts]),
                tool_calls=tuple(reader.calls[calls]),
                token_ids=request.generated_tokens[tokens],
                logprobs=None if request.logprobs is None else request.logprobs[tokens],
                prompt_logprobs=None if tokens.start else request.prompt_logprobs,
                completion=completion if after is marks[-1] else None,
            )
            self._listener(delta)

    def _mark(self) -> tuple[int, ...]:
        """How far the answer has got, in tokens, and in parts of text, reasoning and calls."""
        tokens, reader = self.request.generated_tokens, self._reader
        return len(tokens), len(reader.text), len(reader.reasoning), len(reader.calls)

    def _extend(self, logits: Floats, report: StepReport) -> Ending | None:
        """Sample a token, and add it with those that it forces."""
        token = self._sample(logits)
        forced = [] if self._guide is None else self._guide.accept(token)
        self.tokens.append(token)
        room = self.room - 1
        self.tokens += forced[:room]
        self._is_cut = len(forced) > room
        ending = self._add(token, logits, report)
        while not ending and self.request.logprobs is None and self._settled < len(self.tokens):
            ending = self._add(self.tokens[self._settled], logits, report)
        return ending

    def _sample(self, logits: Floats) -> int:
        if self._guide is None:
            return self._sampler.sample(logits)
        # In free text a mask costs the most, and hardly ever matters.
        if self._reader.is_free and not self._params.ignore_eos:
            token = self._sampler.sample(logits)
            if self._guide.allows(token):
                return token
        return self._sampler.sample(logits, self._guide.allowed())

    def _add(self, token: int, logits: Floats, report: StepReport) -> Ending | None:
        """Move the next of `tokens` into the answer. Only its logprob reads `logits`."""
        request = self.request
        if self._listener is not None:
            self._marks.append(self._mark())
        if request.logprobs is not None:
            request.logprobs.append(logprob_of(logits, token, self._params.logprobs or 0))
        self._sampler.accept(token)
        request.generated_tokens.append(token)
        enter(request, RequestState.DECODING)

        now = time.perf_counter()
        if request.time_to_first_token is None:
            request.time_to_first_token = age(request)
            report.first_token_waits.append(request.time_to_first_token)
        else:
            report.token_gaps.append(now - self._last_token_at)
        self._last_token_at = now

        if self._sampler.ends(token):
            return "stop"
        self._reader.push(self._text.push(token))
        if self._text.stopped or self._reader.is_done:
            return "stop"
        is_level = self._settled == len(self.tokens) and not self._is_cut
        if self._guide is not None and is_level and self._guide.is_complete:
            return "stop"
        return "length" if len(request.generated_tokens) == self._params.max_tokens else None
