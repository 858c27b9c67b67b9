"""8-bit weights with one scale for 128 columns, for encoders that are quantized as they load.

Applying the scales is a fifth of a Q8_0 matmul's multiplications, and here a quarter of that.
Alone, so wide a block would round coarsely beside an outlier. So both weights and inputs are first
rotated: each eight columns that lie 16 apart meet a Hadamard matrix. That leaves dot products as
they are, and needs no shuffles.
"""

from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

import numpy as np

from dunnock.backends.cpu.jit.structs import Operands, Struct
from dunnock.backends.cpu.jit.trace import F32, I8, I32, Address, Value, joined
from dunnock.backends.cpu.kernels.layouts import SLICE, BlockLayout, Field, byte_of
from dunnock.backends.cpu.kernels.math import ROUNDER, absolute, lane_sum, maximum
from dunnock.backends.cpu.kernels.microkernels import DotInt16
from dunnock.formats.tensor import Bytes, Floats

_PARTS, _PART = 8, 16  # of a block, and the columns in each
_Part = TypeVar("_Part", Value, np.ndarray)


def _rotated(parts: list[_Part]) -> list[_Part]:
    """Doing this twice multiplies each part by their number."""
    if len(parts) == 1:
        return parts
    pairs = list(zip(_rotated(parts[::2]), _rotated(parts[1::2]), strict=True))
    return [x for a, b in pairs for x in (a + b, a - b)]


class RotatedInt8(BlockLayout):
    """Not a file's type. A rotated weight, divided by 8, is `d * (code - 128)`."""

    fields = (Field("d", 4), Field("values", 128))
    columns = _PARTS * _PART

    @classmethod
    def encode(cls, values: Floats) -> Bytes:
        padded = np.pad(values, ((0, 0), (0, -values.shape[1] % cls.columns)))
        with np.errstate(all="ignore"):  # if a value is not finite, neither is its scale
            blocks = np.hstack(_rotated(np.hsplit(padded.reshape(-1, cls.columns), _PARTS)))
            steps = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
            codes = np.rint(blocks / np.maximum(steps, np.finfo(np.float32).tiny) + 128)
            stored = [(steps / _PARTS).view(np.uint8), codes.astype(np.uint8)]
        return np.hstack(stored).reshape(len(values), -1)

    def block_scale(self) -> Value:
        return self.word("d").view(F32)

    def column(self, index: int) -> Value:
        part, place = divmod(self.slice * SLICE + index, _PART)
        words = (self.unit("values", at // 4) for at in range(place, self.columns, _PART))
        code: Value = _rotated([byte_of(word, place % 4) - 128 for word in words])[part]
        return code.to(F32) * self.block_scale()


@dataclass(frozen=True)
class DotRotatedInt8(DotInt16):
    """A block's first slice of inputs holds its scale, and a start that takes 128 off each code."""

    inputs = Struct(values=(I32, SLICE // 4), scale=(F32, 1), start=(I32, 1))
    _words = SLICE // 4

    def store_input(self, to: Address, slices: list[Value]) -> None:
        parts = _rotated([x.shuffle(range(i, i + _PART)) for x in slices for i in (0, _PART)])
        sizes = reduce(maximum, [absolute(x).view(I32) for x in parts])
        for distance in (8, 4, 2, 1):  # every lane ends with the largest
            sizes = maximum(sizes, sizes.shuffle([lane ^ distance for lane in range(_PART)]))
        inverse = 127 / maximum(sizes.view(F32), 1e-30)
        # The low bytes are the codes. The bits of `ROUNDER` wrap out of the `start` below.
        codes = [self.isa.fma(x, inverse, ROUNDER).view(I32) for x in parts]
        for index, own in enumerate(map(joined, codes[::2], codes[1::2])):
            self.inputs.store(to + index * self.inputs.size, "values", own.to(I8))
        self.inputs.store(to, "scale", sizes.view(F32).lane(0) * (1 / 127))
        self.inputs.store(to, "start", lane_sum(reduce(Value.__add__, codes)) * -128)

    def _dot(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return self.isa.dot(sums, weights, inputs)

    def _start(self, inputs: Operands) -> Value:
        start: Value = inputs.start()
        return start
