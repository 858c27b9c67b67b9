"""A request as the scheduler sees it: tokens, some of them computed, and a use for the results."""

from abc import ABC, abstractmethod

from dunnock.core.sequences import Chunk
from dunnock.engine.request import BatchRequest, Ending, RequestState, age, enter
from dunnock.engine.stats import StepReport
from dunnock.formats.tensor import Floats


class Job(ABC):
    """Each kind of request is a subclass. The scheduler calls it from one thread at a time."""

    def __init__(self, request: BatchRequest) -> None:
        self.request = request
        self.tokens = list(request.prompt_tokens)  # all that are known so far
        # The scheduler sets the rest.
        self.computed = 0
        self.seq_id: int | None = None  # while it runs
        self.rank = (0, 0)  # lower is more urgent
        self.snapshot_at = 0  # its length at its latest snapshot
        self.has_started = False

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.request.state is RequestState.DECODING

    @property
    def room(self) -> int:
        """How many more tokens it may gain, within the longest sequence."""
        return 0

    @abstractmethod
    def reusable(self) -> int:
        """How many tokens, from the first, it needs no result of. Fewer than all."""

    @abstractmethod
    def chunk(self, seq_id: int, most: int, rows: int) -> Chunk:
        """Its next tokens, at least one and at most `most`, with about `rows` logits at most.

        Unless the model `is_causal`, `most` is all of them, and it must take them all.
        """

    @abstractmethod
    def advance(self, chunk: Chunk, results: Floats, report: StepReport) -> Ending | None:
        """Use the rows that `chunk` asked for, perhaps adding tokens. Says if that ends it."""

    @abstractmethod
    def deliver(self) -> None:
        """Pass on what is new since the last call, without blocking."""

    def finish(self, ending: Ending, error: str | None = None) -> None:
        request = self.request
        request.finish_reason, request.error = ending, error
        request.total_latency = age(request)
        enter(request, RequestState.COMPLETED if error is None else RequestState.FAILED)


Plan = list[tuple[Job, Chunk]]
