"""Drafts from a smaller model with the same vocabulary."""

import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from dunnock.core.context import Context
from dunnock.core.sequences import MOST_DRAFTS, Chunk
from dunnock.engine.job import Job

_FIRST_CHANCE = 0.8
_LEARNING_RATE = 0.05
# Nothing is learned while nothing is drafted, so estimates then drift back until it is tried again.
_FORGETTING_RATE = 0.003
CATCH_UP_TOKENS = 256  # the most that the draft model reads in a step, while streams wait


@dataclass(slots=True)
class _Record:
    chance: float = _FIRST_CHANCE
    length: int = 0  # of the job, when the guess was made
    guess: list[int] = field(default_factory=list)


class ModelDrafter:
    """Implements `Drafter` greedily. A job has the same sequence id in `context` as in its own."""

    def __init__(self, context: Context, vocabulary: int) -> None:
        self.seconds = 0.0
        self._context = context
        self._sequences = context.sequences
        self._vocabulary = min(vocabulary, context.model.vocabulary)  # either may be padded
        self._longest = min(context.model.max_model_len, context.n_ctx)
        self._records: WeakKeyDictionary[Job, _Record] = WeakKeyDictionary()
        self._owners: dict[int, tuple[int, int]] = {}  # by sequence: request id, tokens known right
        self._timings: deque[float] = deque(maxlen=9)

    def chances(self, job: Job) -> list[float]:
        record = self._records.get(job) or self._records.setdefault(job, _Record())
        for token, guessed in zip(job.tokens[record.length :], record.guess, strict=False):
            record.chance += _LEARNING_RATE * ((token == guessed) - record.chance)
            if token != guessed:
                break
        if not record.guess:
            record.chance += _FORGETTING_RATE * (_FIRST_CHANCE - record.chance)
            self.seconds *= 1 - _FORGETTING_RATE
        record.length, record.guess = len(job.tokens), []
        return [record.chance] * min(MOST_DRAFTS, self._longest - len(job.tokens))

    def draft(self, counts: Mapping[Job, int]) -> Mapping[Job, Sequence[int]]:
        chunks = self._catch_up(counts)
        while chunks:
            started = time.perf_counter()
            results = self._sequences.forward(list(chunks.values()))
            following = {}
            for (job, chunk), rows in zip(chunks.items(), results, strict=True):
                guess, stop = self._records[job].guess, chunk.start + len(chunk.tokens)
                guess += rows.values[:, : self._vocabulary].argmax(axis=1).tolist()
                if 0 < len(guess) < counts[job]:
                    following[job] = Chunk(
                        chunk.seq_id, stop, guess[-1:], [0], remember=True, drafts=len(guess)
                    )
            if all(len(chunk.tokens) <= 2 for chunk in chunks.values()):
                self._timings.append(time.perf_counter() - started)
                self.seconds = statistics.median_low(self._timings)
            chunks = following
        return {job: self._records[job].guess for job in counts}

    def _catch_up(self, counts: Mapping[Job, int]) -> dict[Job, Chunk]:
        """The tokens that the draft model lacks. A long prompt takes it several steps."""
        sequences = self._sequences
        wanted = sum(len(job.tokens) + count for job, count in counts.items())
        if sequences.used() + wanted > self._context.n_ctx:
            for seq_id in self._owners.keys() - {job.seq_id for job in counts}:
                sequences.truncate(seq_id, 0)
                del self._owners[seq_id]
        starts = {job: self._rewind(job) for job in counts}
        room = self._context.n_ctx - sequences.used()
        most = min(CATCH_UP_TOKENS, self._context.max_batch_len) // len(counts)
        chunks = {}
        for job, (seq_id, start) in starts.items():
            tokens = [token % self._vocabulary for token in job.tokens[start : start + most]]
            if tokens and (needed := len(tokens) + counts[job]) <= room:
                room -= needed
                outputs = [len(tokens) - 1] if start + len(tokens) == len(job.tokens) else []
                chunks[job] = Chunk(seq_id, start, tokens, outputs, remember=True)
        return chunks

    def _rewind(self, job: Job) -> tuple[int, int]:
        """Cut the job's sequence to what is right, short of its last token. Its id and length."""
        seq_id, sequences, last = job.seq_id, self._sequences, len(job.tokens) - 1
        assert seq_id is not None
        owner, length = self._owners.get(seq_id, (None, 0))
        if owner == job.status.id:
            held = sequences.tokens(seq_id)
            while (
                length < min(len(held), last)
                and held[length] == job.tokens[length] % self._vocabulary
            ):
                length += 1
            sequences.truncate(seq_id, length)
        else:
            sequences.truncate(seq_id, 0)
            length = sequences.reuse(seq_id, job.tokens[:last])
        self._owners[seq_id] = job.status.id, length
        return seq_id, length
