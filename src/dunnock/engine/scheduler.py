"""Continuous batching: requests join and leave at every forward pass."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from dunnock.checks import shown, whole
from dunnock.core import sequences
from dunnock.core.context import Context
from dunnock.core.sequences import Chunk
from dunnock.engine.generation import Generation, checked, checked_priority
from dunnock.engine.job import Job, Plan
from dunnock.engine.policy import PackingPolicy, Policy
from dunnock.engine.request import BatchRequest, Ending, Priority
from dunnock.engine.speculation import verify, without_drafts
from dunnock.engine.stats import SchedulerStats, StepReport
from dunnock.errors import DunnockError, InvalidRequest, QueueFull, RequestNotFound, SchedulerError
from dunnock.formats.tensor import Floats
from dunnock.sampling.params import SamplingParams

_log = logging.getLogger(__name__)
_TOTALS = {"cancelled": "total_cancelled", "error": "total_failed"}


class Scheduler:
    """Runs requests in the empty sequences of a context. Any thread may call any method."""

    def __init__(
        self, context: Context, *, max_concurrent: int = 16, max_queue_size: int = 1024
    ) -> None:
        if not isinstance(context, Context):
            why = f"a Scheduler needs a Context, not {shown(context)}"
            raise InvalidRequest(why, param="context")
        if context.sequences.version != sequences.VERSION:
            raise SchedulerError(
                f"the backend speaks version {context.sequences.version} of the scheduler's "
                f"protocol, and this release speaks version {sequences.VERSION}"
            )
        self.context = context
        self.max_concurrent = whole("max_concurrent", max_concurrent, 1, None, InvalidRequest)
        self.max_queue_size = whole("max_queue_size", max_queue_size, 1, None, InvalidRequest)
        self.max_model_len = min(context.model.max_model_len, context.n_ctx)
        if not context.model.is_causal:
            self.max_model_len = min(self.max_model_len, context.max_batch_len)
        self._on_step: Callable[[StepReport], None] | None = None
        self._totals: Counter[str] = Counter()
        policy = Policy if context.model.is_causal else PackingPolicy
        self._policy = policy(context, self.max_concurrent, self._totals)
        self._books = threading.Lock()  # held briefly, to change the next three
        self._jobs: dict[int, Job] = {}  # unfinished
        self._finished: dict[int, BatchRequest] = {}
        self._closed: str | None = None
        self._cancelled: deque[int] = deque()
        self._turn = threading.Lock()  # held for a whole step, to change the rest
        self._report = StepReport()
        self._changed: dict[Job, None] = {}
        self._kv_used = self._kv_cached = 0

    def submit(
        self,
        tokens: Sequence[int] | str,
        params: SamplingParams | None = None,
        *,
        priority: Priority | int = Priority.NORMAL,
    ) -> BatchRequest:
        """Queue a prompt. With `n` above 1, the result has the rest as its `other_choices`."""
        model, priority = self.context.model, checked_priority(priority)
        prompt, params = checked(model, self.max_model_len, tokens, params)
        jobs = [Generation(model, prompt, params, priority, choice=i) for i in range(params.n)]
        jobs[0].request.other_choices = tuple(job.request for job in jobs[1:])
        self._enqueue(jobs, bounded=True)
        return jobs[0].request

    def step(self) -> list[BatchRequest]:
        """One forward pass for everything that runs. Returns the requests that ended in it."""
        with self._turn:
            report = self._report
            with self.context.lock:
                self._sweep()
                if plan := self._policy.plan():
                    self._totals["total_steps"] += 1
                    self._run(plan)
                elif job := self._policy.stuck():
                    why = "other sequences of the context leave no room for this request"
                    self._finish(job, "error", why)
            self._settle()
        return report.finished

    def run_to_completion(self) -> list[BatchRequest]:
        """Step until idle. Returns the requests that ended, in that order."""
        finished = []
        while not self.is_idle:
            finished += self.step()
        return finished

    def cancel(self, request_id: int) -> bool:
        """End a request and its other choices, at once or as the step under way ends.

        Returns whether any of them was unfinished.
        """
        request = self._request(request_id)
        ids = [each.id for each in (request, *request.other_choices) if not each.is_finished]
        self._cancelled.extend(ids)
        if self._turn.acquire(blocking=False):
            try:
                self._settle()
            finally:
                self._turn.release()
        return bool(ids)

    def get_result(self, request_id: int) -> BatchRequest | None:
        """The request if it has finished, else None. It is kept until `drain_completed`."""
        request = self._request(request_id)
        return request if request.is_finished else None

    def drain_completed(self) -> list[BatchRequest]:
        """Return and forget the requests that have finished, failed ones too."""
        with self._books:
            finished, self._finished = self._finished, {}
        return list(finished.values())

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def stats(self) -> SchedulerStats:
        running = list(self._policy.running)
        return SchedulerStats(
            **dict(self._totals),
            queue_depth=len(self._policy.waiting),
            active_count=len(running),
            decoding_count=sum(job.is_decoding for job in running),
            kv_used_tokens=self._kv_used,
            kv_cached_tokens=self._kv_cached,
            kv_capacity_tokens=self.context.n_ctx,
        )

    def _enqueue(self, jobs: Sequence[Job], *, bounded: bool) -> None:
        with self._books:
            if self._closed is not None:
                raise SchedulerError(self._closed)
            depth = len(self._policy.waiting)
            if bounded and depth + len(jobs) > self.max_queue_size:
                raise QueueFull(
                    f"the queue takes {self.max_queue_size} requests, and {depth} are waiting: "
                    f"there is no room for {len(jobs)} more"
                )
            self._policy.enqueue(jobs)
            self._jobs.update((job.request.id, job) for job in jobs)
            self._totals["total_requests"] += len(jobs)

    def _request(self, request_id: int) -> BatchRequest:
        with self._books:
            if isinstance(request_id, int):
                if job := self._jobs.get(request_id):
                    return job.request
                if request := self._finished.get(request_id):
                    return request
        raise RequestNotFound(f"there is no request with the id {shown(request_id)}")

    def _settle(self) -> None:
        """Apply cancellations, and tell everyone what has changed."""
        with self.context.lock:
            self._sweep()
            self._kv_used = self.context.sequences.used()
            self._kv_cached = self.context.sequences.cached()
        self._publish()

    def _sweep(self) -> None:
        while self._cancelled:
            with self._books:
                job = self._jobs.get(self._cancelled.popleft())
            if job is not None:
                self._finish(job, "cancelled", "the request was cancelled")

    def _run(self, plan: Plan) -> None:
        report, started = self._report, time.perf_counter()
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
        try:
            seconds, tokens = time.perf_counter() - started, sum([len(c.tokens) for _, c in plan])
            self._policy.record(len(plan), tokens, seconds)
            report.seconds += seconds
            report.tokens += tokens
            for (job, chunk), rows in zip(plan, results, strict=True):
                self._changed[job] = None
                try:
                    ending = self._advance(job, chunk, rows)
                except Exception as error:
                    self._fail(job, error)
                else:
                    if ending is not None:
                        self._finish(job, ending)
        except BaseException:  # Ctrl-C: some jobs missed their rows, and must compute them again
            for job, _ in plan:
                if job.seq_id is not None:
                    self._policy.preempt(job)
            raise

    def _advance(self, job: Job, chunk: Chunk, rows: Floats) -> Ending | None:
        if len(chunk.tokens) <= job.gap:
            job.computed += len(chunk.tokens)
            return job.advance(chunk, rows, self._report)
        ending = verify(job, chunk, rows, self._report)
        self.context.sequences.truncate(chunk.seq_id, job.computed)
        self._totals["draft_tokens"] += len(chunk.tokens) - 1
        self._totals["accepted_draft_tokens"] += job.computed - chunk.start - 1
        return ending

    def _fail(self, job: Job, error: Exception) -> None:
        expected = isinstance(error, DunnockError)
        if not expected:
            _log.error("request %d failed", job.request.id, exc_info=error)
        self._finish(job, "error", str(error) if expected else f"{type(error).__name__}: {error}")

    def _finish(self, job: Job, ending: Ending, error: str | None = None) -> None:
        self._policy.remove(job)
        self._record_end(job, ending, error)

    def _record_end(self, job: Job, ending: Ending, error: str | None) -> None:
        job.finish(ending, error)
        with self._books:
            del self._jobs[job.request.id]
            self._finished[job.request.id] = job.request
        self._totals[_TOTALS.get(ending, "total_completed")] += 1
        self._report.finished.append(job.request)
        self._changed[job] = None

    def _publish(self) -> None:
        report, self._report = self._report, StepReport()
        changed, self._changed = self._changed, {}
        generated = len(report.first_token_waits) + len(report.token_gaps)
        self._totals["total_tokens_generated"] += generated
        if changed and self._on_step is not None:
            try:
                self._on_step(report)
            except Exception:
                _log.exception("the step hook failed")
        for job in changed:
            try:
                job.deliver()
            except Exception:  # nobody can hear it, as when its event loop has closed
                _log.debug("request %d lost its listener", job.request.id, exc_info=True)
                self._cancelled.append(job.request.id)
