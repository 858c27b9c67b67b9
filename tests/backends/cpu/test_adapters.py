"""The kernels for adapters, against the reference backend."""

from dataclasses import replace

import numpy as np
import pytest

from dunnock.backends.cpu.executor import CpuProgram
from dunnock.backends.cpu.weights import PackedWeights
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.executor import Capacity, Step
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import MOST_RANK, Linear, Update
from tests.backends.cpu.harness import isas, network, normal

LENGTHS = 1, 2, 30, 7, 3  # of the sequences in a step; one is longer than a task
OWNERS = 0, None, 1, 2, 0
EVERY = range(len(LENGTHS))


def two_layers(width, inner, kind):
    """The second layer adds a residual, and the network's head has a bias."""
    random = np.random.default_rng(width)

    def linear(outputs, inputs, bias=None):
        weight = Tensor.of("w", normal(random, outputs, inputs) * inputs**-0.5)
        return Linear(weight.converted(kind), bias)

    def body(ops, x, up, down):
        return ops.linear(ops.activate(ops.linear(x, up), "silu"), down, x)

    net = network(
        normal(random, 50, width), width, body, linear(inner, width), linear(width, inner)
    )
    return replace(net, head=linear(50, width, normal(random, 50)))


def three_adapters(net):
    """They differ in rank, in the layers that they change, and in having gains and biases."""
    random, (up, down, head) = np.random.default_rng(1), net.parts(Linear)

    def update(linear, rank, has_vectors=False):
        outputs, inputs = linear.weight.shape
        a, b = normal(random, rank, inputs) * inputs**-0.5, normal(random, outputs, rank) / rank
        return Update(a, b, *(normal(random, outputs) for _ in range(2 * has_vectors)))

    return [
        {up: update(up, 1), down: update(down, 16)},
        {down: update(down, 5, True), head: update(head, 8, True)},
        {up: update(up, 37, True), head: update(head, 3)},
    ]


def forward(program, updates, sequences=EVERY):
    """Each sequence's hidden states, and then the logits of its last row."""
    adapters, lengths = list(map(program.adapter, updates)), [LENGTHS[i] for i in sequences]
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    tokens = np.concatenate([np.arange(i, i + LENGTHS[i]) for i in sequences], dtype=np.int32)
    lasts = offsets[:0:-1] - 1
    outputs = np.array([*lasts, *np.setdiff1d(np.arange(len(tokens)), lasts)], np.int32)
    step = Step(
        tokens=tokens,
        positions=np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
        token_types=np.zeros_like(tokens),
        offsets=offsets,
        pages=np.zeros((len(lengths), 1), np.int32),
        slots=np.arange(len(lengths), dtype=np.int32),
        outputs=outputs,
        logits=len(lengths),
        adapters=[None if OWNERS[i] is None else adapters[OWNERS[i]] for i in sequences],
    )
    step = step if any(step.adapters) else replace(step, adapters=None)
    result = program.executor(Capacity(len(tokens), len(lengths), 0, "f32")).forward(step)
    hidden = np.split(result.hidden[np.argsort(outputs)], offsets[1:-1])
    logits = result.logits.values[::-1]
    return [np.append(rows, own) for rows, own in zip(hidden, logits, strict=True)]


def adapted(isa, width, inner, kind, exact=False, sequences=EVERY):
    net = two_layers(width, inner, kind)
    program = CpuProgram(net, PackedWeights(net, isa, exact), None, exact)
    return forward(program, three_adapters(net), sequences)


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize(
    ("width", "inner", "kind", "exact", "error"),
    [(33, 1100, "F32", True, 1e-6), (40, 130, "F16", False, 1e-4), (96, 64, "Q8_0", False, 2e-2)],
    ids=["F32", "F16", "Q8_0"],
)
def test_updates_are_right_and_have_the_bits_that_they_have_alone(
    isa, width, inner, kind, exact, error
):
    net, together = two_layers(width, inner, kind), adapted(isa, width, inner, kind, exact)
    expected = forward(ReferenceProgram(net), three_adapters(net))
    for index, (ours, theirs) in enumerate(zip(together, expected, strict=True)):
        assert np.linalg.norm(ours - theirs) < error * np.linalg.norm(theirs)
        [alone] = adapted(isa, width, inner, kind, exact, [index])
        np.testing.assert_array_equal(ours, alone)


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize(("width", "rank"), [(16_384, 1), (32, MOST_RANK)])
def test_long_rows_that_point_the_same_way_do_not_overflow(isa, width, rank):
    linear = Linear(Tensor.of("w", np.zeros((8, width), np.float32)).converted("F16"))
    net = network(np.ones((1, width), np.float32), 8, lambda ops, x, w: ops.linear(x, w), linear)
    program, zero = CpuProgram(net, PackedWeights(net, isa, False), None), np.zeros(1, np.int32)
    update = Update(np.ones((rank, width), np.float32), np.ones((8, rank), np.float32))
    step = Step(zero, zero, zero, np.int32([0, 1]), zero[None], zero, zero, 0)
    step = replace(step, adapters=[program.adapter({linear: update})])
    hidden = program.executor(Capacity(1, 1, 0, "f32")).forward(step).hidden
    np.testing.assert_allclose(hidden, width * rank, rtol=2e-3)
