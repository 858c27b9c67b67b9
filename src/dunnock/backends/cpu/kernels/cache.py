"""The KV cache's layout, and the kernel that fills it.

Memory is [pages][layers][KV heads], and one head's share of a page is its keys, [head size]
[PAGE_TOKENS], then its values, [PAGE_TOKENS][head size]. A lane is therefore one position when
scores are summed, and one dimension when values are.
"""

from dataclasses import dataclass
from functools import reduce

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import F32, I16, Address, Type, Value, loop
from dunnock.backends.cpu.kernels.math import inverse_root, minimum, total
from dunnock.core.executor import PAGE_TOKENS, KvType

STORE_GROUP = 16  # tokens in an item


@dataclass(frozen=True)
class HeadCache:
    """One KV head's share of a page."""

    isa: Isa
    size: int
    kv_type: KvType

    @property
    def element(self) -> Type:
        return F32 if self.kv_type == "f32" else I16

    @property
    def values_offset(self) -> int:
        return PAGE_TOKENS * self.size * self.element.size

    @property
    def nbytes(self) -> int:
        return 2 * self.values_offset

    def round(self, x: Value) -> Value:
        return x if self.kv_type == "f32" else self.isa.to_half(x)

    def read(self, address: Address, lanes: int, index: int) -> Value:
        stored = address.load(self.element * lanes, index, pinned=True)
        return stored if self.kv_type == "f32" else self.isa.from_half(stored)


@dataclass(frozen=True)
class StoreHeads:
    """Norm and turn queries and keys; put keys and values in the cache.

    An item is one KV head, with its queries, for a group of tokens. Queries go, scaled, to
    `turned`: [KV heads][tokens][query heads of the group][head size].
    """

    cache: HeadCache
    pairs: int  # that RoPE turns
    centered: tuple[bool | None, ...]  # the queries' and the keys' norm; None: no norm

    @property
    def isa(self) -> Isa:
        return self.cache.isa

    @property
    def scratch_size(self) -> int:
        return 8 * self.cache.size

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: Address,  # how many
        positions: Address,  # int32 [tokens]
        pages: Address,  # int32 [tokens]: the page of each
        queries: Address,
        query_stride: Value,
        keys: Address,
        values: Address,
        kv_stride: Value,
        group: Value,  # query heads for each KV head
        numbers: Address,  # float32: the scale, then for each norm its epsilon, weights, biases
        rope: Address,  # float32 [positions][2][pairs]
        cache: Address,  # this layer's share of page 0
        page_stride: Value,
        turned: Address,
    ) -> None:
        size, count = self.cache.size, tokens.integer()
        vector, groups = F32 * size, (count + (STORE_GROUP - 1)) // STORE_GROUP
        head, first = item // groups, item % groups * STORE_GROUP
        for token in loop(first, minimum(first + STORE_GROUP, count)):
            position = positions.integer(token)
            turns = rope + position * (8 * self.pairs)
            for member in loop(0, group):
                query = (queries + token * query_stride).load(vector, head * group + member)
                query = self._norm(query, self.centered[0], numbers + 4) * numbers.load(F32)
                row = (head * count + token) * group + member
                self._turn(query, turns, turned + row * vector.size)

            page = cache + pages.integer(token) * page_stride + head * self.cache.nbytes
            slot = position % PAGE_TOKENS
            value = (values + token * kv_stride).load(vector, head)
            (page + self.cache.values_offset).store(self.cache.round(value), slot)

            key = (keys + token * kv_stride).load(vector, head)
            self._turn(self._norm(key, self.centered[1], numbers + 8 + 8 * size), turns, scratch)
            rounded = scratch + vector.size
            rounded.store(self.cache.round(scratch.load(vector)))
            for start in loop(0, size, 8):
                for dimension in (start + i for i in range(8)):
                    stored = rounded.load(self.cache.element, dimension)
                    page.store(stored, dimension * PAGE_TOKENS + slot)

    def _norm(self, x: Value, centered: bool | None, numbers: Address) -> Value:
        def mean(x: Value) -> Value:
            eights = [x.pick(range(i, i + 8)) for i in range(0, x.type.lanes, 8)]
            return total(reduce(Value.__add__, eights)) / x.type.lanes

        if centered is None:
            return x
        x = x - mean(x) if centered else x
        weight, bias = ((numbers + 4).load(x.type, i) for i in range(2))
        return self.isa.fma(x * inverse_root(mean(x * x) + numbers.load(F32)), weight, bias)

    def _turn(self, x: Value, turns: Address, to: Address) -> None:
        if 2 * self.pairs < x.type.lanes:
            to.store(x)
        if self.pairs:
            a, b = x.pick(range(self.pairs)), x.pick(range(self.pairs, 2 * self.pairs))
            cos, sin = turns.load(a.type, 0), turns.load(a.type, 1)
            to.store(a * cos - b * sin, 0)
            to.store(b * cos + a * sin, 1)
