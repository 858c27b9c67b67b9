"""The answers that one call of an `LLM` or `AsyncLLM` is waiting for."""

from collections import deque
from dataclasses import replace

from dunnock.engine.generation import Generation, Listener
from dunnock.engine.request import Priority
from dunnock.engine.results import Completion, Delta, Failure
from dunnock.engine.thread import Engine
from dunnock.errors import InferenceError, SchedulerError
from dunnock.sampling.params import SamplingParams

Checked = tuple[list[int], SamplingParams]


class Call:
    """Feeds a list to the engine a few answers at a time, so that no list is too long for the
    queue or keeps other callers waiting behind all of it. One reader drives it.
    """

    def __init__(self, engine: Engine, prompts: list[Checked], priority: Priority) -> None:
        self.prompts = prompts
        self._engine = engine
        self._priority = priority
        choices = [(prompt, choice) for prompt in prompts for choice in range(prompt[1].n)]
        self._unsent = deque(enumerate(choices))
        self._sent: dict[int, int] = {}  # index -> request id, until the answer ends
        self._choices = [choice for _, choice in choices]
        self._completions: dict[int, Completion] = {}

    def __len__(self) -> int:
        return len(self._choices)

    @property
    def is_done(self) -> bool:
        return not self._sent

    def start(self, listener: Listener) -> None:
        """Raises `QueueFull`, if at all, here: later answers take the places of earlier ones."""
        scheduler = self._engine.live_scheduler()
        self._listener = listener
        self._send(min(2 * scheduler.max_concurrent, scheduler.max_queue_size), bounded=True)

    def receive(self, event: Delta | Failure) -> Delta:
        """Take what the listener heard, on the reader's side."""
        if isinstance(event, Failure):
            self.cancel()
            kind = SchedulerError if event.message == self._engine.failure else InferenceError
            raise kind(event.message)
        if event.completion is not None:
            self._completions[event.index] = event.completion
            self._sent.pop(event.index, None)
            self._send(1, bounded=False)
        return event

    def stop(self, index: int) -> None:
        """Cancel one answer that has begun. Its last delta still comes."""
        if index in self._sent:
            self._engine.cancel([self._sent[index]])

    def cancel(self) -> None:
        """Stop all that is unfinished. Takes no lock."""
        self._unsent.clear()
        if self._sent:
            self._engine.cancel(self._sent.values())
            self._sent = {}

    def completions(self) -> list[Completion]:
        """In order, once all have been received."""
        if len(self._completions) < len(self):
            raise SchedulerError("the call was cancelled")
        answers = [self._completions[index] for index in range(len(self))]
        return [
            replace(answer, prompt_logprobs=answers[index - choice].prompt_logprobs)
            for index, (answer, choice) in enumerate(zip(answers, self._choices, strict=True))
        ]

    def _send(self, most: int, *, bounded: bool) -> None:
        jobs = []
        for _ in range(min(most, len(self._unsent))):
            index, (prompt, choice) = self._unsent.popleft()
            model = self._engine.live_scheduler().context.model
            job = Generation(
                model, *prompt, self._priority, choice=choice, index=index, listener=self._listener
            )
            self._sent[index] = job.request.id
            jobs.append(job)
        if jobs:
            self._engine.submit(jobs, bounded=bounded)
