"""The loops of a matmul: one panel of weights times one group of tokens, tile by tile.

The driver knows nothing of which matrix and tokens those are, nor of what becomes of the sums. A
kernel chooses them for each item, and a micro-kernel does the arithmetic.

A few tokens decode the weights in registers as they stream past. More tokens share a run of blocks
that is staged: decoded once into scratch memory. Weights that need no decoding are read in place.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.structs import Operands
from dunnock.backends.cpu.jit.trace import (
    F32,
    I32,
    I64,
    Address,
    Value,
    Variable,
    constant,
    loop,
    tiles,
    when,
)
from dunnock.backends.cpu.kernels.layouts import BlockLayout, PanelPlanes
from dunnock.backends.cpu.kernels.math import minimum
from dunnock.backends.cpu.kernels.microkernels import BlockOperands, MicroKernel, Slices, Tile
from dunnock.checks import ceil_div

_STAGED_BYTES = 18 << 10  # about half an L1 cache
_IN_PLACE_BYTES = 128 << 10  # of weights that are read in place: well within an L2 cache

_Run = Callable[[Value], list[Operands]]  # for a slice of a run, the operands of each vector


class Epilogue(Protocol):
    """What becomes of the sums. Tokens are counted from the first of their group."""

    def prefetch(self, token: Value) -> None:
        """Called shortly before the token's sums are stored."""

    def store(self, first: Value | int, stop: Value, sums: Address) -> None:
        """These tokens are finished. `sums` is float32 [token group][panel rows]."""


