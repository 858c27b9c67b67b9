"""Which jobs run, and how many of their tokens go into the next step."""

import bisect
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter

from dunnock.core.context import Context
from dunnock.core.disk_prefixes import DiskPrefixes
from dunnock.core.image_encoder import Encoding
from dunnock.core.paged import PagedModel
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.prefixes import image_digests
from dunnock.core.sequences import Chunk, Rows
from dunnock.core.spans import overlapping
from dunnock.engine.budget import Budget, step_seconds
from dunnock.engine.job import Job, Plan
from dunnock.engine.snapshot_planner import SnapshotPlanner
from dunnock.engine.speculation import MOST_STREAMS, Speculation
from dunnock.engine.status import RequestState, enter

AGEING_STEPS = 256  # waiting this long is worth one level of priority
_HEADROOM = 8  # tokens left free for each running job, or a new one would be preempted at once
_MOST_ROWS = 64  # of logits for prompts in one step: each is as wide as the vocabulary

_rank, _uncomputed = attrgetter("rank"), attrgetter("uncomputed")


class Policy:
    """The waiting and running jobs, each most urgent first.

    Any thread may call `enqueue`. The rest is for whoever holds the context's lock.
    """

    def __init__(self, context: Context, max_concurrent: int, totals: Counter[str]) -> None:
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self.speculation: Speculation | None = None
        self.disk: DiskPrefixes | None = None
        self.images = context.model.images if isinstance(context.model, PagedModel) else None
        self._budget = Budget()
        self._may_draft = False  # in the latest plan
        self._context = context
        self._sequences = context.sequences
        self.max_running = min(max_concurrent, context.n_seq_max, context.max_batch_len)
        self._totals = totals
        self._snapshots = None
        if self._sequences.needs_snapshots:
            self._snapshots = SnapshotPlanner(
                context.model.tokenizer.end_tokens, self._sequences.reuse_unit
            )
        self._waiting_lock = threading.Lock()
        self._blocked: Job | None = None  # found no room, and nothing has been freed since

    def enqueue(self, jobs: Sequence[Job]) -> None:
        # Everyone ages at the same rate, so a rank fixed on arrival keeps the right order.
        for job in jobs:
            due = self._totals["total_steps"] + job.request.priority * AGEING_STEPS
            job.rank = (due, job.status.id)
        self._wait(jobs)

    def plan(self) -> Plan:
        """The next step."""
        plan, head = self._plan(), self.speculation and self.speculation.head
        if head and len(self.running) <= MOST_STREAMS:
            return [(job, head.asking(job, chunk)) for job, chunk in plan]
        return plan

    def _plan(self) -> Plan:
        room = self._make_room()
        if not self.running:
            self._blocked = None
        plan: Plan = []
        prefilling = []
        for job in self.running:
            if job.unread is not None:
                continue
            if job.is_decoding:
                plan.append((job, self._chunk(job, 1, 1)))
            else:
                prefilling.append(job)
        most = self._context.max_batch_len - len(plan)
        only_decodes = not prefilling and not self.waiting
        self._may_draft = only_decodes and 0 < len(plan) <= MOST_STREAMS
        if self._may_draft and self.speculation:
            return self.speculation.extend(plan, min(room, most))
        if only_decodes:
            return plan

        tokens, rows = self._budget.prompt_tokens(most, streams=bool(plan)), _MOST_ROWS
        deadline = time.perf_counter() + step_seconds(streams=bool(plan))
        for job in (*prefilling, *self.waiting[: self.max_running - len(self.running)]):
            if tokens <= 0 or rows <= 0 or job is self._blocked:
                break
            if job.seq_id is None and not self._admit(job):
                if job is self._blocked:
                    break  # letting smaller ones pass could starve it
                continue
            if not (self._recall(job, deadline) and (ready := self._ready_tokens(job))):
                continue
            chunk = self._prompt_chunk(job, min(tokens, ready), rows)
            if len(chunk.tokens) > most:  # an image that cannot be split waits for room
                break
            plan.append((job, chunk))
            most -= len(chunk.tokens)
            tokens -= len(chunk.tokens)
            rows -= len(chunk.outputs) * chunk.logits
        return plan

    def record(self, jobs: int, tokens: int, seconds: float) -> None:
        """Learn from the forward pass of the latest plan."""
        self._budget.record(tokens, seconds)
        if self._may_draft and self.speculation:
            self.speculation.costs.record(jobs, tokens - jobs, seconds)

    def observe(self, job: Job, chunk: Chunk, rows: Rows) -> None:
        """Pass on the hidden states that a chunk asked for."""
        if self.speculation and (head := self.speculation.head) and rows.hidden is not None:
            head.observe(job, chunk, rows.hidden)

    def awaited(self) -> Encoding | None:
        """An image that a running job needs, and that the tower has yet to finish."""
        encodings = (each for job in self.running for each in job.encodings)
        return next((each for each in encodings if not each.done.is_set()), None)

    def stuck(self) -> Job | None:
        """The job that the last plan found no room for, if no other will ever make some."""
        return None if self.running else self._blocked

    def remove(self, job: Job) -> None:
        self._blocked = None
        if job.seq_id is None:
            self._stop_waiting(job)
        else:
            self._release(job)

    def preempt(self, job: Job) -> None:
        """Take a running job's pages. It resumes from whatever the prefix cache still has."""
        enter(job.status, RequestState.WAITING)
        self._wait([job])
        self._release(job)
        self._totals["preemptions"] += 1

    def _chunk(self, job: Job, most: int, rows: int) -> Chunk:
        assert job.seq_id is not None
        return job.chunk(job.seq_id, most, rows)

    def _prompt_chunk(self, job: Job, most: int, rows: int) -> Chunk:
        chunk = self._chunk(job, most, rows)
        if self._snapshots and chunk.remember:
            stop = self._snapshots.next(job, self.waiting[: self.max_running])
            if stop <= chunk.start + len(chunk.tokens):
                self._snapshots.taken_at[job] = stop
                return self._chunk(job, stop - chunk.start, rows)._replace(snapshot=True)
        return chunk

    def _ready_tokens(self, job: Job) -> int:
        """Have the tower start on the images of a step's worth of tokens. Until it has done them
        all, only the text before them is ready.
        """
        start, most = job.computed, self._context.max_batch_len
        if self.images is None or not job.request.spans:
            return most
        if job.image_failure:
            return 0
        spans = overlapping(job.request.spans, start, start + most)
        job.encodings = [self.images.request(span.crop) for span in spans]
        if all(encoding.rows is not None for encoding in job.encodings):
            return most
        return max(spans[0].start - start, 0)

    def _room(self) -> int:
        """Tokens still free once every running job has computed all that it has."""
        return self._context.n_ctx - self._sequences.used() - sum(map(_uncomputed, self.running))

    def _make_room(self) -> int:
        """Preempt until the running jobs fit. Returns the room that is left."""
        while (room := self._room()) < 0 and self.running:
            self.preempt(self.running[-1])
        return room

    def _admit(self, job: Job) -> bool:
        seq_id = next(self._free_sequences(), None)
        if seq_id is None:
            self._blocked = job
            return False
        found = self._reuse(seq_id, job)
        if not self._is_being_computed(job, found):
            if self._room() >= len(job.tokens) - found + _HEADROOM * len(self.running):
                self._start(job, seq_id, found)
                return True
            self._blocked = job
        self._sequences.truncate(seq_id, 0)
        return False

    def _reuse(self, seq_id: int, job: Job) -> int:
        prefix, request = job.tokens[: job.reusable()], job.request
        if request.adapter and isinstance(self._sequences, PagedSequences):
            return self._sequences.reuse(seq_id, prefix, request.spans, request.adapter)
        return self._sequences.reuse(seq_id, prefix, request.spans)

    def _free_sequences(self) -> Iterator[int]:
        """Sequences that the context's owner filled by hand are left alone."""
        taken = {job.seq_id for job in self.running}
        ids = range(self._context.n_seq_max)
        return (i for i in ids if i not in taken and not self._sequences.tokens(i))

    def _is_being_computed(self, job: Job, found: int) -> bool:
        """Whether a running job is about to cache more of this job's tokens than were `found`."""
        if self._snapshots:
            return self._snapshots.is_coming(job, found, self.running)
        length = found + self._sequences.reuse_unit
        return length <= job.reusable() and any(
            other.computed < length <= len(other.tokens)
            and other.request.adapter == job.request.adapter
            and other.tokens[:length] == job.tokens[:length]
            and image_digests(other.request.spans, 0, length)
            == image_digests(job.request.spans, 0, length)
            for other in self.running
        )

    def _start(self, job: Job, seq_id: int, found: int) -> None:
        job.seq_id, job.computed = seq_id, found
        enter(job.status, RequestState.PREFILLING)
        bisect.insort(self.running, job, key=_rank)
        self._stop_waiting(job)
        if self.disk is None:
            self._begin_computing(job)
        else:
            prefix, request = job.tokens[: job.reusable()], job.request
            job.recall = self.disk.recall(seq_id, prefix, request.spans, request.adapter)

    def _recall(self, job: Job, deadline: float) -> bool:
        """Read more of a job's prefix from disk. False if there is more to read after that."""
        if job.recall is not None:
            assert job.seq_id is not None
            is_done = all(time.perf_counter() < deadline for _ in job.recall)
            job.computed = len(self._sequences.tokens(job.seq_id))
            if is_done:
                job.recall = None
                self._begin_computing(job)
        return job.recall is None

    def _begin_computing(self, job: Job) -> None:
        """The job has all that the prefix cache can give it."""
        if self._snapshots:
            self._snapshots.start(job)
        if not job.has_started:
            job.has_started = True
            job.status.cached_tokens = job.computed
            self._totals["total_prompt_tokens"] += len(job.tokens)
            self._totals["cache_hits"] += bool(job.computed)
            self._totals["cache_hit_tokens"] += job.computed

    def _wait(self, jobs: Sequence[Job]) -> None:
        with self._waiting_lock:
            for job in jobs:
                bisect.insort(self.waiting, job, key=_rank)

    def _stop_waiting(self, job: Job) -> None:
        with self._waiting_lock:
            del self.waiting[bisect.bisect_left(self.waiting, job.rank, key=_rank)]

    def _release(self, job: Job) -> None:
        assert job.seq_id is not None
        self._sequences.truncate(job.seq_id, 0)
        self.running.remove(job)
        job.seq_id, job.computed, job.unread, job.recall = None, 0, None, None
        job.encodings = []
        self._blocked = None


class PackingPolicy(Policy):
    """For a model that is not causal. A job lasts one step and holds no cache, so a step takes
    whole jobs in order, as many as fit in its tokens and the context's sequences.
    """

    def plan(self) -> Plan:
        tokens = self._budget.prompt_tokens(self._context.max_batch_len, streams=False)
        tokens -= sum(map(_uncomputed, self.running))  # left by an interrupted step
        for seq_id in self._free_sequences():
            if not self.waiting:
                break
            job = self.waiting[0]
            if job.uncomputed > tokens and self.running:
                break
            self._start(job, seq_id, 0)
            tokens -= job.uncomputed
        return [(job, self._chunk(job, job.uncomputed, job.uncomputed)) for job in self.running]

    def stuck(self) -> Job | None:
        is_full = next(self._free_sequences(), None) is None
        return self.waiting[0] if self.waiting and is_full and not self.running else None
