"""The kernel that readies a step's queries for attention, and fills the KV cache."""

from dataclasses import dataclass
from functools import reduce

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import F32, Address, In, Out, Value, loop, when
from dunnock.backends.cpu.kernels.cache import HeadCache
from dunnock.backends.cpu.kernels.math import lane_sum, minimum, rsqrt
from dunnock.core.executor import PAGE_TOKENS

STORE_GROUP = 16  # tokens in an item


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
    `out`: [KV heads][tokens][query heads of the group], each as the cache wants it.
    """

    cache: HeadCache
    pairs: int  # of dimensions that RoPE rotates
    centered: tuple[bool | None, ...]  # the norms of queries, keys and values; see `norm_head`

    @property
    def isa(self) -> Isa:
        return self.cache.isa

    @property
    def scratch_size(self) -> int:
        return 4 * self.cache.size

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
                self._rotate(normed(0, query) * parameters.load(F32), cos_sin, scratch)
                with when(query_scales.is_set):
                    scratch.store(scratch.load(vector) * query_scales.load(F32, position))
                to = out + ((head * count + token) * group + member) * self.cache.query_size
                self.cache.store_query(to, scratch.load(vector))

            with when(keys.is_set):
                page = cache + pages.load_int(token) * page_stride + head * self.cache.nbytes
                slot, place = position % PAGE_TOKENS, token * kv_stride
                value = normed(2, (values + place).load(vector, head))
                self.cache.store_value(page, slot, value, scratch)
                self._rotate(normed(1, (keys + place).load(vector, head)), cos_sin, scratch)
                self.cache.store_key(page, slot, scratch.load(vector), scratch)

    def _rotate(self, x: Value, cos_sin: Address, to: Address) -> None:
        if 2 * self.pairs < x.type.lanes:
            to.store(x)
        if self.pairs:
            a, b = x.shuffle(range(self.pairs)), x.shuffle(range(self.pairs, 2 * self.pairs))
            cos, sin = cos_sin.load(a.type, 0), cos_sin.load(a.type, 1)
            to.store(a * cos - b * sin, 0)
            to.store(b * cos + a * sin, 1)
