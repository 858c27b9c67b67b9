"""Operations within one row: norms and activations."""

import torch
import triton
import triton.language as tl

from dunnock.models.ops import Activation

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
    source, stride, times, times_stride, target,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = column < WIDTH
    x = activated(tl.load(source + row * stride + column, live, 0.0).to(tl.float32), ACTIVATION)
    if times is not None:
        x *= tl.load(times + row * times_stride + column, live, 0.0).to(tl.float32)
    tl.store(target + row * WIDTH + column, x, live)


def activate(
    x: torch.Tensor, activation: Activation, times: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    (rows, width), y = x.shape, x.new_empty(x.shape, dtype=dtype)
    if rows:
        stride = 0 if times is None else times.stride(0)
        grid = (rows, triton.cdiv(width, _COLUMNS))
        _activate[grid](x, x.stride(0), times, stride, y, width, _COLUMNS, activation)
    return y
