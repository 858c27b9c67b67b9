"""What drafting by a model and by a head share: greedy rounds, and learning what they are worth."""

import statistics
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from dunnock.core.sequences import MOST_DRAFTS, Chunk, Rows
from dunnock.engine.job import Job

TOP = 8  # the likeliest token's share of so many is the confidence in it
_FIRST_CHANCE = 0.8
_LEARNING_RATE = 0.05
# Nothing is learned while nothing is drafted, so estimates then drift back until it is tried again.
_FORGETTING_RATE = 0.003
_USUAL_ANSWER = 256  # tokens

# Gives a row of logits for each job, and is sent the next token of each job that goes on.
Rounds = Generator[Mapping[Job, Rows], Mapping[Job, int], None]
# From a step's drafts so far, and those of one more round: what that round costs, in tokens.
Price = Callable[[int, int], float]


@dataclass(slots=True)
class _Record:
    chance: float  # the running mean of being right
    length: int = 0  # of the job, when the guess was made
    guess: list[int] = field(default_factory=list)


class NetworkDrafter(ABC):
    """Implements `Drafter`."""

    def __init__(self, vocabulary: int) -> None:
        self.seconds = 0.0
        self._token_seconds = 0.0  # for each further token of a pass
        self._vocabulary = vocabulary
        self._records: WeakKeyDictionary[Job, _Record] = WeakKeyDictionary()
        self._marks = deque([_FIRST_CHANCE] * 8, maxlen=256)  # a new job starts from their mean
        self._confidences = deque([_FIRST_CHANCE], maxlen=64)  # in the latest guesses of all jobs
        self._timings: deque[float] = deque(maxlen=9)

    @abstractmethod
    def reach(self, job: Job) -> int:
        """The most tokens that it could draft now."""

    @abstractmethod
    def _unread(self, job: Job) -> int:
        """About how many of the job's tokens it must read before it can draft."""

    @abstractmethod
    def _rounds(self, counts: Mapping[Job, int]) -> Rounds:
        """The first round also reads the tokens that the jobs have gained."""

    def chances(self, job: Job) -> list[float]:
        if (record := self._records.get(job)) is None:
            record = self._records[job] = _Record(statistics.fmean(self._marks))
        for token, guessed in zip(job.tokens[record.length :], record.guess, strict=False):
            record.chance += _LEARNING_RATE * ((token == guessed) - record.chance)
            self._marks.append(token == guessed)
            if token != guessed:
                break
        if not record.guess:
            record.chance += _FORGETTING_RATE * (_FIRST_CHANCE - record.chance)
            self.seconds *= 1 - _FORGETTING_RATE
            self._token_seconds *= 1 - _FORGETTING_RATE
        record.length, record.guess = len(job.tokens), []
        return [record.chance] * min(MOST_DRAFTS, self.reach(job))

    def backlog_seconds(self, job: Job) -> float:
        """What catching up with a job would take, spread over the steps that it may have left."""
        tokens = min(job.room, max(_USUAL_ANSWER, len(job.status.generated_tokens)))
        return self._unread(job) * self._token_seconds / (tokens / 2)

    def draft(
        self, counts: Mapping[Job, int], price: Price = lambda drafts, more: 0
    ) -> Mapping[Job, Sequence[int]]:
        """After the first round, only those jobs go on whose next tokens are worth their price."""
        chances = dict.fromkeys(counts, 1.0)  # that all of a job's guess so far is right
        rounds, drafts = self._rounds(counts), 0
        results = next(rounds)
        while True:
            hopes = {}
            for job, rows in results.items():
                record, (token, confidence) = self._records[job], _likeliest(rows)
                record.guess.append(token % self._vocabulary)  # either may be padded
                self._confidences.append(confidence)
                usual = statistics.fmean(self._confidences)
                chances[job] *= min(1, record.chance * confidence / usual)
                if len(record.guess) < counts[job]:
                    hopes[job] = chances[job] * record.chance
            drafts += len(results)
            jobs = sorted(hopes, key=hopes.__getitem__, reverse=True)
            gains = accumulate(map(hopes.__getitem__, jobs))
            profits = [0, *(gain - price(drafts, more) for more, gain in enumerate(gains, 1))]
            if not (going_on := jobs[: profits.index(max(profits))]):
                return {job: self._records[job].guess for job in counts}
            results = rounds.send({job: self._records[job].guess[-1] for job in going_on})

    @contextmanager
    def _timed(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Time a forward pass, as a usual round or as one that catches up."""
        started = time.perf_counter()
        yield
        seconds, lengths = time.perf_counter() - started, [len(each.tokens) for each in chunks]
        if max(lengths) <= 2:
            self._timings.append(seconds)
            self.seconds = statistics.median_low(self._timings)
        elif sum(lengths) > MOST_DRAFTS:
            self._token_seconds = max(0, seconds - self.seconds) / sum(lengths)


def _likeliest(rows: Rows) -> tuple[int, float]:
    logits = rows.values[0]
    place = int(logits.argmax())
    best = logits if len(logits) <= TOP else np.partition(logits, -TOP)[-TOP:]
    with np.errstate(all="ignore"):
        confidence = float(1 / np.exp(best - logits[place]).sum())
    token = place if rows.ids is None else int(rows.ids[0, place])
    return token, confidence if confidence > 0 else 1 / TOP  # it may not be a number
