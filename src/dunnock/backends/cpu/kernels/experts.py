"""The kernels around the matmuls of a mixture of experts.

A token makes `active` choices. All choices of a step are sorted by expert, so that each expert's
rows are adjacent and one grouped matmul serves them all. A token's results are then summed in the
order of its own choices, so its bits do not depend on any other token.
"""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import (
    F32,
    I32,
    Address,
    In,
    Number,
    Out,
    Value,
    Variable,
    constant,
    constants,
    loop,
    select,
    when,
)
from dunnock.backends.cpu.kernels.layouts import SLICE
from dunnock.backends.cpu.kernels.math import (
    activate,
    exp,
    lane_sum,
    maximum,
    minimum,
    reduce_lanes,
)
from dunnock.backends.cpu.kernels.rows import row_group

_FLOATS, _INTS = F32 * SLICE, I32 * SLICE
_LEAST = -(1 << 31)


class ExpertTask(NamedTuple, Generic[Number]):
    """Some adjacent sorted rows of one expert. Stored as int32."""

    expert: Number
    row: Number
    rows: Number


@dataclass(frozen=True)
class ChooseExperts:
    """An item is a group of tokens. The fields are as in `Routing`."""

    isa: Isa
    count: int
    active: int
    scores: Literal["softmax", "sigmoid"]
    normalized: bool
    epsilon: float
    scale: float

    @property
    def scratch_size(self) -> int:
        return 2 * self._row_size

    @property
    def _row_size(self) -> int:
        return len(range(0, self.count, SLICE)) * _FLOATS.size

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,  # int32: how many
        logits: In,
        stride: Value,
        bias: In,  # may be null
        chosen: Out,  # int32 [tokens][active], the best first
        weights: Out,  # float32, likewise
    ) -> None:
        scores, merits = scratch, scratch + self._row_size
        for token in row_group(item, tokens):
            row, first = logits + token * stride, token * self.active
            self._score(row, scores)
            for start in loop(0, self.count, SLICE):
                merit = Variable((row + 4 * start).load(_FLOATS))
                with when(bias.is_set):
                    merit.value = (scores + 4 * start).load(_FLOATS)
                    merit.value += (bias + 4 * start).load(_FLOATS)
                (merits + 4 * start).store(self._inside(start, _ordered(merit.value), _LEAST))
            total = Variable(constant(F32, self.epsilon))
            for choice in loop(first, first + self.active):
                best = self._first_largest(merits)
                merits.store(constant(I32, _LEAST), best)
                chosen.store(best, choice)
                weights.store(scores.load(F32, best), choice)
                total.value += scores.load(F32, best)
            factor = self.scale / total.value if self.normalized else self.scale
            for choice in loop(first, first + self.active):
                weights.store(weights.load(F32, choice) * factor, choice)

    def _score(self, logits: Address, scores: Address) -> None:
        if self.scores == "sigmoid":
            for start in loop(0, self.count, SLICE):
                x = (logits + 4 * start).load(_FLOATS)
                (scores + 4 * start).store(activate(self.isa, x, "sigmoid"))
            return
        maxima, sums = Variable(constant(_FLOATS, -3e38)), Variable(constant(_FLOATS, 0))
        for start in loop(0, self.count, SLICE):
            x = self._inside(start, (logits + 4 * start).load(_FLOATS), -3e38)
            maxima.value = maximum(maxima.value, x)
        largest = reduce_lanes(maximum, maxima.value)
        for start in loop(0, self.count, SLICE):
            x = self._inside(start, exp(self.isa, (logits + 4 * start).load(_FLOATS) - largest), 0)
            (scores + 4 * start).store(x)
            sums.value += x
        share = 1.0 / lane_sum(sums.value)
        for start in loop(0, self.count, SLICE):
            (scores + 4 * start).store((scores + 4 * start).load(_FLOATS) * share)

    def _first_largest(self, merits: Address) -> Value:
        largest, places = Variable(constant(_INTS, _LEAST)), Variable(constant(_INTS, 0))
        for start in loop(0, self.count, SLICE):
            x = (merits + 4 * start).load(_INTS)
            places.value = select(x > largest.value, _indexes(start), places.value)
            largest.value = maximum(largest.value, x)
        is_best = largest.value == reduce_lanes(maximum, largest.value)
        return reduce_lanes(minimum, select(is_best, places.value, self.count))

    def _inside(self, start: Value, values: Value, otherwise: float) -> Value:
        return select(_indexes(start) < self.count, values, otherwise)


def _indexes(start: Value) -> Value:
    return constants(I32, range(SLICE)) + start.to(I32)


def _ordered(x: Value) -> Value:
    """Integers in the order of these floats. NaN gets a place too, so any logits choose experts."""
    bits = x.view(I32)
    return select(bits < 0, _LEAST - bits, bits)


@dataclass(frozen=True)
class SortChoices:
    """The only item sorts the step's choices by expert, and cuts each expert's rows into tasks."""

    isa: Isa
    count: int
    active: int
    task_rows: int  # at most

    @property
    def scratch_size(self) -> int:
        return 4 * self.count

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,
        chosen: In,
        row_count: Out,  # int32
        sources: Out,  # int32 [rows]: the token of each sorted row
        rows: Out,  # int32 [tokens][active]: the sorted row of each choice
        task_count: Out,
        tasks: Out,
    ) -> None:
        choices, cursors = tokens.load_int() * self.active, scratch

        def advance(choice: Value) -> Value:
            expert = chosen.load_int(choice)
            row = cursors.load(I32, expert)
            cursors.store(row + 1, expert)
            return row

        for expert in loop(0, self.count):
            cursors.store(constant(I32, 0), expert)
        for choice in loop(0, choices):
            advance(choice)
        start, made = Variable(0), Variable(0)
        for expert in loop(0, self.count):
            stop = start.value + cursors.load_int(expert)
            cursors.store(start.value.to(I32), expert)
            for row in loop(start.value, stop, self.task_rows):
                task = ExpertTask(expert, row, minimum(stop - row, self.task_rows))
                for index, field in enumerate(task):
                    tasks.store(field.to(I32), made.value * len(task) + index)
                made.value += 1
            start.value = stop
        for choice in loop(0, choices):
            rows.store(row := advance(choice), choice)
            sources.store((choice // self.active).to(I32), row)
        row_count.store(choices.to(I32))
        task_count.store(made.value.to(I32))


@dataclass(frozen=True)
class SumExperts:
    """An item is a group of tokens. Each gets the weighted sum of its rows, plus its residual."""

    isa: Isa
    active: int

    scratch_size = 0

    def run(
        self,
        item: Value,
        scratch: Address,
        *,
        tokens: In,
        rows: In,
        weights: In,
        results: In,  # of the sorted rows
        residual: In,  # may be null
        width: Value,
        out: Out,
        stride: Value,  # of the three
    ) -> None:
        for token in row_group(item, tokens):
            for column in loop(0, 4 * width, _FLOATS.size):
                total = Variable(constant(_FLOATS, 0))
                for choice in loop(token * self.active, (token + 1) * self.active):
                    result = results + rows.load_int(choice) * stride + column
                    for line in range(0, _FLOATS.size, CACHE_LINE):
                        (result + (4 * _FLOATS.size + line)).prefetch()
                    weight = weights.load(F32, choice)
                    total.value = self.isa.fma(result.load(_FLOATS), weight, total.value)
                with when(residual.is_set):
                    total.value += (residual + token * stride + column).load(_FLOATS)
                (out + token * stride + column).store(total.value)
