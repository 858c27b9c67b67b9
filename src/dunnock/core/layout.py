"""The shapes and sizes of what sequences keep, as the executor's seam and dumps hold it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dunnock.core.executor import PAGE_TOKENS, ring_pages
from dunnock.core.kv_blocks import BLOCK_TYPES, rotated_blocks
from dunnock.core.sequences import MOST_DRAFTS
from dunnock.errors import ContextBuilderError, InvalidRequest
from dunnock.formats import quants
from dunnock.models.network import Network, Stateful
from dunnock.models.ops import Convolution, Heads, Recurrence

_FLOAT = np.dtype("<f4")
_BYTE = np.dtype("u1")
_KV_DTYPES: dict[str, np.dtype] = {"f16": np.dtype("<f2"), "f32": _FLOAT}
_BLOCK_VALUES = 32  # which follow a float16 scale

Views = tuple[list[np.ndarray], list[np.ndarray]]  # the network's caches, and its states


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Layout:
    network: Network
    kv_type: str

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values in pages."""
        odd = [heads.size for heads in self.network.parts(Heads) if heads.size % _BLOCK_VALUES]
        if odd and self.kv_type in BLOCK_TYPES:
            raise ContextBuilderError(
                f"kv_type {self.kv_type} needs a head size that is a multiple of {_BLOCK_VALUES}, "
                f"and this model's is {odd[0]}"
            )
        return sum(self._cache(heads, 1).nbytes for heads in self.network.caches)

    def slot_bytes(self, step_tokens: int, longest: int) -> int:
        """About the most that one sequence's states take in an executor, with their drafts."""
        total = 0
        for layer in self.network.states:
            if isinstance(layer, Heads):
                tokens = PAGE_TOKENS * ring_pages(layer.window or 0, step_tokens, longest)
                total += self._cache(layer, tokens).nbytes
            elif isinstance(layer, Recurrence):
                draft = 4 * layer.count * (2 * layer.key_size + layer.value_size)
                total += self._state(layer, longest).nbytes + (MOST_DRAFTS + 1) * draft
            else:
                total += self._state(layer, longest).nbytes + MOST_DRAFTS * layer.weight[0].nbytes
        return total

    def snapshot_bytes(self, length: int) -> int:
        return sum(self._state(layer, length).nbytes for layer in self.network.states)

    def empty_snapshot(self, length: int) -> list[np.ndarray]:
        return [np.empty(*self._state(layer, length)) for layer in self.network.states]

    def dump_bytes(self, length: int) -> int:
        return sum(array.nbytes for array in self._dumped(length))

    def dump_views(self, length: int, state: memoryview) -> Views:
        views, start = [], 0
        for array in self._dumped(length):
            part = state[start : (start := start + array.nbytes)]
            views.append(np.frombuffer(part, array.dtype).reshape(array.shape))
        return views[: len(self.network.caches)], views[len(self.network.caches) :]

    def checked_dump_views(self, length: int, state: memoryview) -> Views:
        if len(state) != self.dump_bytes(length):
            raise InvalidRequest(f"the dump's keys and values are not those of {length} tokens")
        caches, states = self.dump_views(length, state)
        for view in caches + states:
            floats = view
            if view.dtype == _BYTE:
                floats = view.reshape(-1, self._row_bytes(_BLOCK_VALUES)).view("<f2")[:, 0]
            if not np.isfinite(floats).all():
                raise InvalidRequest("the dump holds keys or values that are not finite")
        return caches, states

    def rotated_dump(self, length: int, state: memoryview) -> memoryview:
        """A quantized cache's dump for a backend that rotates its blocks, or the other way."""
        copy = memoryview(bytearray(state))
        caches, states = self.checked_dump_views(length, copy)
        for view in caches + states:
            if view.dtype == _BYTE and view.size:
                view[:] = rotated_blocks(view, self.kv_type)
        return copy

    def _dumped(self, length: int) -> list[_Array]:
        states = [self._state(layer, length) for layer in self.network.states if length]
        return [self._cache(heads, length) for heads in self.network.caches] + states

    def _cache(self, heads: Heads, tokens: int) -> _Array:
        size = self._row_bytes(heads.size) if self.kv_type in BLOCK_TYPES else heads.size
        return _Array((2, tokens, heads.kv_count, size), _KV_DTYPES.get(self.kv_type, _BYTE))

    def _row_bytes(self, values: int) -> int:
        return values // _BLOCK_VALUES * quants.block_size(BLOCK_TYPES[self.kv_type])[1]

    def _state(self, layer: Stateful, length: int) -> _Array:
        if isinstance(layer, Heads):
            return self._cache(layer, min(length, (layer.window or 0) - 1))
        if isinstance(layer, Convolution):
            taps, width = layer.weight.shape
            return _Array((taps - 1, width), _FLOAT)
        return _Array((layer.count, layer.key_size, layer.value_size), _FLOAT)
