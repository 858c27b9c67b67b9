"""The job of reading a sequence for its hidden states or logits."""

from bisect import bisect_left
from collections.abc import Callable

from dunnock.core.sequences import Chunk
from dunnock.engine.job import Job
from dunnock.engine.request import BatchRequest, Ending, Priority
from dunnock.engine.stats import StepReport
from dunnock.formats.tensor import Floats
from dunnock.pooling.task import Part


class Pooling(Job):
    """Hands a gatherer its rows, each once, even across preemption. It must want at least one."""

    def __init__(
        self,
        part: Part,
        priority: Priority,
        on_end: Callable[[BatchRequest], None],
        *,
        is_causal: bool,
        logits: bool,
    ) -> None:
        piece, self._gatherer = part
        self._positions = self._gatherer.positions
        super().__init__(BatchRequest(priority=priority, prompt_tokens=piece.tokens))
        if is_causal:  # later tokens change no row that is wanted
            del self.tokens[self._positions[-1] + 1 :]
        self._types = piece.types
        self._on_end = on_end
        self._is_causal, self._logits = is_causal, logits
        self._gathered = 0

    def reusable(self) -> int:
        return self._positions[self._gathered] if self._is_causal else 0

    def chunk(self, seq_id: int, most: int, rows: int) -> Chunk:
        start, first, positions = self.computed, self._gathered, self._positions
        stop = min(start + most, len(self.tokens))
        if self._logits and first + rows < len(positions):
            stop = min(stop, positions[first + rows])
        wanted = positions[first : bisect_left(positions, stop)]
        return Chunk(
            seq_id,
            start,
            self.tokens[start:stop],
            [position - start for position in wanted] if start else wanted,
            logits=self._logits,
            # If every row is wanted, the next such text could not use the pages, and they would
            # only push others out of the cache.
            remember=self._is_causal and positions[0] > 0,
            token_types=self._types and self._types[start:stop],
        )

    def advance(self, chunk: Chunk, results: Floats, report: StepReport) -> Ending | None:
        if chunk.outputs:
            self._gatherer.add(results)
            self._gathered += len(results)
        return "stop" if self._gathered == len(self._positions) else None

    def deliver(self) -> None:
        if self.request.is_finished:
            self._on_end(self.request)
