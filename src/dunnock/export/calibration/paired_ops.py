"""Runs the source model and the rounded one side by side, rounding each matrix as they reach it.

A value is [2, tokens, width]: the source model's, and then the rounded model's. Weights are read
for one matmul at a time, the rounded ones from the file that is being written.
"""

from collections.abc import Callable, Mapping
from itertools import product

import numpy as np

from dunnock.backends.reference.ops import route
from dunnock.core.executor import Ints
from dunnock.export.calibration.rounding import Rounder
from dunnock.export.calibration.sequence_ops import SequenceOps
from dunnock.export.calibration.statistics import matmul
from dunnock.export.workers import Workers
from dunnock.formats import quants
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.blocks import Branch
from dunnock.models.network import Network
from dunnock.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Experts,
    Hadamard,
    Heads,
    Index,
    Linear,
    Norm,
    StateSpace,
)

Pair = Floats


class PairedOps:
    def __init__(
        self,
        network: Network,
        rounded: Mapping[Tensor, Tensor],
        sequences: Ints,
        rounder: Rounder,
        workers: Workers,
    ) -> None:
        """`rounded` gives the new file's tensor for each of the network's."""
        self._network, self._rounded = network, rounded
        self._sequences, self._rounder, self._workers = sequences, rounder, workers
        self._ops = [[SequenceOps.of(network, tokens) for tokens in sequences] for _ in range(2)]
        # A branch that scales its block's output adds the residual itself, after the last matmul.
        scaled = [b for b in network.parts(Branch) if b.scale != 1 and b.output_norm is None]
        self._scaled_norms = {branch.input_norm for branch in scaled}
        self._output_scales = {
            getattr(branch.block, last, None): branch.scale
            for branch in scaled
            for last in ("output", "down")
        }
        self._residual: Pair | None = None

    def embed(self, table: Tensor, index: Index) -> Pair:
        tokens = self._sequences.ravel()
        rows = np.concatenate([getattr(ops.step, index, tokens[:0]) for ops in self._ops[0]])
        if index == "ranks":
            offsets = np.arange(0, tokens.size + 1, self._sequences.shape[1])
            rows = self._network.ranks(tokens, offsets)
        distinct, places = np.unique(rows, return_inverse=True)
        # A table that is also the head is rounded last, for the head's inputs.
        tables = table, self._rounded[table] if self._rounder.is_written(table.name) else table
        found = [np.concatenate([each.read(row, row + 1) for row in distinct]) for each in tables]
        decoded = [quants.decode(data, each.kind) for data, each in zip(found, tables, strict=True)]
        return np.stack(decoded).take(places, axis=1)

    def linear(self, x: Pair, linear: Linear, residual: Pair | None = None) -> Pair:
        x = self.hadamard(x, linear.rotation) if linear.rotation else x
        onto, scale = residual, 1.0 if linear.scale is None else float(linear.scale[0])
        if linear in self._output_scales:
            onto, scale = self._residual, scale * self._output_scales[linear]
        if onto is None or not scale:
            self._rounder.round_matrix(linear.weight.name, x)
        else:
            self._rounder.round_onto_residual(linear.weight.name, x, onto, scale)
        y = np.empty((*x.shape[:2], linear.weight.rows), np.float32)
        for side, weight in enumerate((linear.weight, self._rounded[linear.weight])):
            matmul(x[side], weight.floats().T, self._workers, y[side])
        _finish(y, linear)
        if residual is not None:
            y += residual
        return y

    def experts(
        self, x: Pair, logits: Pair, experts: Experts, residual: Pair | None = None
    ) -> Pair:
        routes = [route(side, experts.routing) for side in logits]
        rounder, firsts = self._rounder, (experts.gate.weight.name, experts.up.weight.name)
        layer = rounder.moments_of(firsts[0], x)
        y = np.zeros_like(x) if residual is None else residual.copy()

        def run(task: tuple[int, int]) -> tuple[int, np.ndarray, Floats]:
            side, expert = task
            rows, ranks = np.nonzero(routes[side][0] == expert)
            inputs, shares = x[side, rows], routes[side][1][rows, ranks, None]

            def apply(values: Floats, linear: Linear) -> Floats:
                weight = self._rounded[linear.weight] if side else linear.weight
                return _finish(values @ weight.unstacked()[expert].floats().T, linear, expert)

            if side:
                rounder.round_expert(firsts, expert, inputs, shares, layer)
            gate, up = apply(inputs, experts.gate), apply(inputs, experts.up)
            inner = self._ops[0][0].gated(gate, up, experts.activation)
            if side:
                rounder.round_expert([experts.down.weight.name], expert, inner, shares, None)
            return side, rows, shares * apply(inner, experts.down)

        for side, rows, outputs in self._workers.map(run, product((1, 0), range(experts.count))):
            y[side, rows] += outputs
        return y

    def norm(self, x: Pair, norm: Norm) -> Pair:
        if norm in self._scaled_norms:
            self._residual = x
        return self._each(SequenceOps.norm, x, norm)

    def activate(self, x: Pair, activation: Activation, times: Pair | None = None) -> Pair:
        return self._each(SequenceOps.activate, x, activation, times)

    def hadamard(self, x: Pair, hadamard: Hadamard) -> Pair:
        return self._each(SequenceOps.hadamard, x, hadamard)

    def attention(
        self, queries: Pair, keys: Pair | None, values: Pair | None, heads: Heads
    ) -> Pair:
        return self._each(SequenceOps.attention, queries, keys, values, heads)

    def convolve(self, x: Pair, convolution: Convolution) -> Pair:
        return self._each(SequenceOps.convolve, x, convolution)

    def delta(self, x: Pair, decays: Pair, strengths: Pair, rule: DeltaRule) -> Pair:
        return self._each(SequenceOps.delta, x, decays, strengths, rule)

    def scan(self, x: Pair, decays: Pair, space: StateSpace) -> Pair:
        return self._each(SequenceOps.scan, x, decays, space)

    def add(self, x: Pair, y: Pair) -> Pair:
        return x + y

    def scale(self, x: Pair, factor: float) -> Pair:
        return x * np.float32(factor)

    def clip(self, x: Pair, low: float, high: float) -> Pair:
        return np.clip(x, np.float32(low), np.float32(high))

    def columns(self, x: Pair, start: int, stop: int) -> Pair:
        return x[..., start:stop]

    def outputs(self, x: Pair) -> Pair:
        return x

    def splice(self, x: Pair, start: int, adds: bool) -> Pair:
        return x  # a text has no images

    def given(self, start: int, stop: int) -> Pair:
        raise AssertionError("only vision towers and draft heads are given embeddings")

    def _each(self, operation: Callable[..., Floats], *arguments: object) -> Pair:
        """Apply the operation to each sequence of each model."""
        count, length = self._sequences.shape

        def run(task: tuple[int, int]) -> Floats:
            side, sequence = task
            at = side, slice(sequence * length, (sequence + 1) * length)
            own = (each[at] if isinstance(each, np.ndarray) else each for each in arguments)
            return operation(self._ops[side][sequence], *own)

        results = self._workers.map(run, product(range(2), range(count)))
        first = next(results)
        y = np.empty((2 * count, *first.shape), np.float32)
        y[0] = first
        for index, result in enumerate(results, 1):
            y[index] = result
        return y.reshape(2, count * length, -1)


def _finish(y: Floats, linear: Linear, *expert: int) -> Floats:
    if linear.scale is not None:
        y *= linear.scale[expert]
    if linear.bias is not None:
        y += linear.bias[expert]
    return y
