"""Drafts from a model's own head, which goes on from the model's final hidden states."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from dunnock.core.draft_heads import STEP_TOKENS, HeadSteps
from dunnock.core.sequences import MOST_DRAFTS, Chunk
from dunnock.engine.job import Job
from dunnock.engine.network_drafts import TOP, NetworkDrafter, Rounds
from dunnock.formats.tensor import Floats
from dunnock.models.draft_heads.head import DraftHead

_RECENT_TOKENS = 64
_RARE_SHARE = 1 / 8  # with more of those outside the common tokens, all tokens get logits


@dataclass(slots=True)
class _Trail:
    """A run of the target's hidden states. The head's own positions count from its start."""

    seq_id: int
    unread: deque[Floats]  # its end, which the head has yet to see
    stop: int  # the position after it
    read: int = 0  # states that the head's cache holds

    @property
    def first_unread(self) -> int:
        return self.stop - len(self.unread)

    def cut(self, stop: int) -> None:
        while self.stop > stop:
            self.unread.pop()
            self.stop -= 1


class HeadDrafter(NetworkDrafter):
    """It knows only the states that steps computed, and so nothing of a cached prefix.

    At most the last `prompt_tokens` of a prompt reach the head, since their states cost the target
    its whole last layer.
    """

    def __init__(
        self, head: DraftHead, steps: HeadSteps, vocabulary: int, prompt_tokens: int
    ) -> None:
        super().__init__(vocabulary)
        self.steps, self._common = steps, head.network.vocabulary
        self._has_cache = not head.network.borrows_cache
        self._prompt_tokens = prompt_tokens if self._has_cache else 1
        self._trails: WeakKeyDictionary[Job, _Trail] = WeakKeyDictionary()
        self._owners: dict[int, int] = {}  # by sequence: the request that last used it

    def asking(self, job: Job, chunk: Chunk) -> Chunk:
        """The chunk, asking for those of its hidden states that the head can use."""
        if job.room <= 2:  # the next token is sampled, and the last needs no draft
            return chunk
        first = len(job.tokens) - self._prompt_tokens
        for image in job.request.spans[-1:]:  # the head has only the embeddings of text
            first = max(first, image.stop - 1)
        count = chunk.start + len(chunk.tokens) - max(first, chunk.start)
        return chunk._replace(hidden=max(count, 0))

    def observe(self, job: Job, chunk: Chunk, states: Floats) -> None:
        stop, trail = chunk.start + len(chunk.tokens), self._trail(job)
        start = stop - len(states)
        if not (trail and trail.first_unread <= start <= trail.stop):
            trail = self._trails[job] = _Trail(chunk.seq_id, deque(), start)
            self._owners[chunk.seq_id] = job.status.id
        trail.cut(start)
        trail.unread.extend(states)
        trail.stop = stop
        while len(trail.unread) > self._prompt_tokens + MOST_DRAFTS:  # an idle head starts afresh
            trail.unread.popleft()
            trail.read = 0

    def reach(self, job: Job) -> int:
        trail = self._trail(job)
        return MOST_DRAFTS if trail and trail.first_unread < job.computed <= trail.stop else 0

    def _trail(self, job: Job) -> _Trail | None:
        """A job that was preempted may have moved, or another may have used its ring meanwhile."""
        if (trail := self._trails.get(job)) is None or trail.seq_id != job.seq_id:
            return None
        return trail if self._owners[trail.seq_id] == job.status.id else None

    def _unread(self, job: Job) -> int:
        return len(self._trails[job].unread) if self._has_cache else 0

    def _rounds(self, counts: Mapping[Job, int]) -> Rounds:
        steps, is_rare = self.steps, any(map(self._is_rare, counts))
        firsts = [self._first_chunk(job, STEP_TOKENS // len(counts)) for job in counts]
        chunks = {job: chunk for job, (chunk, _) in zip(counts, firsts, strict=True)}
        states, are_own = np.concatenate([each for _, each in firsts]), False
        while True:
            with self._timed(batch := list(chunks.values())):
                result = steps.forward(batch, states, are_own=are_own, is_rare=is_rare)
            places = {job: place for place, job in enumerate(chunks)}
            tokens = yield {job: result.logits.part(i, i + 1) for job, i in places.items()}
            states, are_own = result.hidden[[places[job] for job in tokens]], True
            chunks = {job: self._next_chunk(chunks[job], token) for job, token in tokens.items()}

    def _first_chunk(self, job: Job, most: int) -> tuple[Chunk, Floats]:
        """The last of what the head lacks, at `most` so many tokens. It reads the rest now."""
        trail = self._trails[job]
        trail.cut(job.computed)
        states, seq_id = np.stack(trail.unread), trail.seq_id
        tokens, start = job.tokens[-len(states) :], trail.read
        trail.unread.clear()
        if not self._has_cache:
            return Chunk(seq_id, job.computed - 1, tokens[-1:], [0], top=TOP), states[-1:]
        trail.read += len(states)
        while len(tokens) > most:
            count = min(STEP_TOKENS, len(tokens) - 1)
            chunk = Chunk(seq_id, start, tokens[:count], ())
            with self._timed([chunk]):
                self.steps.forward([chunk], states[:count], are_own=False, is_rare=False)
            tokens, states, start = tokens[count:], states[count:], start + count
        return Chunk(seq_id, start, tokens, [len(tokens) - 1], top=TOP), states

    def _next_chunk(self, chunk: Chunk, token: int) -> Chunk:
        """A head that reads the target's cache stays in one place, as it was trained to."""
        start = chunk.start + len(chunk.tokens) * self._has_cache
        return chunk._replace(start=start, tokens=[token], outputs=[0])

    def _is_rare(self, job: Job) -> bool:
        rare = sum(token >= self._common for token in job.tokens[-_RECENT_TOKENS:])
        return rare > _RARE_SHARE * _RECENT_TOKENS
