"""An encoder's sequences, in which every token sees every other. Only their ids are kept."""

from collections.abc import Callable, Sequence

from dunnock.core.sequences import VERSION, Chunk, Rows
from dunnock.core.steps import Bounds, check_chunks
from dunnock.errors import DecodeError, InvalidRequest


class EncoderSequences:
    """Implements `Sequences`. A sequence is computed in one pass, and cannot be continued."""

    version = VERSION
    reuse_unit = 0
    needs_snapshots = False

    def __init__(self, bounds: Bounds, compute: Callable[[Sequence[Chunk]], list[Rows]]) -> None:
        self._bounds = bounds
        self._compute = compute
        self._tokens: dict[int, Sequence[int]] = {}

    def forward(self, chunks: Sequence[Chunk]) -> list[Rows]:
        for chunk in chunks:
            if chunk.start or self.tokens(chunk.seq_id):
                raise DecodeError(
                    f"sequence {chunk.seq_id} cannot be continued: this model's tokens see those "
                    "after them, so it takes a whole sequence at once, from position 0"
                )
        check_chunks(chunks, self._bounds, self.tokens, None)
        rows = self._compute(chunks)
        self._tokens.update({chunk.seq_id: list(chunk.tokens) for chunk in chunks})
        return rows

    def tokens(self, seq_id: int) -> Sequence[int]:
        return self._tokens.get(seq_id, ())

    def used(self) -> int:
        return 0

    def cached(self) -> int:
        return 0

    def truncate(self, seq_id: int, length: int) -> None:
        self._tokens[seq_id] = self.tokens(seq_id)[:length]

    def fork(self, source: int, target: int) -> None:
        self._tokens[target] = self.tokens(source)

    def reuse(self, seq_id: int, tokens: Sequence[int], spans: Sequence[object] = ()) -> int:
        return 0

    def dump(self, seq_id: int) -> bytes:
        return b""

    def restore(self, seq_id: int, tokens: list[int], state: memoryview) -> None:
        if len(state):
            raise InvalidRequest("the dump holds keys and values, and this model keeps none")
        self._tokens[seq_id] = tokens
