"""The KV cache's layout, and the kernel that fills it.

CpuMemory is [pages][layers][KV heads], and one head's share of a page is its keys, [head size]
[PAGE_TOKENS], then its values, [PAGE_TOKENS][head size]. A lane is therefore one position when
scores are summed, and one dimension when values are. In q8_0 each of the two is followed by its
float16 scales, laid out alike with one for each 32 dimensions.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I8,
    I16,
    Address,
    In,
    Out,
    Type,
    Value,
    loop,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.math import lane_sum, minimum, quantize, rsqrt
from dunnock.core.executor import PAGE_TOKENS
from dunnock.core.sequences import KvType

STORE_GROUP = 16  # tokens in an item
KV_BLOCK = 32  # dimensions that share a scale
_UNROLL = 4

Row = tuple[Value, Iterator[Value]]  # its number, and its vectors, each loaded when asked for


@dataclass(frozen=True)
class HeadCache:
    """One KV head's share of a page."""

    isa: Isa
    size: int
    kv_type: KvType

    @property
    def element(self) -> Type:
        return {"f32": F32, "f16": I16, "q8_0": I8}[self.kv_type]

    @property
    def blocks(self) -> int:
        """How many scales each key or value has."""
        return self.size // KV_BLOCK if self.kv_type == "q8_0" else 0

    @property
    def scales_offset(self) -> int:
        return PAGE_TOKENS * self.size * self.element.size

    @property
    def values_offset(self) -> int:
        return self.scales_offset + 2 * PAGE_TOKENS * self.blocks

    @property
    def nbytes(self) -> int:
        return 2 * self.values_offset

    def store_value(self, page: Address, slot: Value, x: Value) -> None:
        values = page + self.values_offset
        codes = values + slot * (self.size * self.element.size)
        self._encode(x, codes, values + self.scales_offset + slot * (2 * self.blocks))

    def store_key(self, page: Address, slot: Value, x: Value, scratch: Address) -> None:
        scales = scratch + x.type.size
        self._encode(x, scratch, scales)
        for start in loop(0, self.size, 8):
            for dimension in (start + i for i in range(8)):
                page.store(scratch.load(self.element, dimension), dimension * PAGE_TOKENS + slot)
        for block in range(self.blocks):
            (page + self.scales_offset).store(scales.load(I16, block), slot + block * PAGE_TOKENS)

    def key_rows(self, keys: Address, columns: list[Value], lanes: int) -> Iterator[Row]:
        """A loop over dimensions. Each vector of a row starts at one of `columns`, a position."""
        run = KV_BLOCK if self.blocks else self.size
        for first in loop(0, self.size, run):
            stored = keys + self.scales_offset + first // KV_BLOCK * (2 * PAGE_TOKENS)
            scales = [self._scale(stored + 2 * column, lanes) for column in columns]
            for start in loop(first, first + run, _UNROLL):
                for dimension in (start + i for i in range(_UNROLL)):
                    row = keys + dimension * (PAGE_TOKENS * self.element.size)
                    yield dimension, self._vectors(row, columns, lanes, scales)

    def value_rows(
        self, values: Address, first: Value, stop: Value, columns: list[Value], lanes: int
    ) -> Iterator[Row]:
        """A loop over these positions of the page. Here `columns` are dimensions."""
        for start, count in tiles(stop - first, (_UNROLL, 1)):
            for slot in (first + start + i for i in range(count)):
                stored = values + self.scales_offset + slot * (2 * self.blocks)
                # Callers keep a tile of columns within one block.
                scale = self._scale(stored + columns[0] // KV_BLOCK * 2, 1)
                row = values + slot * (self.size * self.element.size)
                yield slot, self._vectors(row, columns, lanes, [scale] * len(columns))

    def _scale(self, stored: Address, lanes: int) -> Value | None:
        return self.isa.from_half(stored.load(I16 * lanes)) if self.blocks else None

    def _vectors(
        self, row: Address, columns: list[Value], lanes: int, scales: list[Value | None]
    ) -> Iterator[Value]:
        for column, scale in zip(columns, scales, strict=True):
            stored = (row + column * self.element.size).load(self.element * lanes, pinned=True)
            if scale is not None:
                yield stored.to(F32) * scale
            else:
                yield stored if self.kv_type == "f32" else self.isa.from_half(stored)

    def _encode(self, x: Value, to: Address, scales: Address) -> None:
        if not self.blocks:
            to.store(x if self.kv_type == "f32" else self.isa.to_half(x))
        for block in range(self.blocks):
            codes, scale = quantize(x.shuffle(range(block * KV_BLOCK, (block + 1) * KV_BLOCK)), 127)
            to.store(codes.to(I8), block)
            scales.store(self.isa.to_half(scale), block)


def norm_head(isa: Isa, x: Value, centered: bool | None, parameters: Address) -> Value:
    """`parameters` holds epsilon, weights and biases. With `centered` None there is no norm."""
    if centered is None:
        return x
    x = x - head_sum(x) / x.type.lanes if centered else x
    weight, bias = ((parameters + 4).load(x.type, i) for i in range(2))
    scale = rsqrt(head_sum(x * x) / x.type.lanes + parameters.load(F32))
    return isa.fma(x * scale, weight, bias)


def head_sum(x: Value) -> Value:
    return lane_sum(
        reduce(Value.__add__, [x.shuffle(range(i, i + 8)) for i in range(0, x.type.lanes, 8)])
    )


@dataclass(frozen=True)
class StoreHeads:
    """Norm queries and keys and rotate them by RoPE, and put keys and values in the cache.

    An item is one KV head, with its queries, for a group of tokens. Queries go, scaled, to
    `out`: [KV heads][tokens][query heads of the group][head size].
    """

    cache: HeadCache
    pairs: int  # of dimensions that RoPE rotates
    centered: tuple[bool | None, ...]  # the norms of queries, keys and values; see `norm_head`

    @property
    def isa(self) -> Isa:
        return self.cache.isa

    @property
    def scratch_size(self) -> int:
        return 12 * self.cache.size

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,  # int32: how many
        positions: In,  # int32 [tokens]
        pages: In,  # int32 [tokens]: the page of each
        queries: In,
        query_stride: Value,
        keys: In,  # null if another call stores the keys and values
        values: In,
        kv_stride: Value,
        group: Value,  # query heads for each KV head; 0 if another call rotates them
        parameters: In,  # float32: the queries' scale, then each norm's parameters
        query_scales: In,  # float32 [positions]; may be null
        rope: In,  # float32 [rows][2][pairs]
        rope_rows: In,  # int32 [tokens]
        cache: Out,  # this layer's share of page 0
        page_stride: Value,
        out: Out,
    ) -> None:
        size, count = self.cache.size, tokens.load_int()
        vector, groups = F32 * size, (count + (STORE_GROUP - 1)) // STORE_GROUP
        head, first = item // groups, item % groups * STORE_GROUP

        def normed(which: int, x: Value) -> Value:
            own = parameters + 4 * (1 + which * (1 + 2 * size))
            return norm_head(self.isa, x, self.centered[which], own)

        for token in loop(first, minimum(first + STORE_GROUP, count)):
            position = positions.load_int(token)
            cos_sin = rope + rope_rows.load_int(token) * (8 * self.pairs)
            # Rows are too far apart for the hardware prefetcher.
            for line in loop(0, group * vector.size, CACHE_LINE):
                ahead = queries + (token + 2) * query_stride + head * group * vector.size
                (ahead + line).prefetch()
            for offset in range(0, vector.size, CACHE_LINE):
                for rows in (keys, values):
                    (rows + (token + 2) * kv_stride + head * vector.size + offset).prefetch()
            for member in loop(0, group):
                query = (queries + token * query_stride).load(vector, head * group + member)
                to = out + ((head * count + token) * group + member) * vector.size
                self._rotate(normed(0, query) * parameters.load(F32), cos_sin, to)
                with when(query_scales.is_set):
                    to.store(to.load(vector) * query_scales.load(F32, position))

            with when(keys.is_set):
                page = cache + pages.load_int(token) * page_stride + head * self.cache.nbytes
                slot, place = position % PAGE_TOKENS, token * kv_stride
                self.cache.store_value(page, slot, normed(2, (values + place).load(vector, head)))
                self._rotate(normed(1, (keys + place).load(vector, head)), cos_sin, scratch)
                self.cache.store_key(page, slot, scratch.load(vector), scratch + vector.size)

    def _rotate(self, x: Value, cos_sin: Address, to: Address) -> None:
        if 2 * self.pairs < x.type.lanes:
            to.store(x)
        if self.pairs:
            a, b = x.shuffle(range(self.pairs)), x.shuffle(range(self.pairs, 2 * self.pairs))
            cos, sin = cos_sin.load(a.type, 0), cos_sin.load(a.type, 1)
            to.store(a * cos - b * sin, 0)
            to.store(b * cos + a * sin, 1)
