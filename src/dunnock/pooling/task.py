"""How one pooling call turns an input into sequences, and their rows into its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dunnock.errors import InferenceError
from dunnock.formats.tensor import Floats
from dunnock.pooling import heads
from dunnock.pooling.inputs import InputEncoder, Piece
from dunnock.pooling.methods import Gatherer, Pool, TokenRows

Part = tuple[Piece, Gatherer]  # a sequence to compute, and what collects its output rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """A call's resolved settings, made by `Pooler.task`. One thread uses it at a time."""

    inputs: InputEncoder
    methods: Sequence[str]  # pooling methods; with none, each token keeps its row
    step_tag_id: int | None = None  # without `methods`: keep this token's rows alone
    logit_ids: Sequence[int] | None = None  # gather these logits in place of hidden states
    layer: int | None = None  # gather the states after so many layers in place of the final ones
    padding: int | None = None  # LAST pools the last token that is not this one
    width: int  # of a gathered row or pooled vector
    layers: Sequence[heads.Layer]  # applied to each piece
    columns: slice | list[int]  # which of their outputs to keep
    last_layers: Sequence[heads.Layer]  # applied to those, once the pieces are averaged

    @cached_property
    def size(self) -> int:
        """The length of a result's last axis."""
        return len(np.empty(heads.output_width(self.layers, self.width))[self.columns])

    def parts(self, item: object) -> list[Part]:
        """The sequences to compute for a text or a pair. Raises if it is refused."""
        return [(piece, self._gatherer(piece)) for piece in self.inputs.pieces(item)]

    def result(self, parts: Sequence[Part]) -> Floats:
        """Call this once every gatherer has its rows. A text with no tokens pools to zeros."""
        with np.errstate(all="ignore"):
            each = [heads.apply(self.layers, self._gathered(gatherer)) for _, gatherer in parts]
            values = each[0]
            if len(each) > 1:
                weights = [len(piece.tokens) for piece, _ in parts]
                values = np.average(each, axis=0, weights=weights).astype(np.float32)
            values = heads.apply(self.last_layers, np.ascontiguousarray(values[..., self.columns]))
        if not np.isfinite(values).all():
            raise InferenceError("the model's output for this input is not finite")
        return values

    def _gatherer(self, piece: Piece) -> Gatherer:
        positions: Sequence[int] = range(len(piece.tokens))
        if self.methods and self.logit_ids is None:
            stop = len(piece.tokens)
            while stop > piece.start + 1 and piece.tokens[stop - 1] == self.padding:
                stop -= 1
            return Pool(self.methods, piece.start, stop)
        if self.methods:
            positions = positions[-1:]
        elif self.step_tag_id is not None:
            positions = [at for at, token in enumerate(piece.tokens) if token == self.step_tag_id]
        return TokenRows(positions, self.logit_ids)

    def _gathered(self, gatherer: Gatherer) -> Floats:
        if not gatherer.positions:
            return np.zeros(self.width if self.methods else (0, self.width), np.float32)
        return gatherer.result().reshape(-1) if self.methods else gatherer.result()
