from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from dunnock.backends.cpu.attention_tasks import AttentionTasks, Run
from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.cpu.kernels.attention import AttentionTask
from dunnock.backends.cpu.kernels.cache import SPAN
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.kv_blocks import hadamard_matrix
from dunnock.core.sequences import Chunk
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Hadamard, Heads, Norm, Rope
from tests.backends.cpu.harness import (
    attention_network,
    cpu,
    isas,
    network,
    normal,
    run,
)
from tests.contexts import feed, load, new_context, random_tokens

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


def attend(ops, queries, keys, values, heads, *rotation):
    """With a `rotation`, the reference backend rounds what the cpu backend would."""
    rows = [queries, ops.embed(keys, "tokens"), ops.embed(values, "tokens")]
    mixed = ops.attention(*(reduce(ops.hadamard, rotation, x) for x in rows), heads)
    return reduce(ops.hadamard, rotation, mixed)


def with_tables(layer, tables, *rotation):
    keys, values = (Tensor.of("part", x) for x in tables[1:])
    return network(tables[0], tables[0].shape[1], attend, keys, values, layer, *rotation)


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
@pytest.mark.parametrize(("size", "block", "window"), [(128, 128, None), (96, 32, 50)])
def test_a_quantized_cache_matches_the_reference_however_it_is_fed(
    size, block, window, kv_type, isa
):
    random, layer = np.random.default_rng(3), heads(2, 2, size, pairs=0, window=window)
    # Once it is rotated, each block of a query has one value, which rounding leaves as it is.
    blocks = np.eye(32, dtype=np.float32)[random.integers(32, size=700 * 2 * size // 32)]
    queries = (blocks * 6 * normal(random, len(blocks), 1)).reshape(-1, block) @ hadamard_matrix(
        block
    )
    tables = queries.reshape(700, -1), *normal(random, 2, 700, 2 * size)
    program = cpu(with_tables(layer, tables), isa)
    whole = np.concatenate(run(program, SEQUENCES, kv_type=kv_type))
    oracle = with_tables(layer, tables, Hadamard(block, np.ones(2 * size, np.float32)))
    expected = np.concatenate(run(ReferenceProgram(oracle), SEQUENCES, kv_type=kv_type))
    # Each softmax weight is rounded to 15 bits, and a tie in the cache may round the other way.
    assert np.abs(whole - expected).mean() < 2**-15 * SPAN**0.5 / 4
    for chunk in (1, 7):
        np.testing.assert_array_equal(
            np.concatenate(run(program, SEQUENCES, chunk, kv_type)), whole
        )


@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
@pytest.mark.parametrize("table", range(3), ids=["query", "key", "value"])
def test_a_quantized_cache_does_not_hide_nan(table, kv_type):
    tables = normal(np.random.default_rng(5), 3, 700, 64)
    tables[table][299 if table == 0 else 7, 40] = np.nan
    program = cpu(with_tables(heads(1, 1, 64, pairs=0), tables), supported()[0])
    spoiled, sound = run(program, [np.arange(300), np.arange(300, 600)], 100, kv_type)
    assert np.isnan(spoiled[-1]).all() and np.isfinite(sound).all()


@pytest.mark.parametrize(("kv_type", "bias"), [("q8_0", 100), ("q4_0", 10)])
def test_rotation_keeps_a_large_bias_from_erasing_the_rest_of_a_key(kv_type, bias):
    """Four bits cannot hold a bias of 100 either way, since rotating it does not shrink it."""
    tables = normal(np.random.default_rng(5), 3, 700, 128)
    tables[1][:, [20, 61, 90, 125]] += bias * np.float32([0.6, -1, 0.4, 0.8])
    net = with_tables(heads(1, 1, 128, pairs=0), tables)
    [exact], [plain] = (
        run(ReferenceProgram(net), SEQUENCES[:1], None, x) for x in ("f32", kv_type)
    )
    [rotated] = run(cpu(net, supported()[0]), SEQUENCES[:1], None, kv_type)
    assert np.std(rotated - exact) < 0.8 * np.std(plain - exact)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_sequences_that_share_a_prefix_have_the_bits_that_they_have_alone(kind, kv_type):
    """They branch off one another before, at and after the ends of spans."""
    model, text = load("cpu", kind=kind), random_tokens(800)
    lengths = [255, 256, 257, 512, 544, *range(770, 800)]
    context = new_context(model, 16000, 800, len(lengths), kv_type=kv_type)
    expected, done = [], 0
    for seq_id, length in enumerate(lengths):
        feed(context, text[done : (done := length)], len(lengths) - 1)
        context.fork(len(lengths) - 1, seq_id)
    chunks = [Chunk(seq_id, length, [seq_id], [0]) for seq_id, length in enumerate(lengths)]
    for chunk in chunks:
        expected.append(context.sequences.forward([chunk])[0].values.copy())
        context.truncate(chunk.seq_id, chunk.start)
    order = np.random.default_rng(0).permutation(len(chunks))
    for index, rows in zip(
        order, context.sequences.forward([chunks[i] for i in order]), strict=True
    ):
        np.testing.assert_array_equal(rows.values, expected[index])


def test_a_span_that_sequences_share_is_one_task():
    table = np.int32([*range(17), *range(16), 17, *range(8), *range(20, 29), *range(30, 47)])
    work = AttentionTasks(4, table)
    work.fill([Run(row, 1, 520, 521, 17 * row) for row in range(4)])
    tasks = work.tasks.values.reshape(-1, len(AttentionTask._fields))[: work.tasks.count[0]]
    readers = sorted((task.first_span, task.tokens) for task in map(AttentionTask._make, tasks))
    assert readers == [(0, 1), (0, 3), (1, 1), (1, 1), (1, 2), *[(2, 1)] * 4]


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
