"""What the rest of the package asks of a scheduler, beyond its public calls."""

from collections.abc import Callable, Sequence

from dunnock.engine.drafts import Drafter
from dunnock.engine.job import Job
from dunnock.engine.request import BatchRequest, Ending
from dunnock.engine.scheduler import Scheduler
from dunnock.engine.speculation import Speculation
from dunnock.engine.stats import StepReport


class HostedScheduler(Scheduler):
    def enqueue(self, jobs: Sequence[Job], *, bounded: bool = True) -> None:
        """Queue all of the jobs or none. Unless `bounded`, the queue always has room."""
        self._enqueue(jobs, bounded=bounded)

    def draft_with(self, drafter: Drafter | None) -> None:
        """Speculate from the next step on, or stop."""
        self._policy.speculation = None if drafter is None else Speculation(drafter)

    def on_step(self, hook: Callable[[StepReport], None] | None) -> None:
        """Call `hook` after each step or cancellation, on the thread that made it."""
        self._on_step = hook

    def unfinished(self) -> list[BatchRequest]:
        """The requests that wait or run, in order of arrival."""
        with self._books:
            return [job.request for job in self._jobs.values()]

    def close(self, ending: Ending, why: str) -> None:
        """End every request and refuse new ones, without relying on the context."""
        with self._turn:
            with self._books:
                self._closed = why
                jobs = list(self._jobs.values())
            self._policy.waiting.clear()
            self._policy.running.clear()
            for job in jobs:
                self._record_end(job, ending, why)
            self._kv_used = self._kv_cached = 0
            self._publish()
