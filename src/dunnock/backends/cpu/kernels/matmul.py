"""A packed matrix times the inputs of some tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    Address,
    In,
    Out,
    Type,
    Value,
    Variable,
    constant,
    loop,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.arithmetic import (
    Arithmetic,
    BFloatArithmetic,
    Block,
    FloatArithmetic,
    Operands,
    Slices,
    Tile,
    WordArithmetic,
)
from dunnock.backends.cpu.kernels.codes import ByteArithmetic, FactorArithmetic
from dunnock.backends.cpu.kernels.layouts import (
    Q1_0,
    SLICE,
    BFloat16,
    Int16,
    Layout,
    Planes,
    Quantized,
)
from dunnock.backends.cpu.kernels.math import minimum
from dunnock.backends.cpu.kernels.signs import SignArithmetic
from dunnock.backends.cpu.kernels.words import Int16Arithmetic

_STAGE_BYTES = 18 << 10  # about half an L1 cache
_RUN_BYTES = 128 << 10  # of weights that are read in place: well within an L2 cache

_Place = tuple[int, Type]  # an offset in bytes, and what is there
_Staged = Callable[[Value], list[Operands]]  # for a slice of the stage, those of each vector


def arithmetic_for(isa: Isa, layout: type[Layout], exact: bool) -> Arithmetic:
    """The fastest arithmetic for a layout; with `exact`, the one that does not round inputs."""
    if layout is Int16:
        return Int16Arithmetic(isa)
    if layout is BFloat16 and isa.fast_bfloat and not exact:
        return BFloatArithmetic(isa)
    if exact or not issubclass(layout, Quantized):
        return FloatArithmetic(isa)
    if layout is Q1_0 and isa.fast_look_up:
        return SignArithmetic(isa)
    if layout.signed and isa.narrow_sums:
        return WordArithmetic(isa)
    zero = 128 if layout.signed and not isa.signed_codes else layout.zero
    kind = FactorArithmetic if isa.narrow_sums and layout.columns >= 8 * SLICE else ByteArithmetic
    return kind(isa, zero, layout.group, layout.has_minimum)


@dataclass(frozen=True)
class Matmul:
    """An item is one panel for one group of tokens.

    A few tokens decode the weights in registers as they stream past. More tokens share a stage:
    a run of slices, decoded once into scratch memory. Weights that need no decoding are their
    own stage.
    """

    arithmetic: Arithmetic
    layout: type[Layout]

    @property
    def isa(self) -> Isa:
        return self.arithmetic.isa

    @property
    def panel_rows(self) -> int:
        return self.arithmetic.vectors * self.arithmetic.lanes

    @property
    def scratch_size(self) -> int:
        slices = 0 if self.arithmetic.in_place else self._stage_blocks * self._slices
        return slices * self._staged_size + self._totals_size + CACHE_LINE

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,  # how many
        weights: In,
        panels: Value,
        blocks: Value,  # in a row
        inputs: In,
        input_stride: Value,
        bias: In,  # may be null
        residual: In,  # may be null
        out: Out,
        out_stride: Value,  # of `residual` too
    ) -> None:
        group = self.arithmetic.token_group
        first, panel = item // panels * group, item % panels
        count = minimum(tokens.load_int() - first, group)
        own = self._planes.step(self._planes.starts(weights, panels * blocks), panel * blocks)
        inputs += first * input_stride
        results, offset = F32 * self.panel_rows, panel * (4 * self.panel_rows)

        def fetch_results(token: Value) -> None:
            for line in range(0, results.size, CACHE_LINE):
                place = (first + token) * out_stride + offset + line
                (out + place).prefetch()
                with when(residual.is_set):
                    (residual + place).prefetch()

        def finish(start: Value, stop: Value) -> None:
            for token in loop(start, stop):
                place = (first + token) * out_stride + offset
                y = Variable(scratch.load(results, token))
                with when(bias.is_set):
                    y.value += (bias + offset).load(results)
                with when(residual.is_set):
                    y.value += (residual + place).load(results)
                (out + place).store(y.value)

        direct = self._direct  # staging pays from the third such tile
        with when(count <= 2 * direct):
            for token, size in tiles(count, range(direct, 0, -1)):
                rows = [inputs + (token + t) * input_stride for t in range(size)]
                self._stream(own, blocks, rows, scratch + token * (4 * self.panel_rows))
            finish(constant(count.type, 0), count)
        with when(count > 2 * direct):
            self._through_stage(
                own, blocks, inputs, input_stride, count, scratch, fetch_results, finish
            )

    def _stream(
        self, panel: list[Address], blocks: Value, inputs: list[Address], totals: Address
    ) -> None:
        vectors, planes = range(self.arithmetic.vectors), self._planes
        lines = sorted(
            (at, p) for p, size in enumerate(planes.sizes) for at in range(0, size, CACHE_LINE)
        )
        share = -(-len(lines) // self._slices)
        tile = [[Variable(constant(self._vector, 0)) for _ in vectors] for _ in inputs]

        def slices(index: Value, fetch: bool) -> Slices:
            block = planes.step(panel, index)
            for slice in range(self._slices):
                operands = [self._operands(block, v, slice) for v in vectors]
                if fetch:
                    due = [
                        block[plane] + (planes.sizes[plane] + self.isa.ahead + line)
                        for line, plane in lines[slice * share : (slice + 1) * share]
                    ]
                    operands[0] = partial(self._while_fetching, due, operands[0])
                at = (index * self._slices + slice) * self.arithmetic.input_size
                yield operands, [x + at for x in inputs]

        for index in loop(0, blocks):
            scale = partial(self._scale, planes.step(panel, index))
            own = [x + index * (self._slices * self.arithmetic.input_size) for x in inputs]
            block = Block(slices(index, True), slices(index, False), scale, own)
            self.arithmetic.add_block(tile, block)
        self._save(tile, totals)

    def _while_fetching(self, lines: list[Address], operands: Operands, number: int) -> Value:
        """Each operand asks for its share of `lines`: all at once, they would stall the core."""
        turns = self.arithmetic.operand_count // 8 * 8  # without the scales that follow the codes
        for line in lines[len(lines) * number // turns : len(lines) * (number + 1) // turns]:
            line.prefetch()
        return operands(number)

    def _through_stage(
        self,
        panel: list[Address],
        blocks: Value,
        inputs: Address,
        input_stride: Value,
        count: Value,
        totals: Address,
        fetch_results: Callable[[Value], None],
        finish: Callable[[Value, Value], None],
    ) -> None:
        arithmetic, stage = self.arithmetic, totals + (self._totals_size + CACHE_LINE)
        vectors = range(arithmetic.vectors)
        for token in loop(0, count):
            totals.store(constant(F32 * self.panel_rows, 0), token)
        # While the tokens work on one stage, they fetch the next one's weights between them.
        # Each slice of a tile takes one plane. Its cursor is in memory: registers are scarce.
        planes, cursors, turn = self._planes, stage + -CACHE_LINE, len(self._planes.sizes)
        paces = [size * turn * arithmetic.tokens // self._slices for size in planes.sizes]
        lines = range(0, max(paces) // (2 * self._direct + 1) // 2 + 1, CACHE_LINE)
        for plane, pace in enumerate(paces):
            cursors.store(constant(count.type, pace) // count + 1, turn + plane)

        def slices(operands: _Staged, rows: list[Address], index: Value, fetch: bool) -> Slices:
            first = index * self._slices
            for slice in loop(first, first + self._slices) if self._slices > 1 else [first]:
                if fetch:
                    cursor = cursors + slice % turn * 8
                    for line in lines:
                        (cursor.load_address() + line).prefetch()
                    cursor.store(cursor.load_address() + cursor.load(count.type, turn))
                yield operands(slice), [x + slice * arithmetic.input_size for x in rows]

        for start in loop(0, blocks, self._stage_blocks):
            staged = minimum(blocks - start, self._stage_blocks)
            if arithmetic.in_place:
                operands: _Staged = partial(self._stored, planes.step(panel, start))
            else:
                operands = self._decode(planes.step(panel, start), staged, stage)
            for plane, following in enumerate(planes.step(panel, start + staged)):
                cursors.store(following, plane)
            for token, size in tiles(count, range(arithmetic.tokens, 0, -1)):
                with when(start + staged == blocks):
                    for t in range(size):
                        fetch_results(token + t)
                row = totals + token * (4 * self.panel_rows)
                tile = [
                    [Variable(row.load(self._vector, t * len(vectors) + v)) for v in vectors]
                    for t in range(size)
                ]
                origin = inputs + start * (self._slices * arithmetic.input_size)
                rows = [origin + (token + t) * input_stride for t in range(size)]
                for index in loop(0, staged):
                    passes = partial(slices, operands, rows, index)
                    scale = partial(self._scale, planes.step(panel, start + index))
                    own = [x + index * (self._slices * arithmetic.input_size) for x in rows]
                    arithmetic.add_block(tile, Block(passes(True), passes(False), scale, own))
                self._save(tile, row)
                with when(start + staged == blocks):
                    finish(token, token + size)

    def _stored(self, first: list[Address], slice: Value) -> list[Operands]:
        """Every slice of a block has an equal share of each plane."""
        skip = slice % self._slices * (self._staged_size // len(first))
        block = [share + skip for share in self._planes.step(first, slice // self._slices)]
        return [self._operands(block, v, 0) for v in range(self.arithmetic.vectors)]

    def _decode(self, first: list[Address], blocks: Value, stage: Address) -> _Staged:
        for index in loop(0, blocks):
            for slice in range(self._slices):
                to = stage + (index * self._slices + slice) * self._staged_size
                places: list[list[_Place]] = [[] for _ in range(self.arithmetic.vectors)]
                offset = 0
                for v, own in enumerate(places):
                    operand = self._operands(self._planes.step(first, index), v, slice)
                    for value in map(operand, range(self.arithmetic.operand_count)):
                        (to + offset).store(value)
                        own.append((offset, value.type))
                        offset += value.type.size
        return lambda slice: [
            partial(_load, stage + slice * self._staged_size, own) for own in places
        ]

    def _operands(self, block: list[Address], vector: int, slice: int) -> Operands:
        return self.arithmetic.operands(self._weights(block, vector, slice))

    def _scale(self, block: list[Address], vector: int) -> Value:
        return self._weights(block, vector, 0).block_scale()

    def _weights(self, block: list[Address], vector: int, slice: int) -> Layout:
        isa = replace(self.isa, lanes=self.arithmetic.lanes)
        return self.layout(isa, self._planes, block, vector * isa.lanes, slice)

    def _save(self, tile: Tile, totals: Address) -> None:
        for index, total in enumerate(total for row in tile for total in row):
            totals.store(total.value, index)

    @property
    def _vector(self) -> Type:
        return F32 * self.arithmetic.lanes

    @property
    def _slices(self) -> int:
        """In a block."""
        return self.layout.columns // self.arithmetic.columns

    @property
    def _direct(self) -> int:
        """Tokens in a tile that decodes for itself, which takes registers."""
        return min(
            self.arithmetic.tokens, 4 if self._slices == 1 or self.arithmetic.in_place else 3
        )

    @property
    def _planes(self) -> Planes:
        return Planes(self.layout.fields, self.panel_rows, self.isa.streams)

    @property
    def _staged_size(self) -> int:
        return self.arithmetic.vectors * self.arithmetic.operands_size

    @property
    def _stage_blocks(self) -> int:
        room = _RUN_BYTES if self.arithmetic.in_place else _STAGE_BYTES
        return max(1, room // (self._staged_size * self._slices))

    @property
    def _totals_size(self) -> int:
        return 4 * self.arithmetic.token_group * self.panel_rows


def _load(staged: Address, places: list[_Place], number: int) -> Value:
    offset, type = places[number]
    return (staged + offset).load(type, pinned=True)
