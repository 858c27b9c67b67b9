"""Layers with a state of fixed size. Prefill and decode run the same recurrence, token by token."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    Address,
    In,
    InOut,
    Number,
    Out,
    Value,
    Variable,
    constant,
    loop,
    when,
)
from dunnock.backends.cpu.kernels.cache import head_sum, norm_head
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.math import (
    activate,
    add_outer,
    exp,
    minimum,
    rsqrt,
    softplus,
)
from dunnock.models.ops import Activation

CONV_COLUMNS = 512  # columns in an item
_BLOCK = 32  # tokens that pass over one strip of a state while it is in the L1 cache


class Segment(NamedTuple, Generic[Number]):
    """One sequence's tokens in a step. Stored as int32."""

    row: Number  # of the first token, in the step
    tokens: Number
    position: Number  # of the first token, in the sequence
    slot: Number  # which holds the sequence's states


@dataclass(frozen=True)
class CausalConv:
    """An item is one sequence for a group of columns. States and weights are in slices:
    [slices][taps - 1][32], and [slices][taps + 1][32] with the bias last.
    """

    isa: Isa
    taps: int
    activation: Activation

    scratch_size = 0

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        segment_count: In,
        segments: In,
        x: In,
        width: Value,
        weights: In,
        states: InOut,
        slot_stride: Value,
        out: Out,
        stride: Value,  # of `x` and `out`
    ) -> None:
        segment = segments.load_record(Segment[Value], item % segment_count.load_int())
        vector, kept = F32 * SLICE, self.taps - 1
        first = item // segment_count.load_int() * CONV_COLUMNS
        columns = first, minimum(first + CONV_COLUMNS, width), SLICE
        state = states + segment.slot * slot_stride
        with when(segment.position == 0):
            for column in loop(*columns):
                for tap in range(kept):
                    (state + column * (4 * kept)).store(constant(vector, 0), tap)
        for row in loop(segment.row, segment.row + segment.tokens):
            for column in loop(*columns):
                past, weight = state + column * (4 * kept), weights + column * (4 * self.taps + 4)
                place, y = row * stride + 4 * column, weight.load(vector, self.taps)
                for tap in range(self.taps):
                    seen = past.load(vector, tap) if tap < kept else (x + place).load(vector)
                    y = self.isa.fma(seen, weight.load(vector, tap), y)
                    if tap:
                        past.store(seen, tap - 1)
                (out + place).store(activate(self.isa, y, self.activation))


@dataclass(frozen=True)
class GatedDelta:
    """An item is one sequence for one head. A state is cut into strips of value columns, which
    do not affect each other: [heads][strips][key size][strip].
    """

    isa: Isa
    key_size: int
    value_size: int
    centered: bool
    tiled: bool

    @property
    def strip(self) -> int:
        return math.gcd(self.value_size, 4 * self.isa.lanes)

    @property
    def scratch_size(self) -> int:
        return _BLOCK * self._prepared_size

    @property
    def _prepared_size(self) -> int:
        """One token's query and key, then its decay, its strength and their dot product."""
        return 8 * self.key_size + CACHE_LINE

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        segment_count: In,
        segments: In,
        x: In,
        stride: Value,
        decays: In,
        strengths: In,
        gate_stride: Value,
        heads: Value,
        key_heads: Value,
        gates: In,  # float32 [heads][2]: the rate, and the decay's bias
        norm: In,
        states: InOut,
        slot_stride: Value,
        out: Out,
        out_stride: Value,
    ) -> None:
        isa, keys, values = self.isa, F32 * self.key_size, F32 * self.value_size
        segment = segments.load_record(Segment[Value], item % segment_count.load_int())
        head = item // segment_count.load_int()
        key_head = head % key_heads if self.tiled else head // (heads // key_heads)
        size = self.key_size * values.size
        state = states + segment.slot * slot_stride + head * size
        stop = segment.row + segment.tokens
        with when(segment.position == 0):
            for row in loop(0, self.key_size):
                state.store(constant(values, 0), row)

        for first in loop(segment.row, stop, _BLOCK):
            rows = first, minimum(first + _BLOCK, stop)
            for row in loop(*rows):
                prepared = scratch + (row - first) * self._prepared_size
                q, k = ((x + row * stride).load(keys, i * key_heads + key_head) for i in range(2))
                q, k = (v * rsqrt(head_sum(v * v) + 1e-6) for v in (q, k))
                q *= self.key_size**-0.5
                decay, strength = (
                    (g + row * gate_stride).load(F32, head) for g in (decays, strengths)
                )
                decay = softplus(isa, decay + gates.load(F32, 2 * head + 1))
                decay = exp(isa, decay * gates.load(F32, 2 * head))
                prepared.store(q, 0)
                prepared.store(k, 1)
                for i, number in enumerate(
                    [decay, activate(isa, strength, "sigmoid"), head_sum(q * k)]
                ):
                    prepared.store(number, 2 * self.key_size + i)
            for column in loop(0, self.value_size, self.strip):
                place = head * values.size + 4 * column
                for row in loop(*rows):
                    self._advance(
                        state + column * keys.size,
                        scratch + (row - first) * self._prepared_size,
                        x + row * stride + key_heads * (2 * keys.size) + place,
                        out + row * out_stride + place,
                    )
            for row in loop(*rows):
                result = out + row * out_stride
                result.store(norm_head(isa, result.load(values, head), self.centered, norm), head)

    def _advance(self, strip: Address, prepared: Address, value: Address, out: Address) -> None:
        """One token. Both q and k read the old state, and the update is added to q's afterwards."""
        isa, size = self.isa, self.key_size
        vector = F32 * min(self.strip, isa.lanes)
        across = range(self.strip // vector.lanes)
        read = [[Variable(constant(vector, 0)) for _ in across] for _ in "qk"]
        for start in loop(0, size, 4):
            for i in (start + j for j in range(4)):
                sides = (prepared.load(F32, i + side * size) for side in range(2))
                row = (strip.load(vector, i * len(across) + v, pinned=True) for v in across)
                add_outer(isa, read, sides, row)
        decay, strength, overlap = (prepared.load(F32, 2 * size + i) for i in range(3))
        updates = [(value.load(vector, v) - read[1][v].value * decay) * strength for v in across]
        for v in across:
            out.store(isa.fma(updates[v], overlap, read[0][v].value * decay), v)
        for start in loop(0, size, 4):
            for i in (start + j for j in range(4)):
                key = prepared.load(F32, i + size)
                for v in across:
                    old = strip.load(vector, i * len(across) + v)
                    strip.store(isa.fma(updates[v], key, old * decay), i * len(across) + v)