@dataclass(frozen=True)
class MatmulDriver:
    """Its scratch memory holds the sums, [token group][panel rows], then a cache line of prefetch
    cursors, then the staged run: [slices][vectors] of the micro-kernel's `weights`.
    """

    micro: MicroKernel
    layout: type[BlockLayout]

    @property
    def isa(self) -> Isa:
        return self.micro.isa

    @property
    def panel_rows(self) -> int:
        return self.micro.vectors * self.micro.lanes

    @cached_property
    def planes(self) -> PanelPlanes:
        count = 1 if self._is_slow else self.isa.streams
        return PanelPlanes(self.layout.fields, self.panel_rows, count)

    @cached_property
    def scratch_size(self) -> int:
        slices = 0 if self.micro.in_place else self._batched._run_blocks * self._block_slices
        return self._sums_size + CACHE_LINE + slices * self._batched._slice_size

    def multiply(
        self,
        panel: list[Address],  # its start in each plane
        blocks: Value,
        inputs: Callable[[Value], Address],  # the row of each token
        count: Value,  # of tokens: at most the micro-kernel's `token_group`
        scratch: Address,
        epilogue: Epilogue,
    ) -> None:
        batched = self._batched
        with when(count <= batched._most_streamed):
            for token, size in tiles(count, range(batched._streaming_tokens, 0, -1)):
                driver = batched if size > 1 else self
                rows = driver._filled([inputs(token + t) for t in range(size)])
                driver._stream(panel, blocks, rows, scratch + token * (4 * self.panel_rows))
            epilogue.store(0, count, scratch)
        with when(count > batched._most_streamed):
            batched._multiply_runs(panel, blocks, inputs, count, scratch, epilogue)

    def _stream(
        self, panel: list[Address], blocks: Value, rows: list[Address], sums: Address
    ) -> None:
        micro, planes = self.micro, self.planes
        lines = sorted(
            (at, plane)
            for plane, size in enumerate(planes.sizes)
            for at in range(0, size, CACHE_LINE)
        )
        share = ceil_div(len(lines), self._block_slices)

        def due(block: list[Address], slice: Value | int) -> list[Address]:
            """The lines that a slice prefetches."""
            ahead = [
                x + (size + self.isa.ahead) for x, size in zip(block, planes.sizes, strict=True)
            ]
            if isinstance(slice, Value):
                return [ahead[0] + (slice * share + line) * CACHE_LINE for line in range(share)]
            return [ahead[plane] + at for at, plane in lines[slice * share : (slice + 1) * share]]

        def slices(index: Value, prefetch: bool) -> Slices:
            block = planes.step(panel, index)
            for slice in self._slices():
                weights = self._decode(block, slice)
                if prefetch:
                    values = weights[0].values
                    weights[0].values = partial(self._while_prefetching, due(block, slice), values)
                offset = (index * self._block_slices + slice) * micro.inputs.size
                yield weights, [micro.inputs.operands(x + offset) for x in rows]

        tile = micro.zeros(F32, len(rows))
        for index in loop(0, blocks):
            self._add_block(tile, slices, planes.step(panel, index), rows, index)
        self._save(tile, sums)

    def _while_prefetching(
        self, lines: list[Address], values: Callable[[int], Value], index: int
    ) -> Value:
        """Each value prefetches its share of `lines`. All at once, they would stall the core."""
        _, count = self.micro.weights.arrays["values"]
        for line in lines[len(lines) * index // count : len(lines) * (index + 1) // count]:
            line.prefetch()
        return values(index)

    def _multiply_runs(
        self,
        panel: list[Address],
        blocks: Value,
        inputs: Callable[[Value], Address],
        count: Value,
        scratch: Address,
        epilogue: Epilogue,
    ) -> None:
        micro, planes, staged = self.micro, self.planes, scratch + (self._sums_size + CACHE_LINE)
        vector, vectors = F32 * micro.lanes, range(micro.vectors)
        for token in loop(0, count):
            scratch.store(constant(F32 * self.panel_rows, 0), token)
        # While the tiles work on one run, they share the prefetching of the next, and each slice
        # takes one plane. Each plane's cursor, and then its step, is in memory to save registers.
        cursors, streams = staged + -CACHE_LINE, len(planes.sizes)
        paces = [size * streams * micro.tokens // self._block_slices for size in planes.sizes]
        lines = range(0, max(paces) // (self._most_streamed + 1) // 2 + 1, CACHE_LINE)
        for plane, pace in enumerate(paces):
            cursors.store(constant(I64, pace) // count + 1, streams + plane)

        def slices(run: _Run, rows: list[Address], index: Value, prefetch: bool) -> Slices:
            first, many = index * self._block_slices, self._block_slices > 1
            for slice in loop(first, first + self._block_slices) if many else [first]:
                if prefetch:
                    cursor = cursors + slice % streams * 8
                    for line in lines:
                        (cursor.load_address() + line).prefetch()
                    cursor.store(cursor.load_address() + cursor.load(I64, streams))
                weights = run(slice)
                yield weights, [micro.inputs.operands(x + slice * micro.inputs.size) for x in rows]

        for start in loop(0, blocks, self._run_blocks):
            length, first = minimum(blocks - start, self._run_blocks), planes.step(panel, start)
            if micro.in_place:
                run: _Run = partial(self._in_place, first)
            else:
                run = self._stage(first, length, staged)
            for plane, following in enumerate(planes.step(panel, start + length)):
                cursors.store(following, plane)
            for token, size in tiles(count, range(micro.tokens, 0, -1)):
                with when(start + length == blocks):
                    for t in range(size):
                        epilogue.prefetch(token + t)
                sums = scratch + token * (4 * self.panel_rows)
                skipped = start * (self._block_slices * micro.inputs.size)
                rows = self._filled([inputs(token + t) + skipped for t in range(size)])
                tile = [
                    [Variable(sums.load(vector, t * len(vectors) + v)) for v in vectors]
                    for t in range(len(rows))
                ]
                micro.swap_order(tile)
                for index in loop(0, length):
                    block = planes.step(panel, start + index)
                    self._add_block(tile, partial(slices, run, rows), block, rows, index)
                self._save(tile, sums)
                with when(start + length == blocks):
                    epilogue.store(token, token + size, scratch)

    def _in_place(self, first: list[Address], slice: Value) -> list[Operands]:
        """Every slice of a block has an equal share of each plane."""
        skip = slice % self._block_slices * (self._slice_size // len(first))
        block = self.planes.step(first, slice // self._block_slices)
        return self._decode([share + skip for share in block], 0)

    def _stage(self, first: list[Address], blocks: Value, staged: Address) -> _Run:
        structs = self.micro.weights.repeated(self.micro.vectors)
        for index in loop(0, blocks):
            for slice in self._slices():
                to = staged + (index * self._block_slices + slice) * self._slice_size
                for vector, struct in enumerate(structs):
                    stored = self._stored(self.planes.step(first, index), vector, slice)
                    decoded = vars(self.micro.decode(stored))
                    for name, (_, count) in struct.arrays.items():
                        for i in range(count):
                            struct.store(to, name, decoded[name](i), i)
        return lambda slice: [x.operands(staged + slice * self._slice_size) for x in structs]

    def _add_block(
        self,
        tile: Tile,
        slices: Callable[[Value, bool], Slices],
        block: list[Address],
        rows: list[Address],
        index: Value,
    ) -> None:
        def scale(vector: int) -> Value:
            return self._stored(block, vector, 0).block_scale()

        struct, passes = self.micro.inputs, (slices(index, True), slices(index, False))
        inputs = [struct.operands(x + index * (self._block_slices * struct.size)) for x in rows]
        self.micro.add_block(tile, BlockOperands(*passes, scale, inputs))

    def _filled(self, rows: list[Address]) -> list[Address]:
        """Only a group's last tile needs copies, so their sums are in places that no token has."""
        return rows + rows[-1:] * (-len(rows) % self.micro.token_multiple)

    def _save(self, tile: Tile, sums: Address) -> None:
        self.micro.swap_order(tile)
        for index, total in enumerate(total for row in tile for total in row):
            sums.store(total.value, index)

    def _decode(self, block: list[Address], slice: Value | int) -> list[Operands]:
        return [self.micro.decode(self._stored(block, v, slice)) for v in range(self.micro.vectors)]

    def _stored(self, block: list[Address], vector: int, slice: Value | int) -> BlockLayout:
        slice = slice.to(I32) if isinstance(slice, Value) else slice
        isa = replace(self.isa, lanes=self.micro.lanes)
        return self.layout(isa, self.planes, block, vector * isa.lanes, slice)

    def _slices(self) -> Iterable[Value | int]:
        """Unrolled, a slow layout's block would not fit the CPU's cache of decoded instructions."""
        return loop(0, self._block_slices) if self._is_slow else range(self._block_slices)

    @property
    def _batched(self) -> "MatmulDriver":
        return MatmulDriver(self.micro.for_batches, self.layout)

    @property
    def _is_slow(self) -> bool:
        return self.layout.is_slow(self.isa)

    @property
    def _block_slices(self) -> int:
        return self.layout.columns // self.micro.columns

    @property
    def _streaming_tokens(self) -> int:
        """The most tokens in a tile that decodes for itself, which takes registers."""
        is_short = self._block_slices == 1 or self.micro.in_place or self._is_slow
        return min(self.micro.tokens, 4 if is_short or self.micro.token_multiple == 2 else 3)

    @property
    def _most_streamed(self) -> int:
        """With more tokens than this, staging pays. It pays sooner where decoding is long."""
        is_long = self._is_slow or (self._block_slices == 8 and self.isa.narrow_sums)
        return self._streaming_tokens * (1 if is_long else self.micro.streamed_tiles)

    @property
    def _slice_size(self) -> int:
        return self.micro.vectors * self.micro.weights.size

    @property
    def _run_blocks(self) -> int:
        room = _IN_PLACE_BYTES if self.micro.in_place else _STAGED_BYTES
        return max(1, room // (self._slice_size * self._block_slices))

    @property
    def _sums_size(self) -> int:
        return 4 * self.micro.token_group * self.panel_rows
