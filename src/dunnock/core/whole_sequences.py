"""Sequences of an encoder, in which every token sees every other. Only their ids are kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import numpy as np

from dunnock.core.executor import Capacity, KvType, Program
from dunnock.core.sequences import VERSION, Chunk, Limits
from dunnock.core.steps import build_step, check_chunks, check_length, split_result
from dunnock.errors import DecodeError, InvalidRequest, UnsupportedModel
from dunnock.formats.tensor import Floats
from dunnock.models.network import Network


class KeptIds(ABC):
    """Implements `Sequences`. A sequence is computed in one pass, and cannot be continued."""

    version = VERSION
    reuse_unit = 0

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._live: dict[int, Sequence[int]] = {}

    @abstractmethod
    def _check(self, chunks: Sequence[Chunk]) -> None:
        """As `check_chunks` does."""

    @abstractmethod
    def _compute(self, chunks: Sequence[Chunk]) -> list[Floats]: ...

    def forward(self, chunks: Sequence[Chunk]) -> list[Floats]:
        self._check(chunks)
        for chunk in chunks:
            if chunk.start or self.tokens(chunk.seq_id):
                raise DecodeError(
                    f"sequence {chunk.seq_id} cannot be continued: this model's tokens see those "
                    "after them, so it takes a whole sequence at once, from position 0"
                )
        check_length(chunks, self._longest)
        rows = self._compute(chunks)
        self._live.update({chunk.seq_id: list(chunk.tokens) for chunk in chunks})
        return rows

    def tokens(self, seq_id: int) -> Sequence[int]:
        return self._live.get(seq_id, ())

    def used(self) -> int:
        return 0

    def cached(self) -> int:
        return 0

    def truncate(self, seq_id: int, length: int) -> None:
        self._live[seq_id] = self.tokens(seq_id)[:length]

    def fork(self, source: int, target: int) -> None:
        self._live[target] = self.tokens(source)

    def reuse(self, seq_id: int, tokens: Sequence[int]) -> int:
        return 0

    def dump(self, seq_id: int) -> bytes:
        return b""

    def restore(self, seq_id: int, tokens: list[int], state: memoryview) -> None:
        if len(state):
            raise InvalidRequest("the dump holds keys and values, and this model keeps none")
        self._live[seq_id] = tokens


class WholeSequences(KeptIds):
    def __init__(self, network: Network, program: Program, limits: Limits) -> None:
        if network.caches:
            raise UnsupportedModel("the model mixes causal and bidirectional attention")
        super().__init__(min(network.max_length, limits.n_ctx))
        self._network = network
        self._limits = limits
        self._executor = program.executor(
            Capacity(limits.n_batch, limits.n_seq_max, 0, cast(KvType, limits.kv_type))
        )

    def _check(self, chunks: Sequence[Chunk]) -> None:
        check_chunks(chunks, self._network, self._limits)

    def _compute(self, chunks: Sequence[Chunk]) -> list[Floats]:
        step = build_step(chunks, np.zeros((len(chunks), 0), np.int32))
        return split_result(chunks, self._executor.forward(step))
