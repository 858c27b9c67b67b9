"""Texts on their way through the engine, a group at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress

from dunnock.engine.pooling import Pooling
from dunnock.engine.request import BatchRequest, Priority
from dunnock.engine.thread import Engine
from dunnock.errors import (
    DunnockError,
    InferenceError,
    InvalidRequest,
    SchedulerError,
    StringToTokenError,
)
from dunnock.formats.tensor import Floats
from dunnock.pooling.task import Part
from dunnock.pooling.work import Item
from dunnock.stopping import WAKE_SECONDS

Outcome = Floats | DunnockError

_GROUP_TEXTS = 32
_MOST_GROUPS = 8  # in the engine at once, so that no call fills the queue or holds up another
_AHEAD_TOKENS = 1 << 16  # tokenized and not yet sent: a bad text is found long before its turn
_TEXT_COST = 32  # what a text counts for there, beside its tokens


class _Group:
    """Its reader is woken once, when the last of its jobs has ended."""

    def __init__(self) -> None:
        self.entries: list[tuple[Item, list[Part] | DunnockError, list[Pooling]]] = []
        self.jobs: list[Pooling] = []
        self.tokens = 0
        self.pending: set[int] = set()
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()  # so that a reader who gives up cannot cancel it

    @property
    def cost(self) -> int:
        return self.tokens + _TEXT_COST * len(self.entries)


class Run:
    """One reader drives it: `advance`, take from `outcomes`, wait, and again. Any thread cancels.

    A text that is refused or fails ends the run, unless `keep_going` makes that its outcome.
    """

    def __init__(
        self,
        engine: Engine,
        items: Iterable[Item],
        priority: Priority,
        *,
        keep_going: bool = False,
        most_values: int | None = None,
    ) -> None:
        context = engine.live_scheduler().context
        self.outcomes: deque[Outcome] = deque()  # in the order of the items
        self.tokens = 0  # of the items that have been read
        self._engine, self._priority, self._keep_going = engine, priority, keep_going
        self._most_values, self._values = most_values, 0
        self._is_causal = context.model.is_causal
        self._step_tokens = context.max_batch_len
        self._items: Iterator[Item] | None = iter(items)
        self._ready: deque[_Group] = deque()
        self._sent: deque[_Group] = deque()
        self._unfinished: set[int] = set()
        self._has_started = self._is_cancelled = False

    def __iter__(self) -> Iterator[Outcome]:
        """Drive it on this thread."""
        with closing(self):
            while True:
                waiting = self.advance()
                while self.outcomes:
                    yield self.outcomes.popleft()
                if waiting is None:
                    return
                with suppress(TimeoutError):
                    waiting.result(WAKE_SECONDS)

    def advance(self) -> Future[None] | None:
        """Tokenize, send and conclude what can be. Returns what to wait for; None at the end."""
        while not self._is_cancelled:
            while self._ready and self._has_room():
                self._send(self._ready.popleft())
            if self._sent and self._sent[0].done.done():
                if len(self.outcomes) >= _GROUP_TEXTS * _MOST_GROUPS:
                    return self._sent[0].done
                self._conclude(self._sent.popleft())
            elif self._items is not None and sum(g.cost for g in self._ready) < _AHEAD_TOKENS:
                self._ready.append(self._read(self._items))
            else:
                return self._sent[0].done if self._sent else None
        self.close()  # for what was sent while another thread closed it
        raise SchedulerError("the call was cancelled")

    def close(self) -> None:
        """Cancel all that is unfinished."""
        self._is_cancelled = True
        if unfinished := self._unfinished.copy():
            self._engine.cancel(unfinished)

    def _has_room(self) -> bool:
        """There is enough for two steps, so the engine never waits for this thread."""
        if len(self._sent) >= _MOST_GROUPS:
            return False
        return sum(group.tokens for group in list(self._sent)[1:]) < 2 * self._step_tokens

    def _read(self, items: Iterator[Item]) -> _Group:
        group = _Group()

        def on_end(request: BatchRequest) -> None:
            self._unfinished.discard(request.id)
            group.pending.discard(request.id)
            if not group.pending and not group.done.done():
                group.done.set_result(None)

        for item in items:
            try:
                parts = item.task.parts(item.text)
            except (InvalidRequest, StringToTokenError) as error:
                group.entries.append((item, self._fault(item, error), []))
            else:
                self._count(item, parts)
                logits = item.task.logit_ids is not None
                jobs = [
                    Pooling(part, self._priority, on_end, is_causal=self._is_causal, logits=logits)
                    for part in parts
                    if part[1].positions
                ]
                group.entries.append((item, parts, jobs))
                group.jobs += jobs
                group.tokens += sum(len(piece.tokens) for piece, _ in parts)
            if len(group.entries) == _GROUP_TEXTS or group.tokens >= self._step_tokens:
                break
        else:
            self._items = None
        self.tokens += group.tokens
        return group

    def _count(self, item: Item, parts: list[Part]) -> None:
        if self._most_values is None:
            return
        self._values += item.task.size * (1 if item.task.methods else len(parts[0][1].positions))
        if self._values > self._most_values:
            raise InvalidRequest(
                f"the results would hold over {self._most_values} numbers, "
                f"from {item.kind} {item.number} on; send fewer texts at a time"
            )

    def _send(self, group: _Group) -> None:
        self._sent.append(group)
        if not group.jobs:
            group.done.set_result(None)
            return
        group.pending.update(job.request.id for job in group.jobs)
        self._unfinished |= group.pending
        # Only the start of a call can find the queue full. The rest takes the places it leaves.
        room = self._engine.live_scheduler().max_queue_size
        first = 0 if self._has_started else min(room, _GROUP_TEXTS)
        self._has_started = True
        for jobs, bounded in ((group.jobs[:first], True), (group.jobs[first:], False)):
            if jobs:
                self._engine.submit(jobs, bounded=bounded)

    def _conclude(self, group: _Group) -> None:
        for item, parts, jobs in group.entries:
            try:
                for job in jobs:
                    self._raise_failure(job.request)
                outcome = parts if isinstance(parts, DunnockError) else item.task.result(parts)
            except InferenceError as error:
                outcome = self._fault(item, error)
            self.outcomes.append(outcome)
        group.entries.clear()  # its jobs refer back to it, so this frees them without the collector
        group.jobs.clear()

    def _raise_failure(self, request: BatchRequest) -> None:
        if request.error is not None:
            is_stopped = (
                request.finish_reason == "cancelled" or request.error == self._engine.failure
            )
            raise (SchedulerError if is_stopped else InferenceError)(request.error)

    def _fault(self, item: Item, error: DunnockError) -> DunnockError:
        if self._keep_going:
            return error.with_traceback(None)
        error.args = (f"{item.kind} {item.number}: {error}",)
        raise error
