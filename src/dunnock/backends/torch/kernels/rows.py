"""Operations within one row: norms, activations and Hadamard transforms."""

import torch
import triton
import triton.language as tl

from dunnock.models.ops import Activation, ClampedSwiglu, Hadamard

_COLUMNS = 1024


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return x


@triton.jit
def _norm(
    source, stride, weight, bias, target, epsilon,
    WIDTH: tl.constexpr, TILE: tl.constexpr, CENTERED: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    live = column < WIDTH
    x = tl.load(source + row * stride + column, live, 0.0).to(tl.float32)
    if CENTERED:
        x = tl.where(live, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight + column, live, 0.0)
    if bias is not None:
        x += tl.load(bias + column, live, 0.0)
    tl.store(target + row * WIDTH + column, x, live)


def norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    epsilon: float,
    centered: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    (rows, width), y = x.shape, x.new_empty(x.shape, dtype=dtype)
    tile = triton.next_power_of_2(width)
    if rows:
        warps = min(max(tile // 512, 1), 8)
        _norm[(rows,)](
            x, x.stride(0), weight, bias, y, float(epsilon), width, tile, centered, num_warps=warps
        )
    return y


@triton.jit
def _activate(
    source, stride, times, times_stride, target, WIDTH: tl.constexpr, TILE: tl.constexpr,
    SPREAD: tl.constexpr, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Each column of `source` serves SPREAD columns of the result."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = column < WIDTH
    x, factor = tl.load(source + row * stride + column // SPREAD, live, 0.0).to(tl.float32), 1.0
    if times is not None:
        factor = tl.load(times + row * times_stride + column, live, 0.0).to(tl.float32)
    if ACTIVATION == "clamped_swiglu":  # unlike `tl.minimum`, these comparisons keep a NaN
        x = tl.where(x > LIMIT, LIMIT, x)
        x *= tl.sigmoid(SLOPE * x)
        factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor)) + 1
    else:
        x = activated(x, ACTIVATION)
    tl.store(target + row * WIDTH + column, x * factor, live)


def activate(
    x: torch.Tensor,
    activation: Activation | ClampedSwiglu,
    times: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows, width = (x if times is None else times).shape
    y = x.new_empty((rows, width), dtype=dtype)
    if isinstance(activation, ClampedSwiglu):
        function = "clamped_swiglu", float(activation.slope), float(activation.limit)
    else:
        function = activation, 0.0, 0.0
    if rows:
        stride = 0 if times is None else times.stride(0)
        grid, spread = (rows, triton.cdiv(width, _COLUMNS)), width // x.shape[1]
        _activate[grid](x, x.stride(0), times, stride, y, width, _COLUMNS, spread, *function)
    return y


@triton.jit
def _hadamard(
    source, stride, signs, target, scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROUNDS: tl.constexpr, INVERSE: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x, sign = tl.load(source + row * stride + column).to(tl.float32), tl.load(signs + column)
    if not INVERSE:
        x *= sign
    # Each round puts the sums of neighbours in the first half, and their differences in the second.
    for _ in tl.static_range(ROUNDS):
        even, odd = tl.split(tl.reshape(x, (BLOCK // 2, 2)))
        x = tl.reshape(tl.trans(tl.join(even + odd, even - odd)), (BLOCK,))
    if INVERSE:
        x *= sign
    tl.store(target + row * WIDTH + column, x * scale)


def hadamard(
    x: torch.Tensor, rotation: Hadamard, signs: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    (rows, width), y, block = x.shape, x.new_empty(x.shape, dtype=dtype), rotation.block
    if rows:
        rounds = block.bit_length() - 1
        _hadamard[(rows, width // block)](
            x, x.stride(0), signs, y, block**-0.5, width, block, rounds, rotation.inverse
        )
    return y
