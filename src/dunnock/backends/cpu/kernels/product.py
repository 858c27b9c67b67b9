"""A packed matrix times the inputs of some tokens."""

from dataclasses import dataclass

from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    Address,
    Type,
    Value,
    Variable,
    constant,
    loop,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.arithmetic import Arithmetic, Operands, Tile
from dunnock.backends.cpu.kernels.layouts import SLICE, Layout
from dunnock.backends.cpu.kernels.math import minimum

TOKEN_GROUP = 144  # tokens whose inputs stay in the L2 cache while all panels pass over them
LINE = 64
_AHEAD = 1024  # bytes between the end of the block in use and those being fetched
_STAGE_BYTES = 18 << 10  # about half an L1 cache


@dataclass(frozen=True)
class Product:
    """An item is one panel for one group of tokens.

    A few tokens decode the weights in registers as they stream past. More tokens share a stage:
    a run of slices, decoded once into scratch memory.
    """

    arithmetic: Arithmetic
    layout: type[Layout]

    @property
    def isa(self) -> Isa:
        return self.arithmetic.isa

    @property
    def panel_rows(self) -> int:
        return self.arithmetic.vectors * self.isa.lanes

    @property
    def scratch_size(self) -> int:
        return self._stage_blocks * self._slices * self._staged_size + self._totals_size

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: Address,  # how many
        weights: Address,
        panels: Value,
        blocks: Value,  # in a row
        inputs: Address,
        input_stride: Value,
        bias: Address,  # may be null
        residual: Address,  # may be null
        out: Address,
        out_stride: Value,  # of `residual` too
    ) -> None:
        first, panel = item // panels * TOKEN_GROUP, item % panels
        count = minimum(tokens.integer() - first, TOKEN_GROUP)
        weights += panel * blocks * self._block_size
        inputs += first * input_stride

        # Decoding takes registers, so these tiles are smaller; and staging pays from the third.
        direct = min(self.arithmetic.tokens, 4 if self._slices == 1 else 3)
        with when(count <= 2 * direct):
            for token, size in tiles(count, range(direct, 0, -1)):
                rows = [inputs + (token + t) * input_stride for t in range(size)]
                self._stream(weights, blocks, rows, scratch + token * (4 * self.panel_rows))
        with when(count > 2 * direct):
            self._through_stage(weights, blocks, inputs, input_stride, count, scratch)

        results, offset = F32 * self.panel_rows, panel * (4 * self.panel_rows)
        for token in loop(0, count):
            place = (first + token) * out_stride + offset
            y = Variable(scratch.load(results, token))
            with when(bias.is_set):
                y.value += (bias + offset).load(results)
            with when(residual.is_set):
                y.value += (residual + place).load(results)
            (out + place).store(y.value)

    def _stream(
        self, weights: Address, blocks: Value, inputs: list[Address], totals: Address
    ) -> None:
        vectors, lines = range(self.arithmetic.vectors), range(0, self._block_size, LINE)
        share = -(-len(lines) // self._slices)
        tile = [[Variable(constant(self._vector, 0)) for _ in vectors] for _ in inputs]
        for index in loop(0, blocks):
            block = weights + index * self._block_size
            for slice in range(self._slices):
                for line in lines[slice * share : (slice + 1) * share]:
                    (block + (self._block_size + _AHEAD + line)).prefetch()
                at = (index * self._slices + slice) * self.arithmetic.input_size
                operands = [self._operands(block, v, slice) for v in vectors]
                self.arithmetic.accumulate(tile, operands, [x + at for x in inputs])
        self._save(tile, totals)

    def _through_stage(
        self,
        weights: Address,
        blocks: Value,
        inputs: Address,
        input_stride: Value,
        count: Value,
        totals: Address,
    ) -> None:
        arithmetic, stage = self.arithmetic, totals + self._totals_size
        vectors = range(arithmetic.vectors)
        for token in loop(0, count):
            totals.store(constant(F32 * self.panel_rows, 0), token)
        # While the tokens work on one stage, they fetch the next one's weights between them.
        pace = self._block_size * arithmetic.tokens // self._slices
        pace_per_tile = constant(count.type, pace) // count + 1
        fetches = range(0, pace // (arithmetic.tokens + 1) // 2 + 1, LINE)

        for start in loop(0, blocks, self._stage_blocks):
            staged = minimum(blocks - start, self._stage_blocks)
            self._decode(weights + start * self._block_size, staged, stage)
            ahead = Variable((start + staged) * self._block_size)
            for token, size in tiles(count, range(arithmetic.tokens, 0, -1)):
                row = totals + token * (4 * self.panel_rows)
                tile = [
                    [Variable(row.load(self._vector, t * len(vectors) + v)) for v in vectors]
                    for t in range(size)
                ]
                origin = inputs + start * (self._slices * arithmetic.input_size)
                rows = [origin + (token + t) * input_stride for t in range(size)]
                for slice in loop(0, staged * self._slices):
                    for line in fetches:
                        (weights + ahead.value + line).prefetch()
                    ahead.value += pace_per_tile
                    decoded = stage + slice * self._staged_size
                    arithmetic.accumulate(
                        tile,
                        [self._staged(decoded, v) for v in vectors],
                        [x + slice * arithmetic.input_size for x in rows],
                    )
                self._save(tile, row)

    def _decode(self, weights: Address, blocks: Value, stage: Address) -> None:
        """A staged slice is [operands][vectors]."""
        vectors = self.arithmetic.vectors
        for index in loop(0, blocks):
            for slice in range(self._slices):
                to = stage + (index * self._slices + slice) * self._staged_size
                for v in range(vectors):
                    operand = self._operands(weights + index * self._block_size, v, slice)
                    for number in range(self.arithmetic.operand_count):
                        to.store(operand(number), number * vectors + v)

    def _staged(self, decoded: Address, vector: int) -> Operands:
        def operand(number: int) -> Value:
            index = number * self.arithmetic.vectors + vector
            return decoded.load(self._vector, index, pinned=True)

        return operand

    def _operands(self, block: Address, vector: int, slice: int) -> Operands:
        layout = self.layout(self.isa, block, self.panel_rows, vector * self.isa.lanes, slice)
        return self.arithmetic.operands(layout)

    def _save(self, tile: Tile, totals: Address) -> None:
        for index, total in enumerate(total for row in tile for total in row):
            totals.store(total.value, index)

    @property
    def _vector(self) -> Type:
        return F32 * self.isa.lanes

    @property
    def _slices(self) -> int:
        """In a block."""
        return self.layout.columns // SLICE

    @property
    def _block_size(self) -> int:
        return self.layout.size() * self.panel_rows

    @property
    def _staged_size(self) -> int:
        return 4 * self.arithmetic.operand_count * self.panel_rows

    @property
    def _stage_blocks(self) -> int:
        return max(1, _STAGE_BYTES // (self._staged_size * self._slices))

    @property
    def _totals_size(self) -> int:
        return 4 * TOKEN_GROUP * self.panel_rows
