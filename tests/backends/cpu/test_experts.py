from dataclasses import replace

import numpy as np
import pytest

from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.cpu.profile import Profile
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import ClampedSwiglu, Experts, Linear, Routing
from tests.backends.cpu.harness import cpu, isas, network, normal, run

RANDOM = np.random.default_rng(0)
TOKENS = 200


def mixture(count, routing, activation="silu", kind="F32", width=40, inner=70, extras=False):
    """A token's row of the table is its input. Its logits come from a table of their own."""

    def stack(rows, columns):
        weight = Tensor.of("w", normal(RANDOM, count, rows, columns) / columns**0.5)
        bias, scale = normal(RANDOM, count, rows), 1 + normal(RANDOM, count) / 4
        return Linear(weight.converted(kind), *([bias, scale] if extras else []))

    def body(ops, x, logits, experts):
        return ops.experts(x, ops.embed(logits, "tokens"), experts, x if extras else None)

    matrices = stack(inner, width), stack(inner, width), stack(width, inner)
    logits = Tensor.of("logits", 2 * normal(RANDOM, TOKENS, count))
    return network(
        normal(RANDOM, TOKENS, width), width, body, logits, Experts(*matrices, activation, routing)
    )


def with_logits(net, logits):
    parts = Tensor.of("logits", logits), net.body.parts[1]
    return replace(net, body=replace(net.body, parts=parts))


_BIASED = Routing(4, "sigmoid", epsilon=0.5, bias=normal(RANDOM, 33) / 4, scale=2.5)
NETWORKS = {
    "softmax": mixture(70, Routing(8)),
    "sigmoid with a bias": mixture(33, _BIASED, "gelu_tanh"),
    "unnormalized": mixture(5, Routing(1, normalized=False, scale=3.0)),
    "all experts, clamped": mixture(2, Routing(2), ClampedSwiglu(1.702, 1.5), extras=True),
}


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize("name", NETWORKS)
def test_mixtures_match_the_reference(name, isa):
    [result] = run(cpu(NETWORKS[name], isa, exact=True), [np.arange(TOKENS)])
    [expected] = run(ReferenceProgram(NETWORKS[name]), [np.arange(TOKENS)])
    np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize(
    "kind", ["MXFP4", *(pytest.param(x, marks=pytest.mark.heavy) for x in ("F32", "BF16", "Q1_0"))]
)
def test_a_token_has_the_same_bits_whichever_others_chose_its_experts(kind, isa):
    net = mixture(5, Routing(4), kind=kind, width=256, inner=128, extras=True)
    program = cpu(net, isa)
    [whole] = run(program, [np.arange(TOKENS)])
    [expected] = run(ReferenceProgram(net), [np.arange(TOKENS)])
    assert (whole - expected).std() < 0.01 * expected.std()
    for chunk in (1, 2, 3, 7, 11, 40):
        np.testing.assert_array_equal(run(program, [np.arange(40)], chunk)[0], whole[:40])
    [backwards] = run(cpu(net, isa, threads=1), [np.arange(TOKENS)[::-1]])
    np.testing.assert_array_equal(backwards[::-1], whole)


def test_of_equal_experts_the_first_are_chosen():
    logits = np.round(normal(RANDOM, TOKENS, 70))  # which has -0 beside 0
    logits[0] = 0
    net = with_logits(NETWORKS["softmax"], np.minimum(logits, 0 * logits))
    [result] = run(cpu(net, supported()[0], exact=True), [np.arange(TOKENS)])
    [expected] = run(ReferenceProgram(net), [np.arange(TOKENS)])
    np.testing.assert_allclose(result, expected, atol=2e-5)


def test_logits_that_are_not_finite_spoil_their_own_token_alone():
    net, logits = NETWORKS["softmax"], NETWORKS["softmax"].body.parts[0].floats()
    [expected] = run(cpu(net, supported()[0], exact=True), [np.arange(8)])
    logits[1], logits[2], logits[3], logits[4, 69] = np.nan, -np.nan, -np.inf, np.inf
    [result] = run(cpu(with_logits(net, logits), supported()[0], exact=True), [np.arange(8)])
    np.testing.assert_array_equal(result[[0, 5, 6, 7]], expected[[0, 5, 6, 7]])


def test_one_token_reads_only_its_own_experts():
    program, profile = cpu(NETWORKS["softmax"], supported()[0], exact=True), Profile()
    with profile.watch("decode"):
        run(program, [np.arange(1)])
    stacks = [program.weights[t][0].size for t in program.network.tensors if len(t.shape) == 3]
    read = sum(operation.weight_bytes for operation in profile._phases["decode"].values())
    assert read == sum(stacks) * 8 // 70
