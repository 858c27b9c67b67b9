"""Kernels that search for blocks' scales. A lane is a row of the matrix.

`values` and `levels` are [blocks, size, rows], and `importance` is [blocks, size]. `scales` and
`units` are [2, blocks, rows], as in `Rounded`. `rows` is a multiple of the lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from dunnock.backends.cpu.jit.compiler import Native, load, parameters
from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I8,
    Address,
    In,
    InOut,
    Out,
    Type,
    Value,
    Variable,
    constant,
    constants,
    embedded,
    intrinsic,
    loop,
    select,
)
from dunnock.backends.cpu.kernels.math import (
    ROUNDER,
    absolute,
    maximum,
    minimum,
    polynomial,
    round_to_int,
)
from dunnock.export.blocks.grids import NONLINEAR_LEVELS, Grid

_TINY = 1e-30
# Rounding this cubic of a value gives the first of two adjacent levels, one of them the nearest.
_LEVEL_BELOW = np.polyfit(NONLINEAR_LEVELS, np.arange(16) - 0.5, 3).tolist()


class _Best:
    """Each lane's candidate with the least error so far. An error of NaN never wins."""

    def __init__(self, vector: Type) -> None:
        self.error = Variable(constant(vector, float("inf")))
        self.scale, self.offset = Variable(constant(vector, 0)), Variable(constant(vector, 0))

    def offer(self, error: Value, scale: Value, offset: Value) -> None:
        wins = error < self.error.value
        for kept, new in ((self.error, error), (self.scale, scale), (self.offset, offset)):
            kept.value = select(wins, new, kept.value)


@dataclass(frozen=True)
class _Search:
    isa: Isa
    grid: Grid

    @property
    def vector(self) -> Type:
        return F32 * self.isa.lanes

    def _block(self, values: Address, block: Value, row: Value, rows: Value) -> list[Value]:
        first = values + 4 * (block * self.grid.size * rows + row)
        return [(first + 4 * k * rows).load(self.vector) for k in range(self.grid.size)]

    def _weights(self, xs: list[Value], importance: Address, emphasis: float) -> list[Value]:
        """What each squared error counts for. With `emphasis`, large values count for more."""
        weights = [importance.load(F32, k).broadcast(self.isa.lanes) for k in range(len(xs))]
        if not emphasis:
            return weights
        squares = [x * x for x in xs]
        factor = emphasis * len(xs) / (reduce(Value.__add__, squares) + _TINY)
        root = f"sqrt.{self.vector.suffix}"
        return [
            weight * intrinsic(root, self.vector, self.isa.fma(square, factor, 1.0))
            for weight, square in zip(weights, squares, strict=True)
        ]

    def _candidates(self, xs: list[Value]) -> Iterator[tuple[Value, Value]]:
        """A loop over the grid's candidates, as scales and offsets."""
        low, high, places = reduce(minimum, xs), reduce(maximum, xs), self.grid.candidates()
        if self.grid.multiples:  # such an offset cannot be positive
            low = minimum(low, 0.0)
        extreme, table = select(high + low > 0.0, high, low), embedded(places.tobytes())
        for index in loop(0, len(places)):
            if self.grid.has_offset:
                first, last = table.load(F32, 2 * index), table.load(F32, 2 * index + 1)
                scale = (high - low) / (last - first)
                yield scale, low - scale * first
            else:
                yield extreme / table.load(F32, index), constant(self.vector, 0)

    def _nearest(self, x: Value) -> Value:
        x = _clamped(x, self.grid.low, self.grid.high)
        if not self.grid.is_nonlinear:
            return x + ROUNDER - ROUNDER
        index = round_to_int(_clamped(polynomial(self.isa, x, _LEVEL_BELOW), 0, 14))
        table = constants(I8, NONLINEAR_LEVELS)
        below, above = (
            (self.isa.look_up(table, each) << 24).shift_signed(24).to(F32)
            for each in (index, index + 1)
        )
        return select(x + x > below + above, above, below)


@dataclass(frozen=True)
class FitScales(_Search):
    """Each block's best scale and offset, if they could be any numbers.

    Each candidate fixes the levels, and weighted least squares then gives the scale and offset.
    """

    emphasis: float

    def run(
        self,
        blocks: Value,
        scratch: Address,
        *,
        values: In,
        importance: In,
        scales: Out,
        rows: Value,
    ) -> None:
        fma, zero = self.isa.fma, constant(self.vector, 0)
        for block in loop(0, blocks):
            for row in loop(0, rows, self.isa.lanes):
                xs = self._block(values, block, row, rows)
                ws = self._weights(xs, importance + 4 * len(xs) * block, self.emphasis)
                total, best = reduce(Value.__add__, ws), _Best(self.vector)
                mean = reduce(Value.__add__, map(Value.__mul__, ws, xs)) / total
                for scale, offset in self._candidates(xs):
                    inverse = _inverse(scale)
                    shift, sum_q, sum_qq, sum_qx = zero - offset * inverse, zero, zero, zero
                    for x, w in zip(xs, ws, strict=True):
                        q = self._nearest(fma(x, inverse, shift))
                        wq = w * q
                        sum_q, sum_qq, sum_qx = sum_q + wq, fma(wq, q, sum_qq), fma(wq, x, sum_qx)
                    # Each error leaves out the sum of `w * x * x`, which all candidates share.
                    scale, offset = sum_qx * _inverse(sum_qq), zero
                    if self.grid.has_offset:
                        spread = sum_qq - sum_q * sum_q / total
                        slope = select(spread > sum_qq * 1e-5, (sum_qx - sum_q * mean) / spread, 0)
                        offset = mean - slope * sum_q / total
                        if self.grid.multiples:
                            slope = select(offset > 0.0, scale, slope)
                            offset = minimum(offset, 0.0)
                        scale = slope
                    best.offer(zero - scale * sum_qx - offset * mean * total, scale, offset)
                at = scales + 4 * (block * rows + row)
                at.store(best.scale.value)
                (at + 4 * blocks * rows).store(best.offset.value)


