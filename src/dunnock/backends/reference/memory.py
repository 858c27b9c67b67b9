"""What outlasts a step: KV pages, and each slot's states, laid out as the seam describes."""

import math

import numpy as np

from dunnock.core.executor import PAGE_TOKENS, Capacity, Ints, ring_pages
from dunnock.core.kv_blocks import BLOCK_TYPES
from dunnock.formats import quants
from dunnock.formats.tensor import Floats
from dunnock.machine import allocate
from dunnock.models.network import Network, Stateful
from dunnock.models.ops import Heads

_DTYPES = {"f32": np.float32, "f16": np.float16}


class ReferenceMemory:
    """Keys and values come and go as [tokens, 2, KV heads, head size]."""

    def __init__(self, network: Network, capacity: Capacity) -> None:
        self.network = network
        self._blocks = BLOCK_TYPES.get(capacity.kv_type)
        self._dtype: np.dtype = np.dtype(_DTYPES.get(capacity.kv_type, np.uint8))
        self.caches = {h: self._allocate(h, capacity.pages, PAGE_TOKENS) for h in network.caches}
        self.rings = {
            heads: self._allocate(heads, capacity.sequences, PAGE_TOKENS * pages)
            for heads in network.states
            if isinstance(heads, Heads) and heads.window
            for pages in [ring_pages(heads.window, capacity.tokens, network.max_length)]
        }
        self.states: dict[tuple[Stateful, int], np.ndarray] = {}  # recurrent, by layer and slot

    def store_pages(self, heads: Heads, pages: Ints, positions: Ints, new: Floats) -> Floats:
        """Store one sequence's `new` keys and values, and return all of its own as stored."""
        cache = self.caches[heads]
        page, row = np.divmod(np.arange(positions[-1] + 1), PAGE_TOKENS)
        cache[pages[page[positions]], :, row[positions]] = self._encode(new)
        return self._decode(cache[pages[page], :, row])

    def store_window(self, heads: Heads, slot: int, positions: Ints, new: Floats) -> Floats:
        """Like `store_pages`, but older tokens than the window's are forgotten."""
        ring, earlier = self.rings[heads][slot], self.seen(heads, positions[0])
        ring[:, positions % ring.shape[1]] = self._encode(new).swapaxes(0, 1)
        return self._decode(ring[:, [*earlier, *positions % ring.shape[1]]].swapaxes(0, 1))

    def load(self, heads: Heads, pages: Ints, slot: int, positions: Ints) -> Floats:
        """The keys and values that the tokens at `positions` saw, when an earlier step ran them."""
        if heads.window is None:
            page, row = np.divmod(np.arange(positions[-1] + 1), PAGE_TOKENS)
            return self._decode(self.caches[heads][pages[page], :, row])
        ring, earlier = self.rings[heads][slot], self.seen(heads, positions[0])
        return self._decode(ring[:, [*earlier, *positions % ring.shape[1]]].swapaxes(0, 1))

    def seen(self, heads: Heads, length: int) -> np.ndarray:
        """The places in a ring of the earlier tokens that the one after `length` others sees."""
        first = max(0, length - (heads.window or 0) + 1)
        return np.arange(first, length) % int(self.rings[heads].shape[2])

    def _allocate(self, heads: Heads, count: int, tokens: int) -> np.ndarray:
        size = quants.row_bytes(self._blocks, heads.size) if self._blocks else heads.size
        shape = (count, 2, tokens, heads.kv_count, size)
        return allocate(math.prod(shape) * self._dtype.itemsize).view(self._dtype).reshape(shape)

    def _encode(self, values: Floats) -> np.ndarray:
        largest = np.finfo(np.float32).max if self._dtype == np.float32 else np.float32(65504)
        values = np.clip(values, -largest, largest)
        return quants.encode(values, self._blocks) if self._blocks else values.astype(self._dtype)

    def _decode(self, stored: np.ndarray) -> Floats:
        return quants.decode(stored, self._blocks) if self._blocks else stored.astype(np.float32)
