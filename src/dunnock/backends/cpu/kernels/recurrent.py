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
    select,
    when,
)
from dunnock.backends.cpu.kernels.heads import head_sum, norm_head
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.math import (
    activate,
    add_outer,
    exp,
    maximum,
    minimum,
    rsqrt,
    softplus,
)
from dunnock.core.sequences import MOST_DRAFTS
from dunnock.models.ops import Activation

CONV_COLUMNS = 512  # columns in an item
# This many tokens pass over one strip of a state while it is in the L1 cache. A journal has as many
# entries, so those of one block never share a place, and the last block's hold all drafts.
JOURNAL_TOKENS = MOST_DRAFTS + 1


class Segment(NamedTuple, Generic[Number]):
    """One sequence's tokens in a step. Stored as int32."""

    row: Number  # of the first token, in the step
    tokens: Number
    position: Number  # of the first token, in the sequence
    slot: Number  # which holds the sequence's states
    checkpoint: Number  # the slot's recurrent states are those after this many tokens
    next_checkpoint: Number  # and after the step, this many. Later tokens are drafts


def ring_rows(taps: int) -> int:
    return taps + MOST_DRAFTS


@dataclass(frozen=True)
class CausalConv:
    """An item is one sequence for a group of columns.

    A slot keeps its latest inputs in a ring, [ring][width], in which position p has row
    `p % ring`. So a draft is taken back by writing over it. Weights are in slices of columns,
    [slices][taps + 1][32], with the bias last.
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
        first, vector = item // segment_count.load_int() * CONV_COLUMNS, F32 * SLICE
        columns = first, minimum(first + CONV_COLUMNS, width), SLICE
        ring = ring_rows(self.taps)
        row_size = (width + (SLICE - 1)) // SLICE * vector.size

        def inputs_at(position: Value) -> list[Address]:
            """The ring's rows for the taps of the token at `position`, oldest first."""
            rows = ((position + (ring - age)) % ring for age in range(self.taps))
            return [states + segment.slot * slot_stride + row * row_size for row in rows][::-1]

        with when(segment.position == 0):
            for earlier in inputs_at(segment.position)[:-1]:
                for column in loop(*columns):
                    (earlier + 4 * column).store(constant(vector, 0))
        for token in loop(0, segment.tokens):
            inputs, row = inputs_at(segment.position + token), (segment.row + token) * stride
            for column in loop(*columns):
                (inputs[-1] + 4 * column).store((x + row + 4 * column).load(vector))
                weight = weights + column * (4 * self.taps + 4)
                y = weight.load(vector, self.taps)
                for tap, seen in enumerate(inputs):
                    y = self.isa.fma((seen + 4 * column).load(vector), weight.load(vector, tap), y)
                (out + row + 4 * column).store(activate(self.isa, y, self.activation))


