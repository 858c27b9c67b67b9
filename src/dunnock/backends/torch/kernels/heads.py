"""One launch norms and rotates a step's queries and keys, and stores its keys and values."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dunnock.backends.torch.inputs import Inputs
from dunnock.backends.torch.memory import LARGEST_HALF, Q8_BLOCK, Cache
from dunnock.backends.torch.weights import DeviceWeights
from dunnock.core.executor import PAGE_TOKENS
from dunnock.models.ops import Heads, Norm

PAGE, BLOCK, _LARGEST = map(tl.constexpr, (PAGE_TOKENS, Q8_BLOCK, LARGEST_HALF))
_NO_RING = 2**31 - 1


class CellTable(NamedTuple):
    """How to find a sequence's cells: the arguments of `cells` that follow the position."""

    table: torch.Tensor
    stride: int
    ring: int

    @staticmethod
    def of(cache: Cache, heads: Heads, inputs: Inputs) -> "CellTable":
        if not heads.causal:  # a cell for each row of the step
            return CellTable(inputs.offsets, 1, _NO_RING)
        if cache.ring:
            return CellTable(inputs.slots, cache.ring, cache.ring)
        return CellTable(inputs.pages, len(inputs.slots), 0)


@triton.jit
def cells(sequence, position, table, stride, RING: tl.constexpr):
    """Where `Cache` keeps positions that the sequence has."""
    if RING == 0:
        page = tl.load(table + position // PAGE * stride + sequence)
        found = page.to(tl.int64) * PAGE + position % PAGE
    else:
        found = tl.load(table + sequence).to(tl.int64) * stride + position % RING
    return found


@triton.jit
def _normed(x, column, live, factor, weight, bias):
    x = x * factor * tl.load(weight + column, live, 0.0)
    if bias is not None:
        x += tl.load(bias + column, live, 0.0)
    return x


@triton.jit
def _head_tile(
    row, head, weight, bias, epsilon, cos_sin, token,
    COUNT: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, PAIRS: tl.constexpr,
    CENTERED: tl.constexpr,
):  # fmt: skip
    """[heads, TILE] of one token, normed and rotated, and 0 where there is no value."""
    column = tl.arange(0, TILE)[None, :]
    inside, rotating = column < SIZE, column < 2 * PAIRS
    live = (head < COUNT) & inside
    partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
    x = tl.load(row + head * SIZE + column, live, 0.0).to(tl.float32)
    other = tl.load(row + head * SIZE + partner, live & rotating, 0.0).to(tl.float32)
    if weight is not None:
        if CENTERED:
            mean = tl.sum(x, 1, keep_dims=True) / SIZE
            x, other = tl.where(inside, x - mean, 0.0), other - mean
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + epsilon)
        x = _normed(x, column, inside, factor, weight, bias)
        other = _normed(other, partner, rotating, factor, weight, bias)
    if PAIRS > 0:
        angle = cos_sin + token * (2 * PAIRS) + column % PAIRS
        sine = tl.load(angle + PAIRS, rotating, 0.0)
        x = x * tl.load(angle, rotating, 1.0) + other * tl.where(column < PAIRS, -sine, sine)
    return tl.where(live, x, 0.0)