@dataclass(frozen=True)
class RoundBlocks(_Search):
    """Each block's levels, with a scale and offset that the type can store.

    It starts from what `FitScales` left in `scales`. With `feeds_back` it tries every candidate
    instead, and value `k` first gains the error of each earlier value `j` times `feedback[k, j]`.
    """

    emphasis: float
    feeds_back: bool

    def run(
        self,
        blocks: Value,
        scratch: Address,
        *,
        values: In,
        importance: In,
        feedback: In,
        units: In,
        scales: InOut,
        levels: Out,
        rows: Value,
    ) -> None:
        for block in loop(0, blocks):
            for row in loop(0, rows, self.isa.lanes):
                xs = self._block(values, block, row, rows)
                ws = self._weights(xs, importance + 4 * len(xs) * block, self.emphasis)
                places = [4 * ((blocks * part + block) * rows + row) for part in (0, 1)]
                unit, start = (
                    [(a + at).load(self.vector) for at in places] for a in (units, scales)
                )
                scale, offset = self._choose(xs, ws, feedback, unit, start)
                (scales + places[0]).store(scale)
                (scales + places[1]).store(offset)
                for k, q in enumerate(self._try(xs, ws, feedback, unit, scale, offset)[1]):
                    (levels + ((block * len(xs) + k) * rows + row)).store(round_to_int(q).to(I8))

    def _choose(
        self,
        xs: list[Value],
        ws: list[Value],
        feedback: Address,
        unit: list[Value],
        start: list[Value],
    ) -> tuple[Value, Value]:
        best, inverses = _Best(self.vector), [_inverse(each) for each in unit]

        def offer(scale: Value, offset: Value) -> None:
            scale, offset = self._storable(scale), self._storable(offset)
            best.offer(self._try(xs, ws, feedback, unit, scale, offset)[0], scale, offset)

        if self.feeds_back:
            for scale, offset in self._candidates(xs):
                offer(scale * inverses[0], offset * inverses[1])
            scale, offset = best.scale.value, best.offset.value
        else:
            scale, offset = start[0] * inverses[0], start[1] * inverses[1]
        if self.grid.multiples:
            offset_moves = (0, -1, 1, -2, 2) if self.grid.has_offset else (0,)
            moves = np.array([*product((0, -1, 1, -2, 2), offset_moves)], np.float32)
            table = embedded(moves.tobytes())
            for index in loop(0, len(moves)):
                offer(scale + table.load(F32, 2 * index), offset + table.load(F32, 2 * index + 1))
        elif self.feeds_back:
            table = embedded(np.array([0.988, 0.994, 1.006, 1.012], np.float32).tobytes())
            for index in loop(0, 4):
                offer(scale * table.load(F32, index), offset)
        else:
            offer(scale, offset)
        return best.scale.value, best.offset.value

    def _storable(self, x: Value) -> Value:
        if self.grid.multiples:
            return _clamped(x, *self.grid.multiples) + ROUNDER - ROUNDER
        return self.isa.from_half(self.isa.to_half(x))

    def _try(
        self,
        xs: list[Value],
        ws: list[Value],
        feedback: Address,
        unit: list[Value],
        scale: Value,
        offset: Value,
    ) -> tuple[Value, list[Value]]:
        """The weighted squared error, and the levels."""
        fma, scale, offset = self.isa.fma, scale * unit[0], offset * unit[1]
        inverse, negated, total = _inverse(scale), 0.0 - scale, constant(self.vector, 0)
        levels: list[Value] = []
        errors: list[Value] = []
        for k, (x, w) in enumerate(zip(xs, ws, strict=True)):
            target = x = x - offset if self.grid.has_offset else x
            for j, error in enumerate(errors if self.feeds_back else ()):
                target = fma(error, feedback.load(F32, k * len(xs) + j, pinned=True), target)
            levels.append(self._nearest(target * inverse))
            errors.append(fma(levels[-1], negated, x))
            miss = fma(levels[-1], negated, target)
            total = fma(miss * w, miss, total)
        return total, levels


def _clamped(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, float(low)), float(high))


def _inverse(x: Value) -> Value:
    return select(absolute(x) > _TINY, 1.0 / x, 0.0)


class Launcher:
    """Calls a kernel on this thread, without the GIL."""

    def __init__(self, kernel: FitScales | RoundBlocks) -> None:
        self._function, self._names = Native(load([kernel])[kernel]), [*parameters(kernel)]

    def __call__(self, values: np.ndarray, **arrays: np.ndarray) -> None:
        arrays["values"] = values
        assert all(array.flags.c_contiguous for array in arrays.values())
        numbers = {name: array.ctypes.data for name, array in arrays.items()}
        numbers["rows"] = values.shape[-1]
        arguments = np.array([numbers[name] for name in self._names], np.int64)
        self._function(arguments.ctypes.data, len(values), None)
