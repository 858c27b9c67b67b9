"""A request as its caller sees it."""

import time
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from itertools import count
from typing import Literal

from dunnock.engine.results import FinishReason
from dunnock.sampling.logprobs import Logprob

_ids = count(1)

Ending = FinishReason | Literal["error"]


class Priority(IntEnum):
    """Lower goes first. Long waiting raises a request, so that none starves."""

    CRITICAL = -2
    HIGH = -1
    NORMAL = 0
    LOW = 1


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
    prompt_tokens: list[int] = field(repr=False)
    generated_tokens: list[int] = field(default_factory=list, repr=False)
    text: str = field(default="", repr=False)  # set when it finishes
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    prompt_logprobs: list[Logprob | None] | None = field(default=None, repr=False)
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    other_choices: tuple["BatchRequest", ...] = field(default=(), repr=False)  # on the first of n
    submitted_at: float = field(default_factory=time.perf_counter, repr=False)
    time_to_first_token: float | None = None  # seconds from submission, as is the next
    total_latency: float | None = None
    # Each later state, with its time on the clock of `submitted_at`. Provisional.
    changes: list[tuple[RequestState, float]] = field(default_factory=list, repr=False)

    def enter(self, state: RequestState) -> None:
        """For the scheduler."""
        if state is not self.state:
            self.changes.append((state, time.perf_counter()))
            self.state = state

    @property
    def is_finished(self) -> bool:
        return self.state is RequestState.COMPLETED or self.state is RequestState.FAILED
