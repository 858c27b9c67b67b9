"""The micro-kernel for Arm's i8mm, which multiplies two tokens by two rows in one instruction.

An accumulator is then a square: the first token's sums for two rows, and then the second token's.
The arithmetic is `DotInt8`'s, on operands that are spread to match, so the bits are the same.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from dunnock.backends.cpu.jit.structs import Operands, Struct
from dunnock.backends.cpu.jit.trace import Value, joined
from dunnock.backends.cpu.kernels.layouts import BlockLayout
from dunnock.backends.cpu.kernels.microkernels import BlockOperands, MicroKernel, Slices, Tile
from dunnock.backends.cpu.kernels.microkernels_int8 import DotInt8

_HALVES = range(2)  # of a vector's four rows


@dataclass(frozen=True)
class DotInt8Matrices(DotInt8):
    """A single token would waste half of each instruction, so it keeps the dot product."""

    @property
    def for_batches(self) -> MicroKernel:
        return _DotSquares(self.isa, self.zero, self.group, self.has_minimum)


@dataclass(frozen=True)
class _DotSquares(DotInt8):
    """Each of the weights' operands alternates between a vector's first two rows and its last two.

    A value is eight columns of one row, and then of the other.
    """

    token_multiple = 2

    @property
    def weights(self) -> Struct:
        arrays = super().weights.arrays
        doubled = {name: (type, 2 * count) for name, (type, count) in arrays.items()}
        return Struct(**doubled | {"values": arrays["values"]})

    def decode(self, stored: BlockLayout) -> Operands:
        plain = super().decode(stored)
        octets = cache(lambda i: joined(plain.values(2 * i), plain.values(2 * i + 1)))

        def twice(of_rows: Callable[[int], Value], index: int) -> Value:
            return of_rows(index // 2).shuffle([2, 3] * 2 if index % 2 else [0, 1] * 2)

        return Operands(
            values=lambda i: octets(i // 2).shuffle([2, 6, 3, 7] if i % 2 else [0, 4, 1, 5]),
            scale=partial(twice, plain.scale),
            minimum=partial(twice, cache(plain.minimum)),
        )

    def swap_order(self, tile: Tile) -> None:
        for firsts, seconds in zip(tile[::2], tile[1::2], strict=True):
            for first, second in zip(firsts, seconds, strict=True):
                first.value, second.value = _transposed(first.value, second.value)

    def add_block(self, tile: Tile, block: BlockOperands) -> None:
        squares = [
            [tile[t + half][v] for v in range(self.vectors) for half in _HALVES]
            for t in range(0, len(tile), 2)
        ]
        passes = _in_pairs(block.slices), _in_pairs(block.slices_again)
        super().add_block(squares, BlockOperands(*passes, block.scale, block.inputs))

    def _group_sums(
        self, starts: list[list[Value]], weights: list[Operands], inputs: list[Operands], group: int
    ) -> list[list[Value]]:
        isa, sums, octets = self.isa, [list(row) for row in starts], self.group // 8
        for octet in range(group * octets, (group + 1) * octets):
            xs = [x.values(octet) for x in inputs]
            for pair, rows in enumerate(weights):
                w = rows.values(octet)
                for own, x in zip(sums, xs, strict=True):
                    own[pair] = isa.pin(isa.dot_matrices(own[pair], w, x))
        return sums


def _in_pairs(slices: Slices) -> Slices:
    """The operands of each two rows, and of each two tokens."""
    for weights, inputs in slices:
        yield (
            [_two_rows(w, half) for w in weights for half in _HALVES],
            list(map(_two_tokens, inputs[::2], inputs[1::2])),
        )


def _two_rows(vector: Operands, half: int) -> Operands:
    def own(array: Callable[[int], Value], index: int) -> Value:
        return array(2 * index + half)

    return Operands(**{name: partial(own, array) for name, array in vars(vector).items()})


def _two_tokens(*tokens: Operands) -> Operands:
    def spread(name: str, index: int = 0) -> Value:
        first, second = (getattr(x, name)(index).broadcast(4) for x in tokens)
        return _transposed(first, second)[0]

    @cache
    def sixteen(index: int) -> tuple[Value, Value]:
        return _transposed(*(x.values(4 * index, count=4) for x in tokens))

    scalars = {name: partial(spread, name) for name in ("scale", "start", "negated_sum")}
    return Operands(values=lambda octet: sixteen(octet // 2)[octet % 2], **scalars)


def _transposed(first: Value, second: Value) -> tuple[Value, Value]:
    """The first halves of both vectors, and their second halves."""
    both = joined(first, second)
    return both.shuffle([0, 1, 4, 5]), both.shuffle([2, 3, 6, 7])
