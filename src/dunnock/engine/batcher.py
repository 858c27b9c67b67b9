"""Continuous batching: jobs join and leave at every forward pass."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from dunnock.core import sequences
from dunnock.core.context import Context
from dunnock.engine.job import Job, Plan
from dunnock.engine.policy import PackingPolicy, Policy
from dunnock.engine.results import Ending
from dunnock.engine.speculation import verify, without_drafts
from dunnock.engine.stats import SchedulerStats, StepReport
from dunnock.engine.status import BatchRequest
from dunnock.errors import DunnockError, QueueFull, SchedulerError

_log = logging.getLogger(__name__)
_TOTALS = {"cancelled": "total_cancelled", "error": "total_failed"}
_SLOW_JOB_SECONDS = 0.03  # once slow jobs have taken this much of a step, the rest of them wait
_TOWER_WAIT_SECONDS = 0.02  # with nothing else to do; a new request may wait this long


class Batcher:
    """Runs jobs in the empty sequences of a context. Any thread may call any method."""

    def __init__(self, context: Context, max_concurrent: int, max_queue_size: int) -> None:
        if context.sequences.version != sequences.VERSION:
            raise SchedulerError(
                f"the backend speaks version {context.sequences.version} of the scheduler's "
                f"protocol, and this release speaks version {sequences.VERSION}"
            )
        self.context = context
        self.max_queue_size = max_queue_size
        self.on_step: Callable[[StepReport], None] | None = None  # also after a cancellation
        self._totals: Counter[str] = Counter()
        policy = Policy if context.model.is_causal else PackingPolicy
        self.policy = policy(context, max_concurrent, self._totals)
        self._jobs_lock = threading.Lock()  # guards the next two fields, and is held briefly
        self._jobs: dict[int, Job] = {}  # the unfinished ones, by id
        self._closed: str | None = None
        self._cancelled: deque[int] = deque()
        self._step_lock = threading.Lock()  # guards the rest, and is held for a whole step
        self._report = StepReport()
        self._changed: dict[Job, None] = {}
        self._postponed: list[Job] = []  # slow jobs that have not read their rows, oldest first
        self._slow_jobs_resume_at = 0.0
        self._kv_tokens = (0, 0)  # used and cached; a pair, so that a reader sees one moment

    def enqueue(self, jobs: Sequence[Job], *, bounded: bool = True) -> None:
        """Queue all of the jobs or none. Unless `bounded`, the queue always has room."""
        with self._jobs_lock:
            if self._closed is not None:
                raise SchedulerError(self._closed)
            depth = len(self.policy.waiting)
            if bounded and depth + len(jobs) > self.max_queue_size:
                raise QueueFull(
                    f"the queue takes {self.max_queue_size} requests, and {depth} are waiting: "
                    f"there is no room for {len(jobs)} more"
                )
            self.policy.enqueue(jobs)
            self._jobs.update((job.status.id, job) for job in jobs)
            self._totals["total_requests"] += len(jobs)

    def step(self) -> list[BatchRequest]:
        """One forward pass for everything that runs. Returns the jobs that ended in it."""
        with self._step_lock:
            report, awaited = self._report, None
            with self.context.lock:
                self._apply_cancellations()
                for failed in [
                    each for each in self.policy.running if each.encodings and each.image_failure
                ]:
                    self._finish(failed, "error", failed.image_failure)
                if plan := self.policy.plan():
                    self._totals["total_steps"] += 1
                    for layer in dict.fromkeys([chunk.layer for _, chunk in plan]):
                        self._run([part for part in plan if part[1].layer == layer])
                elif job := self.policy.stuck():
                    why = "other sequences of the context leave no room for this request"
                    self._finish(job, "error", why)
                else:
                    awaited = self.policy.awaited()
                if self._postponed:
                    self._run_slow_jobs()
            self._settle()
        if awaited is not None:
            awaited.done.wait(_TOWER_WAIT_SECONDS)
        return report.finished

    def cancel(self, ids: Iterable[int]) -> None:
        """End those of these jobs that are unfinished, at once or as the step under way ends."""
        self._cancelled.extend(ids)
        if self._step_lock.acquire(blocking=False):
            try:
                self._settle()
            finally:
                self._step_lock.release()

    def close(self, ending: Ending, why: str) -> None:
        """End every job and refuse new ones, without relying on the context."""
        with self._step_lock:
            with self._jobs_lock:
                self._closed = why
                jobs = list(self._jobs.values())
            self.policy.waiting.clear()
            self.policy.running.clear()
            for job in jobs:
                self._record_end(job, ending, why)
            self._kv_tokens = (0, 0)
            self._publish()
        if self.policy.images is not None:
            self.policy.images.join()
        if self.policy.disk is not None:
            self.policy.disk.close()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def unfinished(self) -> list[BatchRequest]:
        """The jobs that wait or run, in order of arrival."""
        with self._jobs_lock:
            return [job.status for job in self._jobs.values()]

    def stats(self) -> SchedulerStats:
        running, (used, cached) = list(self.policy.running), self._kv_tokens
        return SchedulerStats(
            **dict(self._totals),
            queue_depth=len(self.policy.waiting),
            active_count=len(running),
            decoding_count=sum(job.is_decoding for job in running),
            kv_used_tokens=used,
            kv_cached_tokens=cached,
            kv_capacity_tokens=self.context.n_ctx,
        )

    def _run(self, plan: Plan) -> None:
        started = time.perf_counter()
        try:
            results = self.context.sequences.forward([chunk for _, chunk in plan])
        except Exception as error:
            # A failed pass changed nothing, so find the culprit: each job alone, with no drafts.
            parts = [(job, without_drafts(job, chunk)) for job, chunk in plan]
            if len(plan) == 1 and parts == plan:
                self._fail(plan[0][0], error)
            else:
                for part in parts:
                    self._run([part])
            return
        seconds, tokens = time.perf_counter() - started, sum([len(c.tokens) for _, c in plan])
        self.policy.record(len(plan), tokens, seconds)
        self._report.seconds += seconds
        self._report.tokens += tokens
        for (job, chunk), rows in zip(plan, results, strict=True):
            job.computed += len(chunk.tokens) - chunk.drafts
            if chunk.hidden:
                self.policy.observe(job, chunk, rows)
            if job.is_slow:
                job.unread = chunk, rows.copy()
                self._postponed.append(job)
            else:
                job.unread = chunk, rows
                self._advance(job)

    def _run_slow_jobs(self) -> None:
        """Advance a few postponed jobs. While others can run, this gets half of the time."""
        started = now = time.perf_counter()
        others_can_run = any(j.unread is None and not j.is_slow for j in self.policy.running)
        if others_can_run and now < self._slow_jobs_resume_at:
            return
        while self._postponed and now - started < _SLOW_JOB_SECONDS:
            self._advance(self._postponed.pop(0))
            now = time.perf_counter()
        self._slow_jobs_resume_at = now + (now - started)

    def _advance(self, job: Job) -> None:
        if job.unread is None:  # it has been preempted or cancelled since its pass
            return
        (chunk, rows), job.unread = job.unread, None
        self._changed[job] = None
        try:
            if chunk.drafts:
                ending = verify(job, chunk, rows, self._report)
                self.context.sequences.truncate(chunk.seq_id, job.computed)
                self._totals["draft_tokens"] += chunk.drafts
                self._totals["accepted_draft_tokens"] += job.computed - chunk.start - 1
            else:
                ending = job.advance(chunk, rows, self._report)
        except Exception as error:
            self._fail(job, error)
        else:
            if ending is not None:
                self._finish(job, ending)

    def _apply_cancellations(self) -> None:
        while self._cancelled:
            with self._jobs_lock:
                job = self._jobs.get(self._cancelled.popleft())
            if job is not None:
                self._finish(job, "cancelled", "the request was cancelled")

    def _fail(self, job: Job, error: Exception) -> None:
        expected = isinstance(error, DunnockError)
        if not expected:
            _log.error("request %d failed", job.status.id, exc_info=error)
        self._finish(job, "error", str(error) if expected else f"{type(error).__name__}: {error}")

    def _finish(self, job: Job, ending: Ending, error: str | None = None) -> None:
        self.policy.remove(job)
        self._record_end(job, ending, error)

    def _record_end(self, job: Job, ending: Ending, error: str | None) -> None:
        job.finish(ending, error)
        self._report.finished.append(job.status)
        self._totals[_TOTALS.get(ending, "total_completed")] += 1
        self._changed[job] = None
        with self._jobs_lock:
            del self._jobs[job.status.id]

    def _settle(self) -> None:
        """Apply the cancellations that came during a step, and publish its results."""
        with self.context.lock:
            self._apply_cancellations()
            self._kv_tokens = self.context.sequences.used(), self.context.sequences.cached()
        self._postponed = [job for job in self._postponed if job.unread is not None]
        self._publish()

    def _publish(self) -> None:
        """Tell the hook and the listeners what has changed."""
        report, self._report = self._report, StepReport()
        changed, self._changed = self._changed, {}
        generated = len(report.first_token_waits) + len(report.token_gaps)
        self._totals["total_tokens_generated"] += generated
        if (changed or report.tokens) and self.on_step is not None:
            try:
                self.on_step(report)
            except Exception:
                _log.exception("the step hook failed")
        for job in changed:
            try:
                job.deliver()
            except Exception:  # nobody can hear it, as when its event loop has closed
                _log.debug("request %d lost its listener", job.status.id, exc_info=True)
                self._cancelled.append(job.status.id)
