"""The KV cache in Q8_0 or Q4_0 blocks, and attention's two matmuls with it, in integers.

Queries, keys and values are rotated by a Hadamard matrix before they are rounded. That leaves dot
products as they are, and spreads an outlier over all of a head's dimensions.

A page's keys are one panel of a packed matrix, as `layouts` describes it, so a matmul's
micro-kernel scores them. Its values are their float16 scales, [blocks][PAGE_TOKENS], then codes,
[blocks][16][a block's bytes][2]: positions `i` and `i + 16` lie side by side, as one pair of a
16-bit dot product. The other side of that product is the softmax weights times the values' scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from dunnock.backends.cpu.jit.isa import CACHE_LINE
from dunnock.backends.cpu.jit.structs import Strided
from dunnock.backends.cpu.jit.trace import (
    F32,
    I8,
    I16,
    I32,
    Address,
    Value,
    Variable,
    constant,
    loop,
    select,
)
from dunnock.backends.cpu.kernels.cache import SPAN, HeadCache, SpanPages, lanes_within
from dunnock.backends.cpu.kernels.layouts import Q4_0, Q8_0, SLICE, PanelPlanes, Quantized
from dunnock.backends.cpu.kernels.math import (
    ROUNDER,
    absolute,
    butterflies,
    lane_sum,
    maximum,
    minimum,
    quantize,
    reduce_lanes,
    round_to_int,
)
from dunnock.backends.cpu.kernels.matmul import microkernel_for
from dunnock.backends.cpu.kernels.microkernels import MicroKernel
from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS
from dunnock.core.kv_blocks import rotation_size

_PAIRS = PAGE_TOKENS // 2
_PAGE = F32 * PAGE_TOKENS
_LARGEST_WEIGHT = 32767  # times a code of 128 and a span's 256 positions, it fits an int32


@dataclass(frozen=True)
class QuantizedCache(HeadCache):
    @property
    def blocks(self) -> int:
        return self.size // SLICE

    @property
    def values_offset(self) -> int:
        return PAGE_TOKENS * self.blocks * self._layout.size()

    @property
    def query_size(self) -> int:
        return self.blocks * self._micro.inputs.size

    @property
    def tile_rows(self) -> int:
        return self._micro.tokens

    @property
    def scratch_size(self) -> int:
        return 4 * SPAN * (self.blocks + 1 + self.tile_rows * self.blocks) + CACHE_LINE

    def rotate(self, x: Value) -> Value:
        run = rotation_size(self.size)
        return butterflies(self.isa, x * run**-0.5, run)

    def store_query(self, to: Address, x: Value) -> None:
        x = self.rotate(x)
        for block in range(self.blocks):
            part = x.shuffle(range(block * SLICE, (block + 1) * SLICE))
            self._micro.store_input(to + block * self._micro.inputs.size, [part])

    def store_key(self, page: Address, slot: Value, x: Value, scratch: Address) -> None:
        planes, (d, qs) = self._planes, self._layout.fields
        scratch.store(self.rotate(x))
        for block in loop(0, self.blocks):
            at = planes.step([page], block)
            scale = self._encode(scratch, block)
            planes.place(at, d, 0).store(scale, slot)
            for word in range(qs.size // 4):
                planes.place(at, qs, word).store(scratch.load(I32, word), slot)

    def store_value(self, page: Address, slot: Value, x: Value, scratch: Address) -> None:
        scratch.store(self.rotate(x))
        for block in loop(0, self.blocks):
            scale = self._encode(scratch, block)
            (page + self.values_offset).store(scale, block * PAGE_TOKENS + slot)
            codes = self._value_codes(page, block, slot % _PAIRS) + slot // _PAIRS
            for byte in range(self._code_bytes):
                codes.store(scratch.load(I8, byte), 2 * byte)

    def score(self, queries: Strided, height: int, span: SpanPages, out: Strided) -> None:
        micro, planes = self._micro, self._planes
        lanes, step = micro.lanes, micro.lanes * micro.vectors
        for start in span.starts():
            page = span.at(start)
            values = _Prefetcher(page + self.values_offset, self._layout.size() * step)
            for row in loop(0, PAGE_TOKENS, step):
                tile = micro.zeros(F32, height)
                for block in loop(0, self.blocks):
                    values.advance()
                    at, skipped = planes.step([page], block), block * micro.inputs.size
                    keys = [
                        micro.decode(self._layout(self.isa, planes, at, row + v * lanes, 0))
                        for v in range(micro.vectors)
                    ]
                    rows = [micro.inputs.operands(queries.row(r) + skipped) for r in range(height)]
                    micro.accumulate(tile, keys, rows)
                for r, totals in enumerate(tile):
                    for v, total in enumerate(totals):
                        (out.row(r) + 4 * (start % SPAN + row)).store(total.value, v)

    def mix(
        self, weights: Strided, height: int, span: SpanPages, out: Strided, scratch: Address
    ) -> None:
        scales = Strided(scratch, 4 * SPAN)
        scaled = Strided(scales.row(self.blocks + 1), 4 * SPAN)  # [blocks][rows]
        units = scaled.row(self.blocks * self.tile_rows)
        fault = self._read_scales(span, scales)
        for r in loop(0, height):
            own = Strided(scaled.row(r), self.tile_rows * scaled.stride)
            units.store(self._scale_weights(weights.row(r), span, scales, own) + fault, r)

        isa, lanes = self.isa, self.isa.lanes
        across = min(SLICE // lanes, max(2, isa.registers // 8))
        zero = constant((I32 if isa.fast_words else F32) * lanes, 0)
        passes, share = SLICE // lanes // across, self.values_offset // self.blocks
        for block in loop(0, self.blocks):
            for part in range(passes):
                # A byte of Q4_0 holds dimensions `i` and `i + 16`, so a tile takes both.
                lows = range(part * across // 2 * lanes, (part + 1) * across // 2 * lanes, lanes)
                columns = [low + half for low in lows for half in (0, SLICE // 2)]
                tile = [[Variable(zero) for _ in columns] for _ in range(height)]
                for start in span.starts():
                    page = span.at(start)
                    later = span.ahead(start) + (block * share + part * share // passes)
                    keys = _Prefetcher(later, share // passes // 4)
                    rows = scaled.row(block * self.tile_rows) + 4 * (start % SPAN)
                    for group in loop(0, _PAIRS, _PAIRS // 4):
                        keys.advance()
                        for pair in (group + i for i in range(_PAIRS // 4)):
                            codes = self._decode(self._value_codes(page, block, pair), columns)
                            self._add_pair(tile, Strided(rows + 4 * pair, scaled.stride), codes)
                for row, totals in enumerate(tile):
                    for column, total in zip(columns, totals, strict=True):
                        to = out.row(row) + 4 * (block * SLICE + column)
                        to.store(total.value.to(F32) * units.load(F32, row))

    def views(self, shares: np.ndarray) -> list[list[np.ndarray]]:
        blocks = len(shares), self.blocks
        keys, values = np.split(shares, 2, axis=1)
        key_scales, key_codes = np.split(keys.reshape(*blocks, -1), [2 * PAGE_TOKENS], axis=2)
        scales, codes = np.split(values, [2 * PAGE_TOKENS * self.blocks], axis=1)
        key_scales, scales = (
            x.reshape(*blocks, PAGE_TOKENS, 2).transpose(2, 0, 1, 3) for x in (key_scales, scales)
        )
        return [
            [key_scales, key_codes.reshape(*blocks, -1, PAGE_TOKENS, 4).transpose(3, 0, 1, 2, 4)],
            [scales, codes.reshape(*blocks, _PAIRS, -1, 2).transpose(4, 2, 0, 1, 3)],
        ]

    @property
    def _layout(self) -> type[Quantized]:
        return Q8_0 if self.kv_type == "q8_0" else Q4_0

    @property
    def _code_bytes(self) -> int:
        return self._layout.fields[1].size

    @cached_property
    def _micro(self) -> MicroKernel:
        return microkernel_for(self.isa, self._layout, exact=False)

    @cached_property
    def _planes(self) -> PanelPlanes:
        return PanelPlanes(self._layout.fields, PAGE_TOKENS, 1)

    def _encode(self, scratch: Address, block: Value) -> Value:
        """Round one block of the floats at `scratch`. Its codes replace the first of them."""
        x = scratch.load(F32 * SLICE, block)
        if self.kv_type == "q8_0":
            codes, scale = quantize(x, 127)
        else:  # the value that is largest in size becomes -8
            largest = reduce_lanes(maximum, absolute(x).view(I32)).view(F32)
            sign = select(reduce_lanes(maximum, x) == largest, constant(F32, -1), 1.0)
            codes = minimum(round_to_int(x * (sign * 8 / maximum(largest, 1e-30))) + 8, 15)
            codes = codes.shuffle(range(16)) | codes.shuffle(range(16, 32)) << 4
            scale = sign * largest / 8
        scratch.store(codes.to(I8))
        return self.isa.to_half(scale)

    def _value_codes(self, page: Address, block: Value, pair: Value) -> Address:
        codes = page + (self.values_offset + 2 * PAGE_TOKENS * self.blocks)
        return codes + (block * _PAIRS + pair) * (2 * self._code_bytes)

    def _decode(self, codes: Address, columns: list[int]) -> list[Value]:
        """For a vector of dimensions from each of `columns`, two positions' codes as int16."""
        stored = I8 * (2 * self.isa.lanes)
        if self.kv_type == "q8_0":
            return [(codes + 2 * x).load(stored, pinned=True).to(I16) for x in columns]
        both = [(codes + 2 * x).load(stored, pinned=True).to(I16, True) for x in columns[::2]]
        return [half - 8 for x in both for half in (x & 15, x >> 4)]

    def _read_scales(self, span: SpanPages, out: Strided) -> Value:
        """A row for each block, then one of their largest sizes. Unseen positions get 0.

        Integers cannot carry a scale that is not finite, so the result is then NaN, and else 0.
        """
        totals = Variable(constant(_PAGE, 0))
        for start in span.starts():
            stored, at, sizes = span.at(start) + self.values_offset, 4 * (start % SPAN), []
            is_seen = lanes_within(start, span.begin, span.end)
            for block in range(self.blocks):
                scale = self.isa.from_half(stored.load(I16 * PAGE_TOKENS, block))
                scale = select(is_seen, scale, 0.0)
                (out.row(block) + at).store(scale)
                sizes.append(absolute(scale).view(I32))  # as integers, NaN is the largest
            largest = reduce(maximum, sizes).view(F32)
            (out.row(self.blocks) + at).store(largest)
            totals.value += largest
        return lane_sum(totals.value) * 0.0

    def _scale_weights(
        self, weights: Address, span: SpanPages, scales: Strided, out: Strided
    ) -> Value:
        """For each block, one query's weights times its scales, in the unit that is returned."""
        sizes = Variable(constant(_PAGE, 1e-30))
        for start in span.starts():
            own, size = (
                x.load(_PAGE, start % SPAN // PAGE_TOKENS)
                for x in (weights, scales.row(self.blocks))
            )
            sizes.value = maximum(sizes.value, own * size)
        largest = reduce_lanes(maximum, sizes.value)
        inverse = _LARGEST_WEIGHT / largest
        for start in span.starts():
            at = 4 * (start % SPAN)
            own = (weights + at).load(_PAGE) * inverse
            for block in range(self.blocks):
                scale, to = (scales.row(block) + at).load(_PAGE), out.row(block) + at
                if self.isa.fast_words:
                    words = self.isa.fma(own, scale, ROUNDER).view(I32)
                    low, high = (words.shuffle(range(i, i + _PAIRS)) for i in (0, _PAIRS))
                    to.store(low & 0xFFFF | high << 16)
                else:
                    to.store(own * scale)
        return largest / _LARGEST_WEIGHT

    def _add_pair(
        self, tile: Sequence[Sequence[Variable]], weights: Strided, codes: list[Value]
    ) -> None:
        """Add two positions' values: as int16 where that is faster, and otherwise as floats."""
        isa = self.isa
        halves = [codes]
        if not isa.fast_words:
            words = [x.view(I32) for x in codes]
            halves = [[(x << by).shift_signed(16).to(F32) for x in words] for by in (16, 0)]
        for half, vectors in enumerate(halves):
            for r, totals in enumerate(tile):
                weight = weights.row(r).load(totals[0].type * 1, half * _PAIRS, pinned=True)
                for total, x in zip(totals, vectors, strict=True):
                    sum, y = total.value, weight.broadcast(isa.lanes)
                    total.value = isa.pin(
                        isa.dot_words(sum, x, y) if isa.fast_words else isa.fma(x, y, sum)
                    )


class _Prefetcher:
    """Asks for the next `step` bytes from `start` each time that it advances."""

    def __init__(self, start: Address, step: int) -> None:
        self._start, self._step, self._done = start, step, Variable(0)

    def advance(self) -> None:
        for line in range(ceil_div(self._step, CACHE_LINE)):
            (self._start + self._done.value + line * CACHE_LINE).prefetch()
        self._done.value += self._step
