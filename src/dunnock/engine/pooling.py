"""The job of reading a sequence for its hidden states or logits."""

from bisect import bisect_left

from dunnock.core.loaded import LoadedModel
from dunnock.core.sequences import Chunk, Rows
from dunnock.engine.job import Job, Listener
from dunnock.engine.request import Request
from dunnock.engine.results import Ending
from dunnock.engine.stats import StepReport


class Pooling(Job):
    """Hands a gatherer its rows, each once, even across preemption. It must want at least one."""

    def __init__(
        self, model: LoadedModel, request: Request, index: int = 0, listener: Listener | None = None
    ) -> None:
        super().__init__(request, index, listener)
        assert request.gatherer is not None
        self._gatherer, self._positions = request.gatherer, request.gatherer.positions
        if model.is_causal:  # later tokens change no row that is wanted
            del self.tokens[self._positions[-1] + 1 :]
        self._gathered = 0

    def reusable(self) -> int:
        return self._positions[self._gathered]

    def chunk(self, seq_id: int, most: int, rows: int) -> Chunk:
        start, first, positions = self.computed, self._gathered, self._positions
        logits, types = self.request.gathers_logits, self.request.token_types
        stop = min(start + most, len(self.tokens))
        if logits and first + rows < len(positions):
            stop = min(stop, positions[first + rows])
        wanted = positions[first : bisect_left(positions, stop)]
        return Chunk(
            seq_id,
            start,
            self.tokens[start:stop],
            [position - start for position in wanted] if start else wanted,
            logits=logits,
            # If every row is wanted, the next such text could not use the pages, and they would
            # only push others out of the cache. The prefix key does not cover token types.
            remember=positions[0] > 0 and not any(types or ()),
            token_types=types and types[start:stop],
            layer=self.request.layer,
            adapter=self.request.adapter,
        )

    def advance(self, chunk: Chunk, rows: Rows, report: StepReport) -> Ending | None:
        if chunk.outputs:
            self._gatherer.add(rows.values)
            self._gathered += len(rows.values)
        return "stop" if self._gathered == len(self._positions) else None
