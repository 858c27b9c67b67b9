"""The micro-kernel for 1-bit weights, which looks sums up in a table instead of multiplying.

Four weights can meet four inputs in only 16 ways. So a token's inputs are stored as a table of
those 16 signed sums for each four columns, and one byte shuffle looks up a whole vector of rows.
"""

from dataclasses import dataclass
from functools import reduce

from dunnock.backends.cpu.jit.structs import Operands, Struct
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
from dunnock.backends.cpu.kernels.layouts import ONES, BlockLayout
from dunnock.backends.cpu.kernels.math import absolute, maximum, reduce_lanes, round_to_int
from dunnock.backends.cpu.kernels.microkernels import MicroKernel, Tile

_TABLES = 32  # in a block


@dataclass(frozen=True)
class DotLookupTable(MicroKernel):
    """A table's entries are rounded to bytes around 128. Each byte of a weights' value is one row's
    index into a table.
    """

    inputs = Struct(tables=(I8 * 16, _TABLES), scale=(F32, 1), padding=(F32, 3))
    columns = input_columns = 4 * _TABLES
    tokens = 1
    token_group = 32

    @property
    def lanes(self) -> int:
        return 4 * self.isa.lanes

    @property
    def weights(self) -> Struct:
        return Struct(values=(I32 * self.isa.lanes, _TABLES), scale=(F32 * self.lanes, 1))

    def store_input(self, to: Address, slices: list[Value]) -> None:
        bounds = []
        for index, x in enumerate(slices):
            to.store(x, index)  # each four floats are replaced by their table below
            a, b, c, d = (absolute(x).shuffle(range(i, x.type.lanes, 4)) for i in range(4))
            bounds.append((a + b + c + d).view(I32))
        largest = reduce_lanes(maximum, reduce(maximum, bounds)).view(F32)
        self.inputs.store(to, "scale", largest * (1 / 127))
        inverse = 127 / maximum(largest, 1e-30)
        signs = [constants(F32, [2 * (n >> bit & 1) - 1 for n in range(16)]) for bit in range(4)]
        for table in loop(0, _TABLES):
            sums = signs[0] * to.load(F32, 4 * table)
            for bit in range(1, 4):
                sums = self.isa.fma(signs[bit], to.load(F32, 4 * table + bit), sums)
            self.inputs.store(to, "tables", (round_to_int(sums * inverse) + 128).to(I8), table)

    def decode(self, stored: BlockLayout) -> Operands:
        return Operands(
            values=lambda i: stored.word("qs", i // 2).view(I32) >> i % 2 * 4 & 15 * ONES,
            scale=lambda _: stored.block_scale(),
        )

    def accumulate(self, tile: Tile, weights: list[Operands], inputs: list[Operands]) -> None:
        # Widening every entry would cost more than looking it up. So each row keeps two bytes:
        # the low byte of its sum, and the mean of its entries, from a tree of halvings.
        isa, [totals], [x] = self.isa, tile, inputs
        lows = [constant(I8 * self.lanes, 0)] * len(weights)

        def means(first: int, count: int) -> list[Value]:
            if count > 1:
                halves = means(first, count // 2), means(first + count // 2, count // 2)
                return [isa.pin(_mean(a, b)) for a, b in zip(*halves, strict=True)]
            table = x.tables(first, pinned=False)
            found = [isa.look_up(table, w.values(first)).view(I8) for w in weights]
            lows[:] = [isa.pin(low + entries) for low, entries in zip(lows, found, strict=True)]
            return found

        for v, mean in enumerate(means(0, _TABLES)):
            # Halving rounds up, so 32 means are 0 to 80 above the sum: its low byte says how far.
            excess = ((mean << 5) - lows[v]).to(I16, unsigned=True)
            sums = (mean.to(I16, unsigned=True) << 5) - excess - 128 * _TABLES
            part = sums.to(I32).to(F32) * weights[v].scale(0)
            totals[v].value = isa.fma(part, x.scale(pinned=False), totals[v].value)


def _mean(x: Value, y: Value) -> Value:
    return (x.to(I16, unsigned=True) + y.to(I16, unsigned=True) + 1 >> 1).to(I8)
