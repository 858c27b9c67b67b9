"""The probability of each of a list of choices, as the next text after a prompt.

A choice's weight is the product of the model's own probabilities for its tokens, and the weights
are scaled to add up to 1. If one choice starts another, as 1 starts 10, those would not be separate
events, so then every weight also includes the probability that the answer ends there.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dunnock.engine.engine import Engine
from dunnock.engine.request import Request, longest_sequence
from dunnock.engine.results import End
from dunnock.engine.stream import ResultStream
from dunnock.errors import ContextLengthExceeded
from dunnock.formats.tensor import Floats
from dunnock.sampling.filters import require_finite
from dunnock.stopping import WAKE_SECONDS
from dunnock.text.tokenizer.tokenizer import Tokenizer, encode_within

Tokens = tuple[int, ...]
Steps = list[tuple[int, list[int]]]  # each is a choice, and the tokens that continue it from here


class Choices:
    """A tree of their tokens, so that a start which several share is scored once."""

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str]) -> None:
        self.tokens = [tuple(encode_within(tokenizer, text)) for text in texts]
        ends = sorted(tokenizer.end_tokens)
        overlap = any(later.startswith(text) for text, later in pairwise(sorted(texts)))
        self._steps: dict[Tokens, Steps] = {}  # by the tokens that lead there
        # Each branch takes one sequence. It has its last place, and the steps that are its own.
        self._branches: list[tuple[Tokens, list[Steps]]] = []
        for choice, tokens in sorted(enumerate(self.tokens), key=lambda each: -len(each[1])):
            following = [[token] for token in tokens] + [ends] * bool(overlap and ends)
            places = [tokens[:depth] for depth in range(len(following))]
            if new := [self._steps.setdefault(at, []) for at in places if at not in self._steps]:
                self._branches.append((places[-1], new))
            for place, allowed in zip(places, following, strict=True):
                self._steps[place].append((choice, allowed))

    def probabilities(self, engine: Engine, request: Request, before: list[int]) -> list[float]:
        """For an answer to `request` that has so far written the tokens `before`."""
        prompt = request.tokens + before
        length, limit = len(prompt) + max(map(len, self.tokens)), longest_sequence(engine.context)
        if length > limit:
            why = f"the prompt and the longest choice have {length} tokens; the limit is {limit}"
            raise ContextLengthExceeded(why)
        scorers = [_Scorer(len(prompt) + len(last), steps) for last, steps in self._branches]
        requests = [
            replace(request, tokens=[*prompt, *last], gatherer=scorer, gathers_logits=True)
            for (last, _), scorer in zip(self._branches, scorers, strict=True)
        ]
        with ResultStream(engine, requests) as stream:
            while not stream.is_done:
                if isinstance(end := stream.take(WAKE_SECONDS), End):
                    if error := stream.error_of(end):
                        raise error
                    stream.add()
        logprobs = np.zeros(len(self.tokens))
        for scorer in scorers:  # in a fixed order, so that the sums always round alike
            np.add.at(logprobs, scorer.choices, scorer.result())
        require_finite(logprobs.sum())
        return list(map(float, np.exp(logprobs - np.logaddexp.reduce(logprobs))))


class _Scorer:
    """A gatherer of each step's log-probability, from the last rows of logits of a sequence."""

    def __init__(self, length: int, steps: list[Steps]) -> None:
        self.positions: Sequence[int] = range(length - len(steps), length)
        self.choices = [choice for place in steps for choice, _ in place]
        self._steps = iter(steps)
        self._logprobs: list[float] = []

    def add(self, rows: Floats) -> None:
        with np.errstate(all="ignore"):  # logits that are not finite show in the result
            for logits in rows:
                shifted = logits - logits.max()
                total = np.log(np.exp(shifted).sum())
                steps = next(self._steps)
                self._logprobs += [np.logaddexp.reduce(shifted[ids]) - total for _, ids in steps]

    def result(self) -> Floats:
        return np.array(self._logprobs, np.float32)
