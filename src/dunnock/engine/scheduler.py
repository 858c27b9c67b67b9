"""Continuous batching that its caller steps by hand."""

import threading
from collections.abc import Sequence

from dunnock.checks import shown, whole
from dunnock.core.context import Context
from dunnock.engine.batcher import Batcher
from dunnock.engine.generation import Generation
from dunnock.engine.request import Priority, checked_params, longest_sequence, prompt_requests
from dunnock.engine.stats import SchedulerStats
from dunnock.engine.status import BatchRequest, finished_at
from dunnock.errors import InvalidRequest, RequestNotFound
from dunnock.sampling.params import SamplingParams
from dunnock.stopping import deferring_signals


class Scheduler:
    """Runs requests in the empty sequences of a context. Any thread may call any method."""

    def __init__(
        self, context: Context, *, max_concurrent: int = 16, max_queue_size: int = 1024
    ) -> None:
        if not isinstance(context, Context):
            why = f"a Scheduler needs a Context, not {shown(context)}"
            raise InvalidRequest(why, param="context")
        self.context = context
        self.max_concurrent = whole("max_concurrent", max_concurrent, 1, None, InvalidRequest)
        self.max_queue_size = whole("max_queue_size", max_queue_size, 1, None, InvalidRequest)
        self.max_model_len = longest_sequence(context)
        self._batcher = Batcher(context, self.max_concurrent, self.max_queue_size)
        self._lock = threading.Lock()
        self._requests: dict[int, BatchRequest] = {}  # until they are drained

    def submit(
        self,
        tokens: Sequence[int] | str,
        params: SamplingParams | None = None,
        *,
        priority: Priority | int = Priority.NORMAL,
    ) -> BatchRequest:
        """Queue a prompt. With `n` above 1, the result has the rest as its `other_choices`."""
        [request] = prompt_requests(self.context, [tokens], checked_params(params), priority)
        jobs = [Generation(self.context.model, request, i) for i in range(request.params.n)]
        jobs[0].status.other_choices = tuple(job.status for job in jobs[1:])
        with deferring_signals(), self._lock:
            self._batcher.enqueue(jobs)
            self._requests.update((job.status.id, job.status) for job in jobs)
        return jobs[0].status

    def step(self) -> list[BatchRequest]:
        """One forward pass for everything that runs. Returns the requests that ended in it."""
        with deferring_signals():
            return self._batcher.step()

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
        with deferring_signals():
            self._batcher.cancel(ids)
        return bool(ids)

    def get_result(self, request_id: int) -> BatchRequest | None:
        """The request if it has finished, else None. It is kept until `drain_completed`."""
        request = self._request(request_id)
        return request if request.is_finished else None

    def drain_completed(self) -> list[BatchRequest]:
        """Return and forget the requests that have finished, failed ones too."""
        with self._lock:
            ids = [each.id for each in self._requests.values() if each.is_finished]
            return sorted(map(self._requests.pop, ids), key=finished_at)

    @property
    def is_idle(self) -> bool:
        return self._batcher.is_idle

    def stats(self) -> SchedulerStats:
        return self._batcher.stats()

    def _request(self, request_id: int) -> BatchRequest:
        with self._lock:
            if isinstance(request_id, int) and (request := self._requests.get(request_id)):
                return request
        raise RequestNotFound(f"there is no request with the id {shown(request_id)}")
