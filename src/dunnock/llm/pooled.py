"""From texts to pooling requests, and from those requests' ends to each text's result."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from dunnock.core.sequences import Adapter
from dunnock.engine.engine import Engine
from dunnock.engine.request import Priority, Request, checked_priority
from dunnock.engine.results import End
from dunnock.engine.stream import ResultStream
from dunnock.errors import (
    DunnockError,
    InferenceError,
    InvalidRequest,
    SchedulerError,
    StringToTokenError,
)
from dunnock.formats.tensor import Floats
from dunnock.pooling.task import Part
from dunnock.pooling.work import Item, PoolingWork
from dunnock.stopping import WAKE_SECONDS, heed_stop

T = TypeVar("T")
Outcome = Floats | DunnockError
Compute = Callable[[Callable[[], Any]], Awaitable[Any]]

_GROUP_TOKENS = 2048  # this many are tokenized at a time, and then the engine is fed
_AHEAD_TOKENS = 1 << 16  # tokenizing runs this far ahead, so that a bad text is found early
_TEXT_COST = 32  # toward both limits, each text counts as this many more tokens


class PooledTexts:
    """Each text's outcome, in order. The texts are read only a little ahead.

    A text that is refused or fails raises, unless `keep_going` makes the error its outcome.
    """

    def __init__(
        self,
        engine: Engine,
        items: Iterable[Item],
        priority: object = Priority.NORMAL,
        *,
        keep_going: bool = False,
        most_values: int | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self._adapter = adapter
        self.tokens = 0  # of the texts that have been read
        self._priority, self._keep_going = checked_priority(priority), keep_going
        self._most_values, self._values = most_values, 0
        self.stream = ResultStream(engine)
        self._items: Iterator[Item] | None = iter(items)
        # Each unfinished text, with its parts or refusal, its jobs' indexes and its cost.
        self._texts: deque[tuple[Item, list[Part] | DunnockError, range, int]] = deque()
        self._jobs = self._cost = 0
        self._ends: dict[int, End] = {}

    @property
    def is_done(self) -> bool:
        return self._items is None and not self._texts

    def __iter__(self) -> Iterator[Outcome]:
        with self.stream:
            while not self.is_done:
                yield from self.advance(WAKE_SECONDS)

    def advance(self, seconds: float = 0) -> Iterator[Outcome]:
        """The outcomes that are ready. It waits up to `seconds` only if it has nothing to do."""
        while not self.is_done:
            heed_stop()
            is_ahead = self._items is None or self._cost >= _AHEAD_TOKENS
            while isinstance(end := self.stream.take(seconds * is_ahead), End):
                self._ends[end.index], seconds = end, 0
            self.stream.add(() if is_ahead else self._read_group())
            while self._texts and all(job in self._ends for job in self._texts[0][2]):
                yield self._conclude(*self._texts.popleft())
            if self._texts and self.stream.is_done:
                raise SchedulerError("the call was cancelled")
            if self._items is None or self._cost >= _AHEAD_TOKENS:
                return

    def _read_group(self) -> list[Request]:
        requests: list[Request] = []
        stop = self._cost + _GROUP_TOKENS
        for item in self._items or ():
            parts: list[Part] | DunnockError
            try:
                parts = item.task.parts(item.text)
            except (InvalidRequest, StringToTokenError) as error:
                parts, own, tokens = self._fault(item, error), [], 0
            else:
                self._count_values(item, parts)
                own = [self._request(item, part) for part in parts if part[1].positions]
                tokens = sum(len(piece.tokens) for piece, _ in parts)
            jobs = range(self._jobs, self._jobs + len(own))
            self._texts.append((item, parts, jobs, tokens + _TEXT_COST))
            self._jobs, self._cost = jobs.stop, self._cost + tokens + _TEXT_COST
            self.tokens += tokens
            requests += own
            if self._cost >= stop:
                break
        else:
            self._items = None
        return requests

    def _request(self, item: Item, part: Part) -> Request:
        piece, gatherer = part
        return Request(
            tokens=piece.tokens,
            priority=self._priority,
            token_types=piece.types,
            adapter=self._adapter,
            gatherer=gatherer,
            gathers_logits=item.task.logit_ids is not None,
            layer=item.task.layer,
        )

    def _count_values(self, item: Item, parts: list[Part]) -> None:
        self._values += item.task.size * (1 if item.task.methods else len(parts[0][1].positions))
        if self._most_values is not None and self._values > self._most_values:
            raise InvalidRequest(
                f"the results would hold over {self._most_values} numbers, "
                f"from {item.kind} {item.number} on; send fewer texts at a time"
            )

    def _conclude(
        self, item: Item, parts: list[Part] | DunnockError, jobs: range, cost: int
    ) -> Outcome:
        self._cost -= cost
        errors = [self.stream.error_of(self._ends.pop(job)) for job in jobs]
        try:
            if error := next(filter(None, errors), None):
                raise error
            return parts if isinstance(parts, DunnockError) else item.task.result(parts)
        except InferenceError as error:
            return self._fault(item, error)

    def _fault(self, item: Item, error: DunnockError) -> DunnockError:
        if self._keep_going:
            return error.with_traceback(None)
        error.args = (f"{item.kind} {item.number}: {error}",)
        raise error


async def pool(
    engine: Engine,
    work: PoolingWork[T],
    priority: object,
    compute: Compute,
    most_values: int | None,
    adapter: Adapter | None,
) -> tuple[T, int]:
    """The result, and the tokens read.

    `compute` takes work off the event loop. Results may hold `most_values` numbers in all.
    """
    texts = PooledTexts(engine, work.items, priority, most_values=most_values, adapter=adapter)
    results: list[Floats] = []

    def advance() -> T | None:
        results.extend(cast(Iterator[Floats], texts.advance()))
        return work.conclude(results) if texts.is_done else None

    with texts.stream:
        while (result := await compute(advance)) is None:
            await texts.stream.wait()
    return result, texts.tokens
