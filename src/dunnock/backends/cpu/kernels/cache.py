"""The KV cache's layout in floats, and attention's two matmuls with it.

CpuMemory is [pages][layers][KV heads], and one head's share of a page is its keys, then its values.
A lane is one position when scores are summed, and one dimension when values are.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.structs import Strided
from dunnock.backends.cpu.jit.trace import (
    F32,
    I16,
    I32,
    Address,
    Type,
    Value,
    Variable,
    constant,
    constants,
    loop,
    select,
    tiles,
)
from dunnock.backends.cpu.kernels.math import add_outer, maximum, minimum
from dunnock.core.executor import PAGE_TOKENS
from dunnock.core.sequences import KvType

SPAN = 256  # positions
_UNROLL = 4


class SpanPages(NamedTuple):
    """The positions of one span that a tile of queries sees. The rest of a page holds anything."""

    begin: Value
    end: Value
    at: Callable[[Value], Address]  # the head's share of the page that holds a position
    ahead: Callable[[Value], Address]  # the same a span later, or some page, to prefetch

    @property
    def first(self) -> Value:
        return self.begin - self.begin % PAGE_TOKENS

    def starts(self) -> Iterator[Value]:
        """A loop over each page's first position."""
        return loop(self.first, self.end, PAGE_TOKENS)


def lanes_within(start: Value, begin: Value, end: Value) -> Value:
    """For each position of the page at `start`, whether it is from `begin` up to `end`."""
    positions = constants(I32, range(PAGE_TOKENS)) + start.to(I32)
    return (positions >= begin.to(I32)) & (positions < end.to(I32))


@dataclass(frozen=True)
class HeadCache(ABC):
    """One KV head's share of a page. A row of scores or weights is float32 [SPAN]."""

    isa: Isa
    size: int
    kv_type: KvType

    @property
    def nbytes(self) -> int:
        return 2 * self.values_offset

    @property
    @abstractmethod
    def values_offset(self) -> int: ...

    @property
    def query_size(self) -> int:
        return 4 * self.size

    @property
    def tile_rows(self) -> int:
        """The most queries that `score` and `mix` take at once."""
        return 6

    @property
    def scratch_size(self) -> int:
        """What `mix` needs."""
        return 0

    def rotate(self, x: Value) -> Value:
        """Between a vector and the form in which it is stored, either way."""
        return x

    def store_query(self, to: Address, x: Value) -> None:
        to.store(x)

    @abstractmethod
    def store_key(self, page: Address, slot: Value, x: Value, scratch: Address) -> None: ...

    @abstractmethod
    def store_value(self, page: Address, slot: Value, x: Value, scratch: Address) -> None: ...

    @abstractmethod
    def score(self, queries: Strided, height: int, span: SpanPages, out: Strided) -> None:
        """Multiply `height` queries by the keys of the span's pages."""

    @abstractmethod
    def mix(
        self, weights: Strided, height: int, span: SpanPages, out: Strided, scratch: Address
    ) -> None:
        """Sum the span's values by each row's softmax weights, into rows that hold zeros."""

    @abstractmethod
    def views(self, shares: np.ndarray) -> list[list[np.ndarray]]:
        """Of these bytes, [KV heads, nbytes], the keys and the values.

        Each is a list of a block's fields, whose axes run in the order of `Executor.read_page`.
        """

    @property
    def blocks(self) -> int:
        """In a key or a value."""
        return 1


