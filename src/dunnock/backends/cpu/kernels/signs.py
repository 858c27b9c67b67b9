"""Products with 1-bit weights, by looking sums up instead of multiplying.

Four weights can meet four inputs in only 16 ways. So a token's inputs are stored as a table of
those 16 signed sums for each four columns, and one byte shuffle looks up a whole vector of rows.
"""

from dataclasses import dataclass
from functools import reduce

from dunnock.backends.cpu.jit.trace import (
    F32,
    I8,
    I16,
    I32,
    Address,
    Value,
    constant,
    constants,
    loop,
)
from dunnock.backends.cpu.kernels.arithmetic import Arithmetic, Operands, Tile
from dunnock.backends.cpu.kernels.layouts import ONES, Layout
from dunnock.backends.cpu.kernels.math import absolute, maximum, reduce_lanes, round_to_int

_TABLES = 32  # in a block
_TABLE = I8 * 16


@dataclass(frozen=True)
class SignArithmetic(Arithmetic):
    """Inputs are a block's tables, rounded to bytes around 128, then their scale. A byte of a
    vector is a row. The operands are each table's indexes, then the scale.
    """

    columns = input_columns = 4 * _TABLES
    input_size = _TABLES * _TABLE.size + 16
    operand_count = _TABLES + 1
    tokens = 1
    token_group = 32

    @property
    def lanes(self) -> int:
        return 4 * self.isa.lanes

    @property
    def operands_size(self) -> int:
        return (_TABLES + 4) * self.lanes

    def store_input(self, to: Address, slices: list[Value]) -> None:
        bounds = []
        for index, x in enumerate(slices):
            to.store(x, index)  # each four floats are replaced by their table below
            a, b, c, d = (absolute(x).shuffle(range(i, x.type.lanes, 4)) for i in range(4))
            bounds.append((a + b + c + d).view(I32))
        largest = reduce_lanes(maximum, reduce(maximum, bounds)).view(F32)
        to.store(largest * (1 / 127), self.columns)
        inverse = 127 / maximum(largest, 1e-30)
        signs = [constants(F32, [2 * (n >> bit & 1) - 1 for n in range(16)]) for bit in range(4)]
        for table in loop(0, _TABLES):
            sums = signs[0] * to.load(F32, 4 * table)
            for bit in range(1, 4):
                sums = self.isa.fma(signs[bit], to.load(F32, 4 * table + bit), sums)
            to.store((round_to_int(sums * inverse) + 128).to(I8), table)

    def operands(self, weights: Layout) -> Operands:
        def operand(number: int) -> Value:
            if number == _TABLES:
                return weights.half("d")
            return weights.word("qs", number // 2).view(I32) >> number % 2 * 4 & 15 * ONES

        return operand

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Address]) -> None:
        # Widening every entry would cost more than looking it up. So each row keeps two bytes:
        # the low byte of its sum, and the mean of its entries, from a tree of halvings.
        isa, [totals], [tables] = self.isa, tile, inputs
        lows = [constant(I8 * self.lanes, 0)] * len(weights)

        def means(first: int, count: int) -> list[Value]:
            if count > 1:
                halves = means(first, count // 2), means(first + count // 2, count // 2)
                return [isa.pin(_mean(x, y)) for x, y in zip(*halves, strict=True)]
            table = tables.load(_TABLE, first)
            found = [isa.look_up(table, operand(first)).view(I8) for operand in weights]
            lows[:] = [isa.pin(low + entries) for low, entries in zip(lows, found, strict=True)]
            return found

        for v, mean in enumerate(means(0, _TABLES)):
            # Halving rounds up, so 32 means are 0 to 80 above the sum: its low byte says how far.
            excess = ((mean << 5) - lows[v]).to(I16, unsigned=True)
            sums = (mean.to(I16, unsigned=True) << 5) - excess - 128 * _TABLES
            part = sums.to(I32).to(F32) * weights[v](_TABLES)
            totals[v].value = isa.fma(part, tables.load(F32, self.columns), totals[v].value)


def _mean(x: Value, y: Value) -> Value:
    return (x.to(I16, unsigned=True) + y.to(I16, unsigned=True) + 1 >> 1).to(I8)
