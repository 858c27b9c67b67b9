"""A job's progress, as its caller sees it."""

import time
from dataclasses import dataclass, field
from enum import Enum
from itertools import count

from dunnock.engine.request import Priority
from dunnock.engine.results import Ending
from dunnock.sampling.logprobs import Logprob

_ids = count(1)


class RequestState(Enum):
    WAITING = "waiting"
    PREFILLING = "prefilling"
    DECODING = "decoding"
    COMPLETED = "completed"
    FAILED = "failed"


@dataclass(eq=False, kw_only=True)
class BatchRequest:
    """One answer's progress. The scheduler writes it, and any thread may read it."""

    id: int = field(default_factory=_ids.__next__)
    priority: Priority
    state: RequestState = RequestState.WAITING
    finish_reason: Ending | None = None
    error: str | None = None
    stop_string: str | None = field(default=None, repr=False)  # the one that has ended it
    prompt_tokens: list[int] = field(repr=False)
    generated_tokens: list[int] = field(default_factory=list, repr=False)
    text: str = field(default="", repr=False)  # set when it finishes
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    prompt_logprobs: list[Logprob | None] | None = field(default=None, repr=False)
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    other_choices: tuple["BatchRequest", ...] = field(default=(), repr=False)  # on the first of n
    time_to_first_token: float | None = None  # seconds from submission, as is the next
    total_latency: float | None = None
    _history: list[tuple[RequestState, float]] = field(
        default_factory=lambda: [(RequestState.WAITING, time.perf_counter())],
        init=False,
        repr=False,
    )

    @property
    def is_finished(self) -> bool:
        return self.state is RequestState.COMPLETED or self.state is RequestState.FAILED


def enter(request: BatchRequest, state: RequestState) -> None:
    if state is not request.state:
        request._history.append((state, time.perf_counter()))
        request.state = state


def history(request: BatchRequest) -> list[tuple[RequestState, float]]:
    """Each state that it has entered since its submission, and when, by `time.perf_counter`."""
    return request._history.copy()


def finished_at(request: BatchRequest) -> float:
    return request._history[-1][1]


def age(request: BatchRequest) -> float:
    """Seconds since its submission."""
    return time.perf_counter() - request._history[0][1]
