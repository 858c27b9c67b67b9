"""What sequences keep between steps, laid out as `kernels.cache` and `kernels.recurrent` say."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.kernels.cache import FloatCache, HeadCache
from dunnock.backends.cpu.kernels.cache_quantized import QuantizedCache
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.recurrent import JOURNAL_TOKENS, LinearAttention, ring_rows
from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Capacity, ring_pages
from dunnock.core.kv_blocks import BLOCK_TYPES
from dunnock.core.sequences import KvType
from dunnock.formats.tensor import Bytes
from dunnock.models.network import Network
from dunnock.models.ops import Convolution, DeltaRule, Heads, Recurrence


def head_cache(isa: Isa, size: int, kv_type: KvType) -> HeadCache:
    return (QuantizedCache if kv_type in BLOCK_TYPES else FloatCache)(isa, size, kv_type)


class PageStore:
    """Pages that hold some layers each. With a `ring`, each slot cycles through that many."""

    def __init__(
        self, layers: Sequence[Heads], count: int, kv_type: KvType, isa: Isa, ring: int = 0
    ) -> None:
        self.ring, self.stride = ring, 0
        self._layers: dict[Heads, tuple[HeadCache, slice]] = {}
        for heads in layers:
            cache = head_cache(isa, heads.size, kv_type)
            share = slice(self.stride, self.stride + heads.kv_count * cache.nbytes)
            self._layers[heads], self.stride = (cache, share), share.stop
        self._reservation = machine.Reservation(count * self.stride)
        self.memory = self._reservation.memory.reshape(count, self.stride)

    def prepare(self, pages: np.ndarray | list[int]) -> None:
        """Call this before anything touches these pages."""
        if self._reservation.usable < self.memory.size:
            self._reservation.commit((int(np.max(pages)) + 1) * self.stride)

    def copy(self, source: int, target: int) -> None:
        self.prepare([source, target])
        self.memory[target] = self.memory[source]

    def share(self, heads: Heads, page: int = 0) -> Bytes:
        return self.memory[page, self._layers[heads][1]]

    def read(self, heads: Heads, page: int) -> np.ndarray:
        shape, views = self._views(heads, page)
        halves = [np.concatenate([x.reshape(shape) for x in fields], axis=-1) for fields in views]
        return np.stack(halves).reshape(2, PAGE_TOKENS, heads.kv_count, -1)

    def write(self, heads: Heads, page: int, layer: np.ndarray) -> None:
        shape, views = self._views(heads, page)
        for fields, half in zip(views, layer, strict=True):
            blocks = half.reshape(shape)
            for field in fields:
                own, blocks = np.split(blocks, [field.size // len(blocks)], axis=1)
                field[:] = own.reshape(field.shape)

    def _views(self, heads: Heads, page: int) -> tuple[tuple[int, int], list[list[np.ndarray]]]:
        """The shape with a row for each block, and the fields as `HeadCache.views` gives them."""
        self.prepare([page])
        cache, count = self._layers[heads][0], heads.kv_count
        views = cache.views(self.share(heads, page).reshape(count, -1))
        return (PAGE_TOKENS * count * cache.blocks, -1), views


class CpuMemory:
    def __init__(self, network: Network, capacity: Capacity, isa: Isa) -> None:
        self._network, kv_type = network, capacity.kv_type
        self.paged = PageStore(network.caches, capacity.pages, kv_type, isa)
        # For each attention layer: its pages, and the layer whose share of them it uses.
        self.attention = {heads: (self.paged, heads) for heads in network.caches}

        windows = defaultdict(list)
        for heads in network.states:
            if isinstance(heads, Heads) and heads.window:
                windows[ring_pages(heads.window, capacity.tokens, network.max_length)].append(heads)
        for ring, layers in windows.items():
            pages = PageStore(layers, ring * capacity.sequences, kv_type, isa, ring)
            self.attention |= {heads: (pages, heads) for heads in layers}

        # Layers that keep nothing all use one layer's pages, which last for one step.
        count = capacity.tokens // PAGE_TOKENS + min(capacity.sequences, capacity.tokens)
        scratch: dict[tuple[int, int], tuple[PageStore, Heads]] = {}
        for heads in network.parts(Heads):
            if heads.source:
                self.attention[heads] = self.attention[heads.source]
            elif not heads.causal:
                if (shape := (heads.kv_count, heads.size)) not in scratch:
                    scratch[shape] = PageStore([heads], count, kv_type, isa), heads
                self.attention[heads] = scratch[shape]

        # A slot's recurrent states, each [slots, *shape], lie side by side, and then its journals.
        recurrent = [layer for layer in network.states if not isinstance(layer, Heads)]
        rules = [layer for layer in recurrent if isinstance(layer, Recurrence)]
        shapes = [_state_shape(layer, isa) for layer in recurrent]
        shapes += [
            (r.count, JOURNAL_TOKENS, recurrence_kernel(r, isa).entry_size // 4) for r in rules
        ]
        ends = np.cumsum([0, *map(np.prod, shapes)])
        self.slot_stride = 4 * int(ends[-1])
        floats = machine.allocate(capacity.sequences * self.slot_stride).view(np.float32)
        columns = np.split(floats.reshape(capacity.sequences, ends[-1]), ends[1:], axis=1)
        # Splitting an axis never copies.
        arrays = [x.reshape(len(x), *shape) for x, shape in zip(columns, shapes, strict=False)]
        self.states = dict(zip(recurrent, arrays, strict=False))
        self.journals = dict(zip(rules, arrays[len(recurrent) :], strict=True))
        self.checkpoints = [0] * capacity.sequences  # as `Segment.checkpoint`, for each slot

    def read_state(self, slot: int, length: int) -> list[np.ndarray]:
        layers = []
        for layer in self._network.states:
            if isinstance(layer, Heads):
                pages, numbers, kept = self._window(layer, slot, length)
                tokens = np.concatenate([pages.read(layer, page) for page in numbers], axis=1)
                layers.append(tokens[:, kept].copy())
            elif isinstance(layer, Convolution):
                ring = self.states[layer][slot]
                layers.append(ring[_last_inputs(layer, length), : layer.weight.shape[1]])
            else:
                state = self.states[layer][slot].swapaxes(1, 2).copy()
                layers.append(state.reshape(layer.count, layer.key_size, layer.value_size))
        return layers

    def write_state(self, slot: int, length: int, layers: list[np.ndarray]) -> None:
        for layer, values in zip(self._network.states, layers, strict=True):
            if isinstance(layer, Heads):
                pages, numbers, kept = self._window(layer, slot, length)
                tokens = np.zeros((2, len(numbers) * PAGE_TOKENS, *values.shape[2:]), values.dtype)
                tokens[:, kept] = values
                for page, part in zip(numbers, np.split(tokens, len(numbers), 1), strict=True):
                    pages.write(layer, page, part)
            elif isinstance(layer, Convolution):
                self.states[layer][slot][_last_inputs(layer, length), : values.shape[1]] = values
            else:
                strips = self.states[layer][slot].swapaxes(1, 2)
                strips[:] = values.reshape(strips.shape)
        self.checkpoints[slot] = length

    def _window(self, heads: Heads, slot: int, length: int) -> tuple[PageStore, list[int], slice]:
        """The pages, at least one, with the tokens that are still seen; and which those are."""
        pages, start = self.attention[heads][0], max(0, length - ((heads.window or 0) - 1))
        first, skipped = divmod(start, PAGE_TOKENS)
        indexes = range(first, max(first + 1, ceil_div(length, PAGE_TOKENS)))
        numbers = [slot * pages.ring + index % pages.ring for index in indexes]
        return pages, numbers, slice(skipped, skipped + length - start)


def recurrence_kernel(rule: Recurrence, isa: Isa) -> LinearAttention:
    options = (True, rule.norm.centered, rule.tiled) if isinstance(rule, DeltaRule) else ()
    return LinearAttention(isa, rule.key_size, rule.value_size, *options)


def _state_shape(layer: Convolution | Recurrence, isa: Isa) -> tuple[int, ...]:
    if isinstance(layer, Convolution):
        taps, width = layer.weight.shape
        return ring_rows(taps), ceil_div(width, SLICE) * SLICE
    strip = recurrence_kernel(layer, isa).strip
    return layer.count, layer.value_size // strip, layer.key_size, strip


def _last_inputs(layer: Convolution, length: int) -> np.ndarray:
    """The rows of its ring that the token after `length` others will read, oldest first."""
    taps = len(layer.weight)
    return np.arange(length - taps + 1, length) % ring_rows(taps)
