"""Layers that carry a state from token to token. A program walks one sequence's tokens."""

import torch
import triton
import triton.language as tl

from dunnock.backends.torch.inputs import Inputs
from dunnock.backends.torch.kernels.rows import activated
from dunnock.backends.torch.weights import DeviceWeights
from dunnock.models.ops import Convolution, DeltaRule, StateSpace

_COLUMNS = 128
_VALUES = 32


@triton.jit
def _segment(positions, offsets, slots):
    """This program's sequence: its first row, its number of rows, its slot and first position."""
    sequence = tl.program_id(0)
    start, stop = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    slot = tl.load(slots + sequence).to(tl.int64)
    return start.to(tl.int64), stop - start, slot, tl.load(positions + start)


@triton.jit
def _inputs(rows, stride, state, token, live, first, TAPS: tl.constexpr, WIDTH: tl.constexpr):
    """The inputs of the step's tokens `token`. Negative ones come from the state."""
    new = tl.load(rows + token * stride, live & (token >= 0), 0.0).to(tl.float32)
    earlier = live & (token < 0) & (first + token >= 0)
    return new + tl.load(state + (token + TAPS - 1) * WIDTH, earlier, 0.0)


@triton.jit
def _convolve(
    source, stride, weight, bias, states, target, positions, offsets, slots,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    start, count, slot, first = _segment(positions, offsets, slots)
    column, tap = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, TILE)[:, None]
    live = (tap < TAPS) & (column[None, :] < WIDTH)
    rows = source + start * stride + column[None, :]
    state = states + slot * ((TAPS - 1) * WIDTH) + column[None, :]
    weights = tl.load(weight + tap * WIDTH + column[None, :], live, 0.0)
    for token in range(count):
        x = _inputs(rows, stride, state, token + tap - (TAPS - 1), live, first, TAPS, WIDTH)
        y = tl.sum(x * weights, 0)
        if bias is not None:
            y += tl.load(bias + column, column < WIDTH, 0.0)
        y = activated(y, ACTIVATION)
        tl.store(target + (start + token) * WIDTH + column, y, column < WIDTH)
    kept = live & (tap < TAPS - 1)
    last = _inputs(rows, stride, state, count + tap - (TAPS - 1), kept, first, TAPS, WIDTH)
    tl.debug_barrier()  # other threads of this program read the rows that this one overwrites
    tl.store(state + tap * WIDTH, last, kept)


def convolve(
    x: torch.Tensor,
    layer: Convolution,
    weights: DeviceWeights,
    states: torch.Tensor,
    inputs: Inputs,
) -> torch.Tensor:
    (taps, width), y = layer.weight.shape, x.new_empty(x.shape, dtype=torch.float32)
    _convolve[(len(inputs.slots), triton.cdiv(width, _COLUMNS))](
        *(x, x.stride(0), weights.vector(layer.weight), weights.vector(layer.bias), states, y),
        *(inputs.positions, inputs.offsets, inputs.slots),
        *(width, taps, layer.activation, _COLUMNS, triton.next_power_of_2(taps)),
    )
    return y


@triton.jit
def _l2_normalized(x):
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def _recur(
    queries, keys, values, stride, decays, decay_stride, strengths, strength_stride,
    rates, decay_bias, skips, states, target, positions, offsets, slots, query_scale,
    COUNT: tl.constexpr, KEY_COUNT: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, TILED: tl.constexpr,
):  # fmt: skip
    """VALUES columns of one head's state, which stay in registers.

    The delta rule has `strengths`, and Mamba-2 has `skips`.
    """
    start, count, slot, first = _segment(positions, offsets, slots)
    head = tl.program_id(1)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    has_key, has_value = key < KEY_SIZE, value < VALUE_SIZE
    live = has_key[:, None] & has_value[None, :]
    place = states + ((slot * COUNT + head) * KEY_SIZE + key[:, None]) * VALUE_SIZE + value[None, :]
    state = tl.load(place, live & (tl.full((1, 1), first, tl.int32) > 0), 0.0)
    rate, shift = tl.load(rates + head), tl.load(decay_bias + head)
    query = (head % KEY_COUNT if TILED else head // (COUNT // KEY_COUNT)) * KEY_SIZE + key
    for token in range(count):
        row = start + token
        q = tl.load(queries + row * stride + query, has_key, 0.0).to(tl.float32)
        k = tl.load(keys + row * stride + query, has_key, 0.0).to(tl.float32)
        v = tl.load(values + row * stride + head * VALUE_SIZE + value, has_value, 0).to(tl.float32)
        decay = tl.load(decays + row * decay_stride + head).to(tl.float32) + shift
        step = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))  # its softplus
        state *= tl.exp(rate * step)
        if skips is None:
            q, k = _l2_normalized(q)[:, None], _l2_normalized(k)[:, None]
            strength = tl.sigmoid(tl.load(strengths + row * strength_stride + head).to(tl.float32))
            state += k * (strength * (v - tl.sum(k * state, 0)))[None, :]
            y = tl.sum(q * state, 0) * query_scale
        else:
            state += k[:, None] * (step * v)[None, :]
            y = tl.sum(q[:, None] * state, 0) + tl.load(skips + head) * v
        tl.store(target + (row * COUNT + head) * VALUE_SIZE + value, y, has_value)
    tl.debug_barrier()  # a small tile is loaded by more threads than store it
    tl.store(place, state, live)


def recur(
    sources: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None],
    rule: DeltaRule | StateSpace,
    weights: DeviceWeights,
    states: torch.Tensor,
    inputs: Inputs,
) -> torch.Tensor:
    """[tokens * count, value size], before any norm. The first three sources share a stride."""
    queries, keys, values, decays, strengths = sources
    skips = weights.vector(rule.skips) if isinstance(rule, StateSpace) else None
    y = values.new_empty((len(values) * rule.count, rule.value_size), dtype=torch.float32)
    _recur[(len(inputs.slots), rule.count, triton.cdiv(rule.value_size, _VALUES))](
        *(queries, keys, values, values.stride(0), decays, decays.stride(0)),
        *(strengths, 0 if strengths is None else strengths.stride(0)),
        *(weights.vector(rule.rates), weights.vector(rule.decay_bias), skips, states, y),
        *(inputs.positions, inputs.offsets, inputs.slots, rule.key_size**-0.5),
        *(rule.count, rule.key_count, rule.key_size, rule.value_size),
        *(
            triton.next_power_of_2(rule.key_size),
            _VALUES,
            isinstance(rule, DeltaRule) and rule.tiled,
        ),
    )
    return y
