"""The memory of the KV cache, laid out as `kernels.cache` describes."""

from collections.abc import Iterator, Sequence

import numpy as np

from dunnock import machine
from dunnock.core.executor import PAGE_TOKENS, KvType
from dunnock.formats.tensor import Bytes
from dunnock.models.ops import Heads


class Pages:
    def __init__(self, layers: Sequence[Heads], count: int, kv_type: KvType) -> None:
        self._dtype = np.dtype(np.float32 if kv_type == "f32" else np.float16)
        self._shares: dict[Heads, slice] = {}
        self.stride = 0
        for heads in layers:
            size = 2 * PAGE_TOKENS * heads.kv_count * heads.size * self._dtype.itemsize
            self._shares[heads] = slice(self.stride, self.stride + size)
            self.stride += size
        self._memory = machine.allocate(count * self.stride).reshape(count, self.stride)

    def share(self, heads: Heads, page: int = 0) -> Bytes:
        return self._memory[page, self._shares[heads]]

    def read(self, page: int) -> list[np.ndarray]:
        return [np.stack(halves) for halves in self._views(page)]

    def write(self, page: int, layers: list[np.ndarray]) -> None:
        for (keys, values), layer in zip(self._views(page), layers, strict=True):
            keys[:], values[:] = layer

    def copy(self, source: int, target: int) -> None:
        self._memory[target] = self._memory[source]

    def _views(self, page: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each layer's keys and values, as [PAGE_TOKENS, KV heads, head size]."""
        for heads in self._shares:
            halves = self.share(heads, page).view(self._dtype).reshape(heads.kv_count, 2, -1)
            keys = halves[:, 0].reshape(-1, heads.size, PAGE_TOKENS)
            values = halves[:, 1].reshape(-1, PAGE_TOKENS, heads.size)
            yield keys.transpose(2, 0, 1), values.transpose(1, 0, 2)