@dataclass(frozen=True)
class LinearAttention:
    """A `DeltaRule`, or a `StateSpace`.

    An item is one sequence for one head. A state is cut into strips of value columns, which
    do not affect each other: [heads][strips][key size][strip].

    Drafts leave the slot's state as a checkpoint, and advance a copy in scratch memory. What each
    adds to the state goes into the slot's journal, [heads][JOURNAL_TOKENS][entry]. The next step
    first applies the entries of the drafts that stayed.
    """

    isa: Isa
    key_size: int
    value_size: int
    delta: bool = False  # the next two are a `DeltaRule`'s
    centered: bool = False
    tiled: bool = False

    @property
    def strip(self) -> int:
        return math.gcd(self.value_size, 4 * self.isa.lanes)

    @property
    def scratch_size(self) -> int:
        return JOURNAL_TOKENS * self.entry_size + 4 * self.key_size * self.value_size

    @property
    def entry_size(self) -> int:
        """One token's query and key; its decay, strength, q @ k and skip; its update."""
        return 8 * self.key_size + CACHE_LINE + 4 * self.value_size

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
        strengths: In,  # this and `norm` are null without `delta`
        gate_stride: Value,
        heads: Value,
        key_heads: Value,
        gates: In,  # float32 [heads][3]: the rate, the decay's bias and the skip
        norm: In,
        states: InOut,
        journals: InOut,
        slot_stride: Value,  # of both
        out: Out,
        out_stride: Value,
    ) -> None:
        isa, keys, values = self.isa, F32 * self.key_size, F32 * self.value_size
        segment = segments.load_record(Segment[Value], item % segment_count.load_int())
        head = item // segment_count.load_int()
        key_head = head % key_heads if self.tiled else head // (heads // key_heads)
        slot, checkpoint = segment.slot * slot_stride, segment.next_checkpoint
        state = states + slot + head * (self.key_size * values.size)
        journal = journals + slot + head * (JOURNAL_TOKENS * self.entry_size)
        draft_state = scratch + JOURNAL_TOKENS * self.entry_size
        start, stop = segment.position, segment.position + segment.tokens

        if self.delta:
            queries, values_start = x, x + key_heads * (2 * keys.size)
            keys_start = x + key_heads * keys.size
        else:
            values_start, keys_start = x, x + heads * values.size
            queries = keys_start + key_heads * keys.size

        def entry_at(position: Value) -> Address:
            lasts = (position < start) | (position >= checkpoint)
            entries = Address.of(select(lasts, journal, scratch))
            return entries + position % JOURNAL_TOKENS * self.entry_size

        def state_after(length: Value) -> Address:
            return Address.of(select(length <= checkpoint, state, draft_state))

        with when(segment.checkpoint == 0):
            for row in loop(0, self.key_size):
                state.store(constant(values, 0), row)
        for first in loop(segment.checkpoint, stop, JOURNAL_TOKENS):
            last = minimum(first + JOURNAL_TOKENS, stop)
            for position in loop(maximum(first, start), last):
                row, entry = segment.row + position - start, entry_at(position)
                q, k = (
                    (part + row * stride).load(keys, key_head) for part in (queries, keys_start)
                )
                rate, bias, skip = (gates.load(F32, 3 * head + i) for i in range(3))
                strength = step = softplus(isa, (decays + row * gate_stride).load(F32, head) + bias)
                if self.delta:
                    q, k = (v * rsqrt(head_sum(v * v) + 1e-6) for v in (q, k))
                    q *= self.key_size**-0.5
                    strength = (strengths + row * gate_stride).load(F32, head)
                    strength = activate(isa, strength, "sigmoid")
                entry.store(q, 0)
                entry.store(k, 1)
                scalars = [exp(isa, step * rate), strength, head_sum(q * k), skip]
                for i, scalar in enumerate(scalars):
                    entry.store(scalar, 2 * self.key_size + i)
            for column in loop(0, self.value_size, self.strip):
                place = head * values.size + 4 * column
                for position in loop(first, last):
                    row, entry = segment.row + position - start, entry_at(position)
                    old, new = (state_after(position + i) + column * keys.size for i in (0, 1))
                    update = entry + (2 * keys.size + CACHE_LINE) + 4 * column
                    with when(position >= start):
                        value = values_start + row * stride + place
                        self._read(old, entry, value, update, out + row * out_stride + place)
                    self._apply(old, entry, update, new)
            for position in loop(maximum(first, start), last) if self.delta else ():
                result = out + (segment.row + position - start) * out_stride
                result.store(norm_head(isa, result.load(values, head), self.centered, norm), head)

    def _read(
        self, strip: Address, entry: Address, value: Address, update: Address, out: Address
    ) -> None:
        """One token's update and output. Its q, and with `delta` its k, read the old state, and
        the update is added to what q has read.
        """
        isa, size, vector = self.isa, self.key_size, F32 * min(self.strip, self.isa.lanes)
        across = range(self.strip // vector.lanes)
        read = [[Variable(constant(vector, 0)) for _ in across] for _ in range(1 + self.delta)]
        for start in loop(0, size, 4):
            for i in (start + j for j in range(4)):
                sides = (entry.load(F32, i + side * size) for side in range(len(read)))
                row = (strip.load(vector, i * len(across) + v, pinned=True) for v in across)
                add_outer(isa, read, sides, row)
        decay, strength, overlap, skip = (entry.load(F32, 2 * size + i) for i in range(4))
        for v in across:
            own = value.load(vector, v)
            change = (own - read[1][v].value * decay if self.delta else own) * strength
            update.store(change, v)
            y = isa.fma(change, overlap, read[0][v].value * decay)
            out.store(y if self.delta else isa.fma(own, skip, y), v)

    def _apply(self, old: Address, entry: Address, update: Address, new: Address) -> None:
        """new = old * decay + outer(key, update), for one strip."""
        size, vector = self.key_size, F32 * min(self.strip, self.isa.lanes)
        decay = entry.load(F32, 2 * size)
        changes = [update.load(vector, v) for v in range(self.strip // vector.lanes)]
        for start in loop(0, size, 4):
            for i in (start + j for j in range(4)):
                key = entry.load(F32, i + size)
                for v, change in enumerate(changes):
                    at = i * len(changes) + v
                    new.store(self.isa.fma(change, key, old.load(vector, at) * decay), at)
