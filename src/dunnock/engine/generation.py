"""The job of continuing a prompt."""

import time
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from dunnock.core.loaded import LoadedModel
from dunnock.core.sequences import Chunk, Rows
from dunnock.core.spans import chunk_stop
from dunnock.engine.job import Job, Listener
from dunnock.engine.request import Request
from dunnock.engine.results import Completion, Delta, Ending
from dunnock.engine.stats import StepReport
from dunnock.engine.status import RequestState, age, enter
from dunnock.formats.tensor import Floats
from dunnock.sampling.logprobs import logprob_of
from dunnock.sampling.sampler import Sampler
from dunnock.text.chat.harmony_reply import HarmonyReader
from dunnock.text.chat.reply import ReplyFormat, ReplyReader
from dunnock.text.tokenizer.stream import TextStream
from dunnock.text.tools.calls import joined

if TYPE_CHECKING:
    from dunnock.sampling.matcher import GrammarMatcher

_SLOW_SECONDS = 0.01  # for a grammar to let one token through; a usual one takes a tenth of this
_DECAY = 0.8

# For each compiled grammar, the most that a recent token took. It is shared by every answer under
# that grammar, so that one of many choices is enough to show that all of them are slow.
_token_seconds: "WeakKeyDictionary[GrammarMatcher, float]" = WeakKeyDictionary()


