"""Drafts from a smaller model with the same vocabulary."""

import itertools
from collections.abc import Mapping

from dunnock.core.context import Context
from dunnock.core.sequences import Chunk
from dunnock.engine.job import Job
from dunnock.engine.network_drafts import TOP, NetworkDrafter, Rounds

CATCH_UP_TOKENS = 256  # the most that the draft model reads in a step, while streams wait


class ModelDrafter(NetworkDrafter):
    """A job has the same sequence id in `context` as in its own."""

    def __init__(self, context: Context, vocabulary: int) -> None:
        super().__init__(min(vocabulary, context.model.vocabulary))
        self._context = context
        self._sequences = context.sequences
        self._longest = min(context.model.max_model_len, context.n_ctx)
        self._owners: dict[int, tuple[int, int]] = {}  # by sequence: request id, tokens known right

    def reach(self, job: Job) -> int:
        return self._longest - len(job.tokens)

    def _unread(self, job: Job) -> int:
        assert job.seq_id is not None
        if self._owners.get(job.seq_id, (None, 0))[0] == job.status.id:
            return max(0, job.computed - len(self._sequences.tokens(job.seq_id)))
        return job.computed - job.status.cached_tokens  # its own prefix cache is much the same

    def _rounds(self, counts: Mapping[Job, int]) -> Rounds:
        chunks = self._catch_up(counts)
        for drafts in itertools.count(1):
            results = []
            if batch := list(chunks.values()):
                with self._timed(batch):
                    results = self._sequences.forward(batch)
            rows = zip(chunks, results, strict=True)
            tokens = yield {job: each for job, each in rows if len(each.values)}
            chunks = {job: _following(chunks[job], each, drafts) for job, each in tokens.items()}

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
                chunks[job] = Chunk(seq_id, start, tokens, outputs, remember=True, top=TOP)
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


def _following(chunk: Chunk, token: int, drafts: int) -> Chunk:
    start = chunk.start + len(chunk.tokens)
    return chunk._replace(start=start, tokens=[token], outputs=[0], drafts=drafts)