@dataclass(frozen=True)
class FloatCache(HeadCache):
    """Keys are [head size][PAGE_TOKENS], and values [PAGE_TOKENS][head size]."""

    @property
    def values_offset(self) -> int:
        return PAGE_TOKENS * self.size * self._element.size

    def store_key(self, page: Address, slot: Value, x: Value, scratch: Address) -> None:
        scratch.store(self._encode(x))
        for start in loop(0, self.size, 8):
            for dimension in (start + i for i in range(8)):
                page.store(scratch.load(self._element, dimension), dimension * PAGE_TOKENS + slot)

    def store_value(self, page: Address, slot: Value, x: Value, scratch: Address) -> None:
        (page + self.values_offset).store(self._encode(x), slot)

    def score(self, queries: Strided, height: int, span: SpanPages, out: Strided) -> None:
        for start in span.starts():
            more, page = start + PAGE_TOKENS < span.end, span.at(start + PAGE_TOKENS)
            self._page_matmul(
                queries,
                height,
                span.at(start),
                lambda: (k + i for k in loop(0, self.size, _UNROLL) for i in range(_UNROLL)),
                PAGE_TOKENS,
                Address.of(select(more, page, span.at(span.first) + self.values_offset)),
                Strided(out.start + 4 * (start % SPAN), out.stride),
                add=False,
            )

    def mix(
        self, weights: Strided, height: int, span: SpanPages, out: Strided, scratch: Address
    ) -> None:
        for start in span.starts():
            more, page = start + PAGE_TOKENS < span.end, span.at(start + PAGE_TOKENS)
            # The page's other positions may hold NaN, which a weight of 0 would not cancel.
            first, stop = maximum(span.begin - start, 0), minimum(span.end - start, PAGE_TOKENS)

            def slots(first: Value = first, stop: Value = stop) -> Iterator[Value]:
                for at, count in tiles(stop - first, (_UNROLL, 1)):
                    yield from (first + at + i for i in range(count))

            self._page_matmul(
                Strided(weights.start + 4 * (start % SPAN), weights.stride),
                height,
                span.at(start) + self.values_offset,
                slots,
                self.size,
                Address.of(select(more, page + self.values_offset, page)),
                out,
                add=True,
            )

    def views(self, shares: np.ndarray) -> list[list[np.ndarray]]:
        halves = shares.view(f"<f{self._element.size}").reshape(len(shares), 2, -1)
        keys = halves[:, 0].reshape(-1, self.size, PAGE_TOKENS).transpose(2, 0, 1)
        return [[keys], [halves[:, 1].reshape(-1, PAGE_TOKENS, self.size).swapaxes(0, 1)]]

    @property
    def _element(self) -> Type:
        return F32 if self.kv_type == "f32" else I16

    def _encode(self, x: Value) -> Value:
        return x if self.kv_type == "f32" else self.isa.to_half(x)

    def _page_matmul(
        self,
        left: Strided,
        height: int,
        right: Address,
        depth: Callable[[], Iterator[Value]],  # a loop over the rows of `right` that count
        width: int,
        following: Address,
        out: Strided,
        add: bool,
    ) -> None:
        """out[height, width] = left @ one page of keys or values, while prefetching `following`."""
        isa, element, lanes = self.isa, self._element, math.gcd(width, self.isa.lanes)
        room = isa.registers * 3 // 4 // height
        across = max(n for n in range(1, room + 1) if width // lanes % n == 0)
        fetched, row_size = Variable(0), across * lanes * element.size
        for column in loop(0, width, across * lanes):
            places = [out.row(r) + 4 * column for r in range(height)]
            zero = constant(F32 * lanes, 0)
            tile = [
                [Variable(to.load(zero.type, v) if add else zero) for v in range(across)]
                for to in places
            ]
            for k in depth():
                for line in range(0, row_size, CACHE_LINE):
                    (following + fetched.value + line).prefetch()
                fetched.value += row_size
                row = right + (k * width + column) * element.size
                stored = (row.load(element * lanes, v, pinned=True) for v in range(across))
                xs = (left.row(r).load(F32, k, pinned=True) for r in range(height))
                add_outer(isa, tile, xs, stored if element == F32 else map(isa.from_half, stored))
            for to, totals in zip(places, tile, strict=True):
                for v, sum in enumerate(totals):
                    to.store(sum.value, v)
