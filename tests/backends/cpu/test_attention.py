from dataclasses import replace

import numpy as np
import pytest

from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.models.ops import Heads, Norm, Rope
from tests.backends.cpu.harness import attention_network, cpu, isas, network, normal, run

RANDOM = np.random.default_rng(0)


def heads(count, kv_count, size, pairs=None, normed=False, centered=False, **others):
    pairs = size // 2 if pairs is None else pairs
    rope = Rope(np.float32(1e4 ** -(np.arange(pairs) / pairs)), 1.1) if pairs else None
    bias = normal(RANDOM, size) if centered else None
    norms = [Norm(normal(RANDOM, size), 0.1, bias, centered) for _ in range(2 * normed)]
    return Heads(count, kv_count, size, size**-0.5, rope, *norms, **others)


CAUSAL = {
    "grouped": heads(9, 3, 64),
    "normed": heads(4, 2, 128, normed=True),
    "smallest": heads(2, 2, 8),
    "odd": heads(7, 1, 40, pairs=6, normed=True, centered=True),
    "window": heads(4, 1, 24, window=70),
    "scaled": heads(
        2, 1, 32, query_scales=np.linspace(1, 2, 1024), value_norm=Norm(np.ones(32, "f4"), 0.1)
    ),
    "capped": heads(2, 1, 16, window=70, score_cap=1.5),
    "sinks": heads(6, 2, 8, sinks=np.float32([0, 3, -3, 6, 120, -120])),
    "window of one": heads(2, 2, 8, window=1),
}
BIDIRECTIONAL = {
    "plain": heads(3, 3, 32, pairs=0, causal=False),
    "window": heads(2, 2, 16, window=41, causal=False),
    "biased": heads(4, 2, 16, pairs=0, causal=False, distance_bias=normal(RANDOM, 4, 2 * 50 + 1)),
}
SEQUENCES = [np.arange(600), np.arange(600, 601), np.arange(610, 643), np.arange(300, 557)]


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize("name", CAUSAL)
def test_causal_attention_matches_the_reference_however_it_is_fed(name, isa):
    net = attention_network(np.random.default_rng(1), CAUSAL[name])
    program = cpu(net, isa)
    for kv_type, tolerance in (("f32", 3e-5), ("f16", 3e-3)):
        whole = run(program, SEQUENCES, kv_type=kv_type)
        expected = run(ReferenceProgram(net), SEQUENCES, kv_type=kv_type)
        np.testing.assert_allclose(np.concatenate(whole), np.concatenate(expected), atol=tolerance)

    for chunk in (1, 5, 100):
        pieces = run(program, SEQUENCES, chunk)
        np.testing.assert_array_equal(np.concatenate(pieces), np.concatenate(whole))
    np.testing.assert_array_equal(run(cpu(net, isa, threads=1), SEQUENCES[:1])[0], whole[0])
    crowd = run(program, SEQUENCES[3:] * 9, 1)  # too many for their spans to be split up
    np.testing.assert_array_equal(crowd[8], whole[3])


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize("name", BIDIRECTIONAL)
def test_bidirectional_attention_matches_the_reference_alone_and_in_company(name, isa):
    net = attention_network(np.random.default_rng(2), BIDIRECTIONAL[name])
    program = cpu(net, isa)
    together = run(program, SEQUENCES, kv_type="f32")
    expected = run(ReferenceProgram(net), SEQUENCES, kv_type="f32")
    for sequence, result, wanted in zip(SEQUENCES, together, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=3e-5)
        np.testing.assert_array_equal(run(program, [sequence], kv_type="f32")[0], result)


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize("window", [None, 50])
def test_a_q8_0_cache_matches_the_reference_however_it_is_fed(window, isa):
    net = attention_network(np.random.default_rng(3), heads(4, 2, 96, pairs=0, window=window))
    program = cpu(net, isa)
    whole = np.concatenate(run(program, SEQUENCES, kv_type="q8_0"))
    expected = np.concatenate(run(ReferenceProgram(net), SEQUENCES, kv_type="q8_0"))
    print(np.abs(whole - expected).mean())
    assert np.abs(whole - expected).mean() < 1e-2  # a tie may round the other way
    np.testing.assert_array_equal(np.concatenate(run(program, SEQUENCES, 1, "q8_0")), whole)


@pytest.mark.parametrize("window", [None, 50])
def test_a_layer_reads_the_keys_and_values_of_its_source(window):
    first = heads(4, 2, 16, window=window)

    def twice(ops, x, first, second):
        mixed = ops.attention(x, ops.columns(x, 3, 35), ops.columns(x, 32, 64), first)
        return ops.attention(ops.scale(mixed, 3.0), None, None, second)

    net = network(
        normal(np.random.default_rng(4), 700, 64), 64, twice, first, replace(first, source=first)
    )
    [result], [expected] = (
        run(program, SEQUENCES[:1], 77, "f32")
        for program in (cpu(net, supported()[0]), ReferenceProgram(net))
    )
    np.testing.assert_allclose(result, expected, atol=3e-5)
