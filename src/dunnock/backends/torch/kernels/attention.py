"""Flash attention over the cache, a tile of keys at a time, for prefill and decode alike.

A tile's rows are pairs of a token and a query head, all of one KV head, so each key is read once
for its whole group. A small decode step also splits the keys among programs, and merges them.
"""

import torch
import triton
import triton.language as tl

from dunnock.backends.torch.inputs import Inputs
from dunnock.backends.torch.kernels.heads import BLOCK, CellTable, cells
from dunnock.backends.torch.memory import Cache
from dunnock.backends.torch.weights import DeviceWeights
from dunnock.models.ops import Heads

_MOST_SPLITS = 16
_TILE_BYTES = 16 << 10  # with this much, the shared memory of any card since Ampere is enough
_LOWEST_SCORE = tl.constexpr(-1e30)  # with -inf, a row that sees no key would be NaN


@triton.jit
def _load_heads(cache, scales, place, SIZE: tl.constexpr, TILE: tl.constexpr):
    """[keys, TILE] from the cache's heads at `place`."""
    column = tl.arange(0, TILE)[None, :]
    x = tl.load(cache + place[:, None] * SIZE + column, column < SIZE, 0)
    if scales is not None:
        block = tl.arange(0, TILE // BLOCK)[None, :]
        scale = tl.load(scales + place[:, None] * (SIZE // BLOCK) + block, block < SIZE // BLOCK, 0)
        blocks = tl.reshape(x, (x.shape[0], TILE // BLOCK, BLOCK)).to(tl.float32)
        x = tl.reshape(blocks * scale.to(tl.float32)[:, :, None], (x.shape[0], TILE))
    return x


@triton.jit(do_not_specialize=["stride"])
def _attend(
    queries, positions, horizons, offsets, bias, sinks, scale, target, log_sum_exps,
    cache, scales, table, stride, RING: tl.constexpr,
    KV: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, REACH: tl.constexpr, CAP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """`target` is [tokens, heads, SPLITS, SIZE], and `log_sum_exps` is without the last axis."""
    first_row, sequence = tl.program_id(0) * ROWS, tl.program_id(1)
    kv_head, split = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    offset = tl.load(offsets + sequence)
    count = tl.load(offsets + sequence + 1) - offset
    if first_row < count * GROUP:
        start = tl.load(positions + offset)
        row, column = first_row + tl.arange(0, ROWS), tl.arange(0, TILE)[None, :]
        token, head = tl.minimum(row // GROUP, count - 1), kv_head * GROUP + row % GROUP
        place = (offset + token).to(tl.int64) * (KV * GROUP) + head
        q = tl.load(queries + place[:, None] * SIZE + column, column < SIZE, 0.0)

        # The positions that any of these rows sees, and this split's share of them.
        last = start + tl.minimum((first_row + ROWS - 1) // GROUP, count - 1)
        low, high = start * 0, start + count
        horizon = start + token
        if horizons is not None:
            horizon = tl.load(horizons + offset + token)
        if CAUSAL:
            high = tl.max(horizon) + 1
        if WINDOW > 0:
            low = tl.maximum(start + first_row // GROUP - WINDOW + 1, 0)
            if not CAUSAL:
                high = tl.minimum(high, last + WINDOW)
        share = tl.cdiv(high - low, SPLITS * KEYS) * KEYS
        low += split * share
        high = tl.minimum(high, low + share)

        row_max = tl.full((ROWS,), _LOWEST_SCORE, tl.float32)
        row_sum, attended = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, TILE), tl.float32)
        if sinks is not None:  # noqa: SIM102 (this test is made once, and the next at each launch)
            if split == 0:  # a sink counts as a first key, whose value is 0
                row_max, row_sum = tl.maximum(row_max, tl.load(sinks + head)), row_sum + 1
        for first_key in range(low, high, KEYS):
            position = first_key + tl.arange(0, KEYS)
            # Past the end, read the last key again: the cells there may hold anything.
            cell = cells(sequence, tl.minimum(position, high - 1), table, stride, RING)
            k = _load_heads(cache, scales, 2 * cell * KV + kv_head, SIZE, TILE).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if CAP > 0:  # CAP * tanh(scores / CAP)
                scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
            distance = position[None, :] - (start + token)[:, None]
            if bias is not None:
                entry = REACH + tl.minimum(tl.maximum(distance, -REACH), REACH)
                scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + entry)
            visible = position[None, :] < high
            if CAUSAL:
                visible = visible & (position[None, :] <= horizon[:, None])
            if WINDOW > 0:
                visible = visible & ((-distance if CAUSAL else tl.abs(distance)) < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            rescale, weights = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
            v = _load_heads(cache, scales, (2 * cell + 1) * KV + kv_head, SIZE, TILE).to(q.dtype)
            attended = tl.dot(
                weights.to(q.dtype), v, attended * rescale[:, None], input_precision="ieee"
            )
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)

        live, row_sum = row < count * GROUP, tl.where(row_sum == 0, 1.0, row_sum)
        part = place * SPLITS + split
        attended /= row_sum[:, None]
        tl.store(target + part[:, None] * SIZE + column, attended, live[:, None] & (column < SIZE))
        if log_sum_exps is not None:
            tl.store(log_sum_exps + part, row_max + tl.log(row_sum), live)


@triton.jit
def _merge(
    parts, log_sum_exps, target, SIZE: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr
):
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    part = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sum_exps + part)
    weights = tl.exp(logs - tl.max(logs))
    attended = tl.load(parts + part[:, None] * SIZE + column[None, :], column[None, :] < SIZE, 0.0)
    attended = tl.sum(attended * weights[:, None], 0) / tl.sum(weights)
    tl.store(target + head * SIZE + column, attended, column < SIZE)


def attend(
    queries: torch.Tensor,
    heads: Heads,
    weights: DeviceWeights,
    inputs: Inputs,
    cache: Cache,
    dtype: torch.dtype,
    processors: int,
) -> torch.Tensor:
    """[tokens, count * size] in `dtype`. The matmuls run in the type of `queries`."""
    sequences, group = len(inputs.slots), heads.count // heads.kv_count
    bias, sinks = weights.vector(heads.distance_bias), weights.vector(heads.sinks)
    tile = max(16, triton.next_power_of_2(heads.size))
    fitting = max(16, min(64, _TILE_BYTES // (tile * queries.element_size())))
    rows, splits = fitting if inputs.longest * group > 16 else 16, 1
    if inputs.longest == 1:
        idle = triton.cdiv(2 * processors, sequences * heads.kv_count)
        splits = min(triton.next_power_of_2(idle), _MOST_SPLITS)
    parts = attended = queries.new_empty(queries.shape, dtype=dtype)
    log_sum_exps = None
    if splits > 1:
        log_sum_exps = queries.new_empty((len(queries) * heads.count, splits), dtype=torch.float32)
        parts = log_sum_exps.new_empty((*log_sum_exps.shape, heads.size))
    _attend[(triton.cdiv(inputs.longest * group, rows), sequences, heads.kv_count * splits)](
        *(queries, inputs.positions, inputs.horizons if heads.looks_ahead else None),
        *(inputs.offsets, bias, sinks, float(heads.scale)),
        *(parts, log_sum_exps, cache.values, cache.scales, *CellTable.of(cache, heads, inputs)),
        *(heads.kv_count, group, heads.size, heads.causal, min(heads.window or 0, 2**30)),
        *(0 if bias is None else bias.shape[1] // 2, heads.score_cap or 0.0),
        *(rows, fitting, tile, splits),
        num_stages=2 if tile * queries.element_size() <= 1024 else 1,
    )
    if log_sum_exps is not None:
        _merge[(len(log_sum_exps),)](parts, log_sum_exps, attended, heads.size, tile, splits)
    return attended