@triton.jit
def _store(x, target, scales, place, live, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Round `x` to the target's type. `place` and `live` have an entry for each head."""
    if scales is not None or target.dtype.element_ty == tl.float16:
        x = tl.where(x > _LARGEST, _LARGEST, tl.where(x < -_LARGEST, -_LARGEST, x))
    if scales is not None:
        blocks = tl.reshape(x, (x.shape[0], TILE // BLOCK, BLOCK))
        scale = tl.max(tl.abs(blocks), 2) / 127
        block = tl.arange(0, TILE // BLOCK)[None, :]
        tl.store(scales + place * (SIZE // BLOCK) + block, scale, live & (block < SIZE // BLOCK))
        blocks *= (1 / tl.where(scale == 0, 1.0, scale))[:, :, None]
        blocks += tl.where(blocks < 0, -0.49999997, 0.49999997)  # halves go away from zero
        x = tl.reshape(blocks, (x.shape[0], TILE))
    column = tl.arange(0, TILE)[None, :]
    tl.store(target + place * SIZE + column, x, live & (column < SIZE))


@triton.jit(do_not_specialize=["stride"])
def _rotate_and_store(
    queries, query_stride, query_weight, query_bias, query_epsilon, QUERY_CENTERED: tl.constexpr,
    keys, key_stride, key_weight, key_bias, key_epsilon, KEY_CENTERED: tl.constexpr,
    values, value_stride, value_weight, value_bias, value_epsilon, VALUE_CENTERED: tl.constexpr,
    cos_sin, query_scales, positions, owners, ready, cache, scales, table, stride,
    RING: tl.constexpr, COUNT: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr,
    PAIRS: tl.constexpr, HEADS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """HEADS query heads of one token, and the KV heads of the same numbers, if there are any."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS
    head, position = first + tl.arange(0, HEADS)[:, None], tl.load(positions + token)
    q = _head_tile(
        queries + token * query_stride, head, query_weight, query_bias, query_epsilon,
        cos_sin, token, COUNT, SIZE, TILE, PAIRS, QUERY_CENTERED,
    )  # fmt: skip
    if query_scales is not None:
        q *= tl.load(query_scales + position)
    _store(q, ready, None, token * COUNT + head, head < COUNT, SIZE, TILE)
    if keys is not None:  # noqa: SIM102 (this test is made once, and the next at each launch)
        if first < KV:
            cell = cells(tl.load(owners + token), position, table, stride, RING)
            k = _head_tile(
                keys + token * key_stride, head, key_weight, key_bias, key_epsilon, cos_sin, token,
                KV, SIZE, TILE, PAIRS, KEY_CENTERED,
            )  # fmt: skip
            _store(k, cache, scales, 2 * cell * KV + head, head < KV, SIZE, TILE)
            v = _head_tile(
                values + token * value_stride, head, value_weight, value_bias, value_epsilon, None,
                token, KV, SIZE, TILE, 0, VALUE_CENTERED,
            )  # fmt: skip
            _store(v, cache, scales, (2 * cell + 1) * KV + head, head < KV, SIZE, TILE)


def rotate_and_store(
    sources: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    heads: Heads,
    weights: DeviceWeights,
    cos_sin: torch.Tensor | None,
    inputs: Inputs,
    cache: Cache,
    dtype: torch.dtype,
) -> torch.Tensor:
    """From queries, keys and values, the queries to attend with: [tokens, count * size]."""

    def norm_arguments(x: torch.Tensor | None, norm: Norm | None) -> tuple[object, ...]:
        if x is None or norm is None:
            return x, 0 if x is None else x.stride(0), None, None, 0.0, False
        vectors = weights.vector(norm.weight), weights.vector(norm.bias)
        return x, x.stride(0), *vectors, float(norm.epsilon), norm.centered

    queries, keys, values = sources
    ready = queries.new_empty(queries.shape, dtype=dtype)
    tile = triton.next_power_of_2(heads.size)
    at_once = min(triton.next_power_of_2(heads.count), max(1, 1024 // tile))
    _rotate_and_store[(len(queries), triton.cdiv(heads.count, at_once))](
        *norm_arguments(queries, heads.query_norm),
        *norm_arguments(keys, heads.key_norm),
        *norm_arguments(values, heads.value_norm),
        *(cos_sin, weights.vector(heads.query_scales), inputs.positions, inputs.owners, ready),
        *(cache.values, cache.scales, *CellTable.of(cache, heads, inputs)),
        *(heads.count, heads.kv_count, heads.size, 0 if cos_sin is None else cos_sin.shape[2]),
        *(at_once, tile),
    )
    return ready
