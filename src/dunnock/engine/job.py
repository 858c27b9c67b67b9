"""One answer or pooled text while it runs: its tokens, and how many of them are computed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from dunnock.core.image_encoder import Encoding
from dunnock.core.sequences import Chunk, Rows
from dunnock.engine.request import Request
from dunnock.engine.results import Delta, End, Ending
from dunnock.engine.stats import StepReport
from dunnock.engine.status import BatchRequest, RequestState, age, enter

Listener = Callable[[Delta | End], None]


class Job(ABC):
    """Generation and pooling are subclasses. The batcher calls one from one thread at a time."""

    def __init__(self, request: Request, index: int = 0, listener: Listener | None = None) -> None:
        self.request = request
        self.index = index  # among the jobs that share its listener
        self.listener = listener
        self.status = BatchRequest(priority=request.priority, prompt_tokens=request.tokens)
        self.tokens = list(request.tokens)  # all that are known so far
        # The batcher and its policy set the rest.
        self.computed = 0
        self.seq_id: int | None = None  # while it runs
        self.rank = (0, 0)  # lower is more urgent
        self.has_started = False
        self.recall: Iterator[None] | None = None  # while its prefix is being read from disk
        self.encodings: list[Encoding] = []  # of its next images; dropping one stops its work
        self.unread: tuple[Chunk, Rows] | None = None  # a pass's rows, until it has read them

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.status.state is RequestState.DECODING and self.uncomputed <= 1

    @property
    def room(self) -> int:
        """How many more tokens it may gain."""
        return self.request.max_tokens - len(self.status.generated_tokens)

    @property
    def image_failure(self) -> str | None:
        """Why the tower could not encode one of its images."""
        return next((each.failure for each in self.encodings if each.failure), None)

    @property
    def is_slow(self) -> bool:
        """Whether `advance` is likely to take long enough for other requests to notice."""
        return False

    @abstractmethod
    def reusable(self) -> int:
        """The length of the prefix that the cache may supply, since it needs none of its rows."""

    @abstractmethod
    def chunk(self, seq_id: int, most: int, rows: int) -> Chunk:
        """Its next tokens, at least one and at most `most`, with about `rows` logits at most.

        For an encoder, `most` is all of them, and it must take them all.
        """

    @abstractmethod
    def advance(self, chunk: Chunk, rows: Rows, report: StepReport) -> Ending | None:
        """Read the rows that `chunk` asked for, perhaps adding tokens. Says if that ends it."""

    def finish(self, ending: Ending, error: str | None = None) -> None:
        status, self.encodings = self.status, []
        status.finish_reason, status.error = ending, error
        status.total_latency = age(status)
        enter(status, RequestState.COMPLETED if error is None else RequestState.FAILED)

    def deliver(self) -> None:
        """Tell the listener what is new since the last call, without blocking."""
        if self.listener is not None and (ending := self.status.finish_reason):
            self.listener(End(self.index, ending, self.status.error))


Plan = list[tuple[Job, Chunk]]
