"""Matmuls and embedding look-ups, straight from the planes that `planes.py` describes."""

import torch
import triton
import triton.language as tl

from dunnock.backends.torch.kernels.routing import Routes, expert_tile
from dunnock.backends.torch.planes import FIRST_SCALE, FORMATS
from dunnock.backends.torch.weights import DeviceMatrix, FusedLinear

_DEPTH = 128  # columns in a tile: a whole number of every format's groups
_MOST_SPLITS = 8
_FIRST_SCALE = tl.constexpr(FIRST_SCALE)
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _bits(plane, rows, start, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr):
    """[rows, DEPTH] codes, from column `start`."""
    EACH: tl.constexpr = 32 // BITS
    word = start // DEPTH * (DEPTH // EACH) + tl.arange(0, DEPTH // EACH)[None, :]
    words = tl.load(plane + rows * (COLUMNS // EACH) + word, word < COLUMNS // EACH, 0)
    codes = (words[:, :, None] >> (tl.arange(0, EACH) * BITS)[None, None, :]) & ((1 << BITS) - 1)
    return tl.reshape(codes, (rows.shape[0], DEPTH))


@triton.jit
def _factors(
    by_block, by_group, codebook, rows, start,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """[rows, groups, 1] scales or minima, from column `start`."""
    group = start // DEPTH * (DEPTH // GROUP) + tl.arange(0, DEPTH // GROUP)[None, :]
    live = group < COLUMNS // GROUP
    block = rows * (COLUMNS // BLOCK) + group // (BLOCK // GROUP)
    factors = tl.load(by_block + block, live, 0)
    if by_block.dtype.element_ty == tl.uint8:
        factors = tl.load(codebook + _FIRST_SCALE + factors.to(tl.int32), live, 0.0)
    factors = factors.to(tl.float32)
    if by_group is not None:
        factors *= tl.load(by_group + rows * (COLUMNS // GROUP) + group, live, 0).to(tl.float32)
    return factors[:, :, None]


@triton.jit
def _tile(
    low, high, scales, group_scales, minima, group_minima, codebook, rows, start,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    LOW: tl.constexpr, HIGH: tl.constexpr, ZERO: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] weights from column `start`, and 0 past the last. `rows` is a column."""
    if scales is None:
        column = start + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(low + rows * COLUMNS + column, column < COLUMNS, 0.0)
    else:
        codes = _bits(low, rows, start, COLUMNS, DEPTH, LOW)
        if high is not None:
            codes |= _bits(high, rows, start, COLUMNS, DEPTH, HIGH) << LOW
        if LOW == 1:
            codes *= 2
        if codebook is not None:
            levels = tl.load(codebook + codes)
        else:
            levels = (codes - ZERO).to(tl.float32)
        groups = tl.reshape(levels, (rows.shape[0], DEPTH // GROUP, GROUP))
        groups *= _factors(
            scales, group_scales, codebook, rows, start, COLUMNS, DEPTH, BLOCK, GROUP
        )
        if minima is not None:
            groups -= _factors(
                minima, group_minima, None, rows, start, COLUMNS, DEPTH, BLOCK, GROUP
            )
        weights = tl.reshape(groups, (rows.shape[0], DEPTH))
    return weights


@triton.jit(do_not_specialize=["count", "capacity"])
def _matmul(
    source, stride, scale, bias, residual, residual_stride, target, count, outputs,
    loads, members, capacity, EXPERTS: tl.constexpr, SHARING: tl.constexpr,
    low, high, scales, group_scales, minima, group_minima, codebook,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    LOW: tl.constexpr, HIGH: tl.constexpr, ZERO: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """One tile of `target`, [splits, count, outputs], from the SPAN columns of its split.

    With `loads`, the tile's tokens are choices of one expert, as `Routes` numbers them, and
    SHARING consecutive choices read the same row of `source`.
    """
    if loads is None:
        expert, token = 0, tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    else:
        expert, token = expert_tile(loads, members, capacity, count, EXPERTS, TOKENS)
        if expert == EXPERTS:
            return
    token = token.to(tl.int64)[None, :]
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    split = tl.program_id(2)
    # Past the end, compute the last again and store nothing.
    tokens = tl.minimum(token, count - 1) // SHARING
    rows = expert * outputs + tl.minimum(row, outputs - 1)
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for step in range(SPAN // DEPTH):
        start = split * SPAN + step * DEPTH
        weights = _tile(
            low, high, scales, group_scales, minima, group_minima, codebook, rows, start,
            COLUMNS, DEPTH, BLOCK, GROUP, LOW, HIGH, ZERO,
        )  # fmt: skip
        column = start + tl.arange(0, DEPTH)[:, None]
        x = tl.load(source + tokens * stride + column, column < COLUMNS, 0.0)
        # The weights go first: that is the side that tensor cores take from registers.
        sums = tl.dot(weights.to(DOT), x.to(DOT), sums, input_precision="ieee")
    if scale is not None:
        sums *= tl.load(scale + rows)
    if split == 0:
        if bias is not None:
            sums += tl.load(bias + rows)
        if residual is not None:
            sums += tl.load(residual + tokens * residual_stride + rows).to(tl.float32)
    place = (split * count + token) * outputs + row
    tl.store(target + place, sums, (token < count) & (row < outputs))


@triton.jit
def _embed(
    index, target, low, high, scales, group_scales, minima, group_minima, codebook,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    LOW: tl.constexpr, HIGH: tl.constexpr, ZERO: tl.constexpr,
):  # fmt: skip
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    rows = tl.load(index + token + tl.arange(0, 1)).to(tl.int64)[:, None]
    weights = _tile(
        low, high, scales, group_scales, minima, group_minima, codebook, rows, start,
        COLUMNS, DEPTH, BLOCK, GROUP, LOW, HIGH, ZERO,
    )  # fmt: skip
    column = start + tl.arange(0, DEPTH)[None, :]
    tl.store(target + token * COLUMNS + column, weights.to(tl.float32), column < COLUMNS)


def _matrix_arguments(matrix: DeviceMatrix, depth: int) -> tuple[object, ...]:
    """The kernels' arguments from `low` to `ZERO`."""
    layout = (0, 0, 0, 0, 0)
    if matrix.kind is not None:
        assert matrix.planes.scales is not None
        form, block = FORMATS[matrix.kind], matrix.columns // matrix.planes.scales.shape[1]
        layout = (block, form.group, form.low, form.high, form.zero)
    return (*matrix.planes, matrix.codebook, matrix.columns, depth, *layout)


def embed(matrix: DeviceMatrix, index: torch.Tensor) -> torch.Tensor:
    rows, depth = index.new_empty((len(index), matrix.columns), dtype=torch.float32), 4 * _DEPTH
    grid = (len(index), triton.cdiv(matrix.columns, depth))
    _embed[grid](index, rows, *_matrix_arguments(matrix, depth))
    return rows


def matmul(
    x: torch.Tensor,
    fused: FusedLinear,
    residual: torch.Tensor | None,
    routes: Routes | None,
    dtype: torch.dtype,
    processors: int,
) -> torch.Tensor:
    """The operands are in `dtype`, and the result is float32.

    With `routes`, the result has a row for each choice of an expert, and `x` has one for each
    choice or for each token.
    """
    matrix, count, experts = fused.matrix, len(x), 1
    groups: tuple[object, ...] = (None, None, 0, 1, 1)
    if routes is not None:
        count, experts = routes.weights.numel(), len(routes.loads)
        groups = (routes.loads, routes.members, len(routes.weights), experts, count // len(x))
    tokens, rows = (16, 32) if count <= 16 * experts or dtype == torch.float32 else (64, 64)
    # This many tiles hold any choices, even if the last tile of every expert has only one.
    tiles = min(count, (count + experts * (tokens - 1)) // tokens)
    grid = (tiles, triton.cdiv(fused.outputs, rows))
    # A few tokens make too few tiles to keep the memory busy, so the columns are split (split-K).
    # The parts are added in order, since atomic sums would differ from run to run.
    steps, splits = triton.cdiv(matrix.columns, _DEPTH), 1
    if grid[0] == 1:
        splits = max(1, min(2 * processors // grid[1], steps // 2, _MOST_SPLITS))
    span = triton.cdiv(steps, splits) * _DEPTH
    splits = triton.cdiv(matrix.columns, span)
    parts = x.new_empty((splits, count, fused.outputs), dtype=torch.float32)
    if count:
        x, stride = x.to(dtype), 0 if residual is None else residual.stride(0)
        _matmul[(*grid, splits)](
            x, x.stride(0), fused.scale, fused.bias, residual, stride, parts, count, fused.outputs,
            *groups, *_matrix_arguments(matrix, _DEPTH), tokens, rows, span, TYPES[dtype],
            num_stages=3,
        )  # fmt: skip
    return parts.sum(0) if splits > 1 else parts[0]