class Generation(Job):
    """One of a request's choices.

    Tokens that a grammar forces join `tokens` together, and are computed like a piece of prompt.
    They join the answer at once, or as their logits arrive if it wants logprobs.
    """

    is_streamed = True  # once any thread clears this, one last delta has all the rest

    def __init__(
        self,
        model: LoadedModel,
        request: Request,
        choice: int,
        index: int = 0,
        listener: Listener | None = None,
    ) -> None:
        super().__init__(request, index, listener)
        params, reply = request.params, request.reply or ReplyFormat()
        # Only the first choice scores the prompt, so that the others can share its pages.
        scores_prompt = params.prompt_logprobs is not None and choice == 0
        self.status.logprobs = None if params.logprobs is None else []
        self.status.prompt_logprobs = [None] if scores_prompt else None
        self._only_samples = not (scores_prompt or params.logprobs is not None or request.grammar)
        self._sampler = Sampler(
            params,
            prompt=request.tokens,
            end_tokens=model.tokenizer.end_tokens,
            choice=request.first_choice + choice,
        )
        stop = (*params.stop, *reply.stop)
        self._text = TextStream(
            model.tokenizer, stop, request.tokens, min_tokens=params.min_tokens, shown=reply.shown
        )
        self._reader = HarmonyReader(reply) if reply.harmony else ReplyReader(reply)
        self._is_cut = False  # the matcher has moved past forced tokens that there is no room for
        self._last_token_at = 0.0
        self._delivered = self._mark()
        self._marks: list[tuple[int, ...]] = []  # from before each token that is not yet delivered

    @property
    def is_slow(self) -> bool:
        grammar = self.request.grammar
        return grammar is not None and _token_seconds.get(grammar, 0) > _SLOW_SECONDS

    @cached_property
    def _matcher(self) -> "GrammarMatcher | None":
        return self.request.grammar and self.request.grammar.copy()

    @property
    def _settled(self) -> int:
        """How many of `tokens` are in the prompt or have joined the answer."""
        return len(self.request.tokens) + len(self.status.generated_tokens)

    def reusable(self) -> int:
        scores = self.status.prompt_logprobs
        if scores is not None and len(scores) < len(self.request.tokens):
            return len(scores) - 1  # a token's score comes from the logits of the one before
        return self._settled - 1

    def chunk(self, seq_id: int, most: int, rows: int) -> Chunk:
        start, first = self.computed, self.reusable()
        stop = min(start + most, len(self.tokens), max(start, first) + rows)
        if spans := self.request.spans:
            stop = chunk_stop(spans, start, stop)
        wanted = stop if self.request.max_tokens else min(stop, len(self.tokens) - 1)
        outputs = range(max(first - start, 0), wanted - start)
        top = self._sampler.top if self._only_samples else 0
        tokens, adapter = self.tokens[start:stop], self.request.adapter
        return Chunk(
            seq_id, start, tokens, outputs, remember=True, top=top, spans=spans, adapter=adapter
        )

    def advance(self, chunk: Chunk, rows: Rows, report: StepReport) -> Ending | None:
        if (scores := self.status.prompt_logprobs) is not None:
            top = self.request.params.prompt_logprobs or 0
            following = self.request.tokens[len(scores) : len(scores) + len(rows.values)]
            scores += [logprob_of(rows.values[i], token, top) for i, token in enumerate(following)]
        if self._settled < len(self.tokens):
            for logits in rows.values[: len(self.tokens) - self._settled]:
                if ending := self._add(self.tokens[self._settled], logits, report):
                    return ending
        if self.uncomputed:
            return None
        if not self.request.max_tokens:
            return "length"
        return self._extend(rows, report)

    def finish(self, ending: Ending, error: str | None = None) -> None:
        # With one of its format's own stop strings, the model has chosen to end its turn.
        own = self.request.reply.stop if self.request.reply else ()
        is_cut = ending != "stop" or (self._text.stopped and self._text.stop_string not in own)
        self._reader.end(self._text, is_cut=is_cut)
        self.status.text = "".join(self._reader.text)
        self.status.stop_string = self._text.stop_string or None
        if ending == "stop" and self._reader.calls:
            ending = "tool_calls"
        super().finish(ending, error)

    def deliver(self) -> None:
        status, reader, ending = self.status, self._reader, self.status.finish_reason
        if ending == "error":
            super().deliver()
            return
        if self.listener is None or (ending is None and not self._marks):
            return
        completion = ending and Completion(
            text=status.text,
            token_ids=status.generated_tokens,
            finish_reason=ending,
            logprobs=status.logprobs,
            prompt_logprobs=status.prompt_logprobs,
            prompt_token_ids=status.prompt_tokens,
            cached_tokens=status.cached_tokens,
            reasoning="".join(reader.reasoning) or None,
            tool_calls=reader.calls,
        )
        # One delta a token, however many the step added: drafts must not change a stream's shape.
        marks, self._marks = [self._delivered, *self._marks[1:], self._mark()], []
        self._delivered = marks[-1]
        for before, after in pairwise(marks):
            tokens, texts, thoughts, calls, parts = map(slice, before, after)
            delta = Delta(
                index=self.index,
                text="".join(reader.text[texts]),
                reasoning="".join(reader.reasoning[thoughts]),
                tool_calls=tuple(reader.calls[calls]),
                call_parts=joined(reader.call_parts[parts]),
                token_ids=status.generated_tokens[tokens],
                logprobs=None if status.logprobs is None else status.logprobs[tokens],
                prompt_logprobs=None if tokens.start else status.prompt_logprobs,
                completion=completion if after is marks[-1] else None,
            )
            self.listener(delta)

    def _mark(self) -> tuple[int, ...]:
        """How far the answer has got, in tokens, and in parts of text, reasoning and calls."""
        reader = self._reader
        parts = len(reader.text), len(reader.reasoning), len(reader.calls), len(reader.call_parts)
        return len(self.status.generated_tokens), *parts

    def _extend(self, rows: Rows, report: StepReport) -> Ending | None:
        """Sample a token from the last row, and add it with those that it forces."""
        token, forced = self._sample(logits := rows.values[-1])
        if rows.ids is not None:
            token = int(rows.ids[-1, token])
        room = self.room - 1
        self.tokens += [token, *forced[:room]]
        self._is_cut = len(forced) > room
        ending = self._add(token, logits, report)
        while not ending and self.status.logprobs is None and self._settled < len(self.tokens):
            ending = self._add(self.tokens[self._settled], logits, report)
        return ending

    def _sample(self, logits: Floats) -> tuple[int, list[int]]:
        """The next token, and those that the grammar forces after it."""
        if (grammar := self.request.grammar) is None:
            return self._sampler.sample(logits), []
        started, matcher = time.perf_counter(), self._matcher
        assert matcher is not None
        try:
            # In free text a mask costs the most and hardly ever matters, so try without one.
            is_free = self._reader.is_free and not self.request.params.ignore_eos
            if not (is_free and matcher.allows(token := self._sampler.sample(logits))):
                token = self._sampler.sample(logits, matcher.allowed())
            return token, matcher.accept(token)
        finally:
            earlier = _DECAY * _token_seconds.get(grammar, 0)
            _token_seconds[grammar] = max(time.perf_counter() - started, earlier)

    def _add(self, token: int, logits: Floats, report: StepReport) -> Ending | None:
        """Move the next of `tokens` into the answer. Only its logprob reads `logits`."""
        status = self.status
        if self.listener is not None and self.is_streamed:
            self._marks.append(self._mark())
        if status.logprobs is not None:
            status.logprobs.append(logprob_of(logits, token, self.request.params.logprobs or 0))
        self._sampler.accept(token)
        status.generated_tokens.append(token)
        enter(status, RequestState.DECODING)

        now = time.perf_counter()
        if status.time_to_first_token is None:
            status.time_to_first_token = age(status)
            report.first_token_waits.append(status.time_to_first_token)
        else:
            report.token_gaps.append(now - self._last_token_at)
        self._last_token_at = now

        if self._sampler.ends(token):
            return "stop"
        self._reader.read(token, self._text)
        if self._text.stopped or self._reader.is_done:
            return "stop"
        has_all_forced = self._settled == len(self.tokens) and not self._is_cut
        if self._matcher is not None and has_all_forced and self._matcher.is_complete:
            return "stop"
        return None if self.room else "length"
