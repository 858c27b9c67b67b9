"""The one way into the engine: requests go in, and a stream of their results comes out."""

from collections import deque
from collections.abc import AsyncIterator, Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Self

from dunnock.engine.engine import Engine
from dunnock.engine.generation import Generation
from dunnock.engine.job import Job
from dunnock.engine.mailbox import Mailbox
from dunnock.engine.pooling import Pooling
from dunnock.engine.request import Request
from dunnock.engine.results import Completion, Delta, End
from dunnock.engine.status import BatchRequest
from dunnock.errors import DunnockError, InferenceError, SchedulerError
from dunnock.stopping import WAKE_SECONDS

_MOST_ENCODER_JOBS = 256  # of one stream in the engine at once
_BOUNDED_POOLING_JOBS = 32  # a list of texts is let in if the queue has room for this many


class ResultStream:
    """Each choice of each request is a job, numbered in order. Their results come interleaved.

    The engine gets about two steps' worth of jobs at a time, so that no list is too long for its
    queue or keeps other callers waiting behind all of it. Only the first of them can raise
    `QueueFull`: later ones take the places of earlier ones.

    One reader at a time takes results, with `for`, `async for` or `take`. Any thread may cancel.
    Leaving `with` or dropping the stream cancels too.
    """

    first: BatchRequest  # the progress of its first job, once it has one

    def __init__(self, engine: Engine, requests: Iterable[Request] = ()) -> None:
        self._engine = engine
        self._mailbox = Mailbox()
        self._unsent: deque[tuple[Request, int]] = deque()  # each with the number of its choice
        self._running: dict[int, tuple[Job, int]] = {}  # index: job, choice
        self._sent = 0
        self._pooled_tokens = 0  # of the pooling jobs in `_running`
        self._answers: dict[int, tuple[Completion, int]] = {}  # index: answer, choice
        self._is_cancelled = False
        self._is_streamed = True
        self.add(requests)

    def add(self, requests: Iterable[Request] = ()) -> None:
        """Append requests, and send the engine as many as there is room for."""
        self._unsent.extend((each, i) for each in requests for i in range(each.params.n))
        if not self._unsent or self._is_cancelled:
            return
        batcher, listener = self._engine.batcher, self._mailbox.put
        model, step_tokens = batcher.context.model, batcher.context.max_batch_len
        most = 2 * batcher.policy.max_running if model.is_causal else _MOST_ENCODER_JOBS
        most, is_first = min(most, batcher.max_queue_size), self._sent == 0
        jobs: list[Job] = []
        while self._unsent and len(self._running) < most and self._pooled_tokens < 2 * step_tokens:
            request, choice = self._unsent.popleft()
            if request.gatherer is None:
                jobs.append(job := Generation(model, request, choice, self._sent, listener))
                job.is_streamed = self._is_streamed
            else:
                jobs.append(Pooling(model, request, self._sent, listener))
                self._pooled_tokens += len(request.tokens)
            self._running[self._sent] = jobs[-1], choice
            self._sent += 1
        if is_first:
            self.first = jobs[0].status
        first = (_BOUNDED_POOLING_JOBS if self._pooled_tokens else len(jobs)) if is_first else 0
        for part, bounded in ((jobs[:first], True), (jobs[first:], False)):
            if part:
                self._engine.enqueue(part, bounded=bounded)
        if self._is_cancelled:  # by another thread, which may have missed these jobs
            self.cancel()

    @property
    def is_done(self) -> bool:
        return self._is_cancelled or not (self._running or self._unsent)

    def take(self, seconds: float = 0) -> Delta | End | None:
        """The next result, if one comes in time. Call `add` afterwards, to fill the room left."""
        self._engine.check_process()
        result = self._mailbox.take(seconds)
        if result is None or self._is_cancelled:
            return None
        if isinstance(result, End):
            request = self._running.pop(result.index)[0].request
            self._pooled_tokens -= len(request.tokens) if request.gatherer else 0
        elif result.completion is not None:
            self._answers[result.index] = result.completion, self._running.pop(result.index)[1]
        return result

    async def wait(self) -> None:
        """Until `take` has something, or the stream is cancelled."""
        self._engine.check_process()
        if not self.is_done:
            await self._mailbox.wait()

    def error_of(self, end: End) -> DunnockError | None:
        if end.error is None:
            return None
        is_stopped = end.ending == "cancelled" or end.error == self._engine.failure
        return (SchedulerError if is_stopped else InferenceError)(end.error)

    def __iter__(self) -> Generator[Delta, None, None]:
        while not self.is_done:
            if delta := self._next_delta(WAKE_SECONDS):
                yield delta

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self

    async def __anext__(self) -> Delta:
        while not self.is_done:
            await self.wait()
            if delta := self._next_delta(0):
                return delta
        raise StopAsyncIteration

    def skip_deltas(self) -> None:
        """Wake the reader only as each answer ends. Waking it takes a core from the kernels."""
        self._is_streamed = False
        for job, _ in self._running.values():
            if isinstance(job, Generation):
                job.is_streamed = False

    def completions(self) -> list[Completion]:
        """Every answer in order, once the stream has been read to its end."""
        if self._running or self._unsent:
            raise SchedulerError("the call was cancelled")
        answers = self._answers
        return [
            replace(answer, prompt_logprobs=answers[index - choice][0].prompt_logprobs)
            for index, (answer, choice) in sorted(answers.items())
        ]

    async def finish(self) -> list[Completion]:
        """Read to the end, and return `completions`."""
        self.skip_deltas()
        with self:
            async for _ in self:
                pass
        return self.completions()

    def stop(self, index: int) -> None:
        """Cancel one answer that has begun. Its last delta still comes."""
        if index in self._running:
            self._engine.cancel([self._running[index][0].status.id])

    def cancel(self) -> None:
        """Stop all that is unfinished, and bring a waiting reader to the end. Takes no lock."""
        self._is_cancelled = True
        if running := self._running.copy():
            self._engine.cancel(job.status.id for job, _ in running.values())
            with suppress(RuntimeError):  # the reader's event loop has closed
                self._mailbox.put(None)

    __del__ = cancel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _next_delta(self, seconds: float) -> Delta | None:
        result = self.take(seconds)
        if isinstance(result, End):
            self.cancel()
            raise self.error_of(result) or AssertionError("pooling gives no deltas")
        if result is not None and result.completion is not None:
            self.add()
        return result
