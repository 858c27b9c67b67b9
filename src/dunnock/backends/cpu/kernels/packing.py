"""Moving a file's rows into panels, as `layouts` describes them."""

from dataclasses import dataclass

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    I8,
    I16,
    I32,
    I64,
    Address,
    In,
    Out,
    Value,
    embedded,
    loop,
)
from dunnock.backends.cpu.kernels.layouts import Field, PanelPlanes


@dataclass(frozen=True)
class Pack:
    """Fill as many panels as `item` says."""

    isa: Isa
    fields: tuple[Field, ...]
    rows: int  # in a panel
    planes: int

    scratch_size = 0

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        source: In,  # whole panels of rows, as the file has them
        matrix: Out,
        first: Value,  # the first panel to fill
        panels: Value,  # in the matrix
        blocks: Value,  # in a row
    ) -> None:
        planes = PanelPlanes(self.fields, self.rows, self.planes)
        starts, size = planes.starts(matrix, panels * blocks), sum(x.size for x in self.fields)
        for panel in loop(0, item):
            for index in loop(0, blocks):
                block = planes.step(starts, (first + panel) * blocks + index)
                for row in loop(0, self.rows):
                    stored = source + ((panel * self.rows + row) * blocks + index) * size
                    for field in self.fields:
                        own = [share + row * field.unit for share in block]
                        for unit in range(field.size // field.unit):
                            value = _unit(stored + unit * field.unit, field)
                            planes.place(own, field, unit).store(value)
                        stored += field.size


def _unit(stored: Address, field: Field) -> Value:
    """One unit, with its codes moved as `Field.spread_bits` asks."""
    if not (bits := field.spread_bits):
        return stored.load({1: I8, 2: I16, 4: I32}[field.unit])

    def spread(byte: int) -> bytes:
        codes = [byte >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        word = sum(code << i % 4 * 8 + i // 4 * bits for i, code in enumerate(codes))
        return word.to_bytes(4, "little")

    # The table places the codes of a word's first byte. Each later byte's go two bits further up.
    table = embedded(b"".join(map(spread, range(256))))
    parts = [table.load(I32, stored.load(I8, i).to(I64, unsigned=True)) << 2 * i for i in range(4)]
    return parts[0] | parts[1] | parts[2] | parts[3]
