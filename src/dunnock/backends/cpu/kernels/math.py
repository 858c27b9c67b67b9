"""Functions of vectors. Each lane's result depends on that lane alone."""

import math
from collections.abc import Callable, Iterable, Sequence

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I32,
    Operand,
    Value,
    Variable,
    alike,
    constants,
    intrinsic,
    select,
)
from dunnock.models.ops import Activation

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LN2_HIGH = 0.693359375  # few enough bits that multiples of it are exact
_EXP_FLOOR = -60.0  # below it the result is 0, so no later product becomes a slow subnormal
_EXP_CEILING = 88.0
# Fitted to exp over half of log(2) on either side of 0, for the least maximum relative error.
_EXP_TERMS = [0.00829023501, 0.041898404, 0.166676401, 0.49999146, 0.999999705, 1.0]
# Twice the normal distribution's tail is a polynomial to the power of -16, the form of Abramowitz
# and Stegun 7.1.28. These terms are fitted to GELU itself, which then comes within 5e-7.
_GELU_TERMS = [6.333007e-6, 4.138369e-5, 5.971821e-5, 3.2493156e-3, 0.021157297, 0.049864138, 1.0]
_GELU_REACH = 8.0  # past it the tail is under 1e-13, and must not become a slow subnormal


def minimum(x: Operand, y: Operand) -> Value:
    x, y = alike(x, y)
    return select(y < x, y, x)


def maximum(x: Operand, y: Operand) -> Value:
    """NaN in `x` is kept, and NaN in `y` is passed over."""
    x, y = alike(x, y)
    return select(y > x, y, x)


def reduce_lanes(combine: Callable[[Value, Value], Value], x: Value, lanes: int = 1) -> Value:
    """Combine the halves of `x` until `lanes` lanes are left."""
    while (count := x.type.lanes) > lanes:
        x = combine(x.shuffle(range(count // 2)), x.shuffle(range(count // 2, count)))
    return x


def lane_sum(x: Value) -> Value:
    return reduce_lanes(Value.__add__, x)


def absolute(x: Value) -> Value:
    return (x.view(I32) & 0x7FFFFFFF).view(F32)


def rsqrt(x: Value) -> Value:
    return 1.0 / intrinsic(f"sqrt.{x.type.suffix}", x.type, x)


def round_to_int(x: Value) -> Value:
    """The nearest int32, for magnitudes below 2**22."""
    return (x + ROUNDER).view(I32) - 0x4B400000


def quantize(x: Value, limit: int) -> tuple[Value, Value]:
    """Codes within `limit`, and their scale. If a value is not finite, neither is the scale."""
    largest = reduce_lanes(maximum, absolute(x).view(I32)).view(F32)
    return round_to_int(x * (limit / maximum(largest, 1e-30))), largest * (1 / limit)


def add_outer(
    isa: Isa, tile: Sequence[Sequence[Variable]], down: Iterable[Value], across: Iterable[Value]
) -> None:
    """tile[i][j] += down[i] * across[j], with only the shorter side held in registers."""
    if len(tile) <= len(tile[0]):
        tile, down, across = list(zip(*tile, strict=True)), across, down
    held = [x.broadcast(tile[0][0].value.type.lanes) for x in across]
    for totals, x in zip(tile, down, strict=True):
        for sum, y in zip(totals, held, strict=True):
            sum.value = isa.pin(isa.fma(x, y, sum.value))


def butterflies(isa: Isa, x: Value, run: int) -> Value:
    """Multiply each `run` of lanes, a power of two, by Sylvester's Hadamard matrix."""
    lanes = range(x.type.lanes)
    for distance in (1 << power for power in range(run.bit_length() - 1)):
        signs = constants(F32, [-1 if lane & distance else 1 for lane in lanes])
        x = isa.fma(x, signs, x.shuffle([lane ^ distance for lane in lanes]))
    return x


def polynomial(isa: Isa, x: Value, coefficients: list[float]) -> Value:
    """Coefficients run from the highest power down."""
    result = isa.fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = isa.fma(result, x, coefficient)
    return result


def exp(isa: Isa, x: Value) -> Value:
    """Within 3e-7 of the true value, relatively, and exactly 1 at 0."""
    return exp_unclamped(isa, minimum(x, _EXP_CEILING))


def exp_unclamped(isa: Isa, x: Value) -> Value:
    """`exp` of values that are too small to overflow."""
    shifted = isa.fma(x, 1 / math.log(2), ROUNDER + 127)
    power = shifted - (ROUNDER + 127)
    rest = isa.fma(power, _LN2_HIGH - math.log(2), isa.fma(power, -_LN2_HIGH, x))
    series = polynomial(isa, rest, _EXP_TERMS)
    return select(x < _EXP_FLOOR, 0.0, series * (shifted.view(I32) << 23).view(F32))


def soft_cap(isa: Isa, x: Value, cap: float) -> Value:
    """cap * tanh(x / cap)"""
    grown = exp(isa, x * (2 / cap))
    return (grown - 1.0) / (grown + 1.0) * cap


def softplus(isa: Isa, x: Value) -> Value:
    """log(1 + exp(x)), through log(1 + e) = 2 * atanh(e / (2 + e))."""
    e = exp(isa, 0.0 - absolute(x))
    z = e / (e + 2.0)
    return maximum(x, 0.0) + z * polynomial(isa, z * z, [2 / n for n in range(15, 0, -2)])


def activate(isa: Isa, x: Value, activation: Activation) -> Value:
    if activation == "identity":
        return x
    if activation == "sigmoid":
        return 1.0 / (exp(isa, 0.0 - x) + 1.0)
    if activation == "relu":
        return maximum(x, 0.0)
    if activation == "gelu":
        size = minimum(absolute(x), _GELU_REACH)
        power = polynomial(isa, size, _GELU_TERMS)
        for _ in range(4):
            power = power * power
        return isa.fma(size / power, -0.5, maximum(x, 0.0))
    slope: Operand = -1.0
    if activation == "gelu_tanh":
        slope = isa.fma(x * x, 0.044715, 1.0) * -math.sqrt(8 / math.pi)
    return x / (exp(isa, x * slope) + 1.0)
