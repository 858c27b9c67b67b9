import numpy as np
import pytest

from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.kv_blocks import hadamard_matrix
from dunnock.formats import quants
from dunnock.models.ops import Convolution, DeltaRule, Heads, Norm, StateSpace
from tests.backends.cpu.harness import attention_network, cpu, isas, network, normal, run, spoiled

SEQUENCES = [np.arange(100), np.arange(100, 101), np.arange(110, 150)]


def convolution(taps, width, activation):
    random = np.random.default_rng(0)
    layer = Convolution(normal(random, taps, width), normal(random, width), activation)
    return network(normal(random, 150, width), width, lambda ops, *a: ops.convolve(*a), layer)


def delta(count, key_count, key_size, value_size):
    random, width = np.random.default_rng(0), 2 * key_count * key_size + count * value_size
    norm, rates = Norm(normal(random, value_size), 1e-3), -np.exp(normal(random, count) - 2)
    rule = DeltaRule(count, key_count, key_size, value_size, rates, normal(random, count), norm)

    def body(ops, x, rule):
        gates = [ops.scale(ops.columns(x, i, i + count), 4.0) for i in (1, 9)]
        return ops.delta(x, *gates, rule)

    return network(normal(random, 150, width), count * value_size, body, rule)


def state_space(count, key_count, key_size, value_size):
    random, width = np.random.default_rng(0), 2 * key_count * key_size + count * value_size
    rates, others = -np.exp(normal(random, count) - 2), normal(random, 2, count)
    space = StateSpace(count, key_count, key_size, value_size, rates, *others)

    def body(ops, x, space):
        return ops.scan(x, ops.scale(ops.columns(x, 1, 1 + count), 8.0), space)

    return network(normal(random, 150, width) / 3, count * value_size, body, space)


NETWORKS = {
    "short convolution": convolution(3, 70, "identity"),
    "wide convolution": convolution(4, 1100, "silu"),
    "delta": delta(2, 2, 128, 128),
    "grouped delta": delta(6, 2, 8, 24),
    "state space": state_space(6, 2, 16, 72),
}


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize("name", NETWORKS)
def test_recurrences_match_the_reference_however_they_are_fed(name, isa):
    program = cpu(NETWORKS[name], isa)
    whole = np.concatenate(run(program, SEQUENCES))
    expected = np.concatenate(run(ReferenceProgram(NETWORKS[name]), SEQUENCES))
    np.testing.assert_allclose(whole, expected, atol=3e-5)
    for chunk in (1, 7, 33):
        np.testing.assert_array_equal(np.concatenate(run(program, SEQUENCES, chunk)), whole)
        drafted = run(program, SEQUENCES, chunk, wrong=3)
        np.testing.assert_array_equal(np.concatenate(drafted), whole)


KEEPERS = NETWORKS | {
    f"window of {window}": attention_network(
        np.random.default_rng(0), Heads(4, 2, 64, 0.1, window=window)
    )
    for window in (None, 1, 33, 40)
}


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("name", KEEPERS)
def test_what_is_kept_reads_as_in_the_reference_and_can_be_written_back(name, kv_type):
    program, seen = cpu(KEEPERS[name], supported()[0]), []

    def read(executor, length, pages):
        if length:
            state, page = executor.read_state(0, length), executor.read_page(pages[0, 0])
            seen.append([*state, *(layer[:, :length] for layer in page)])
            return state, page

    def rewrite(executor, length, pages):
        if length:
            state, page = read(executor, length, pages)
            executor.write_state(0, 300, [spoiled(x) for x in executor.read_state(0, 300)])
            executor.write_state(0, length, state)
            executor.write_page(pages[0, 0], [spoiled(x) for x in page])
            executor.write_page(pages[0, 0], page)

    [undisturbed] = run(program, SEQUENCES[:1], 16, kv_type)
    np.testing.assert_array_equal(run(program, SEQUENCES[:1], 16, kv_type, rewrite)[0], undisturbed)
    run(ReferenceProgram(KEEPERS[name]), SEQUENCES[:1], 16, kv_type, read)
    for [ours], [expected] in zip(seen[:6], seen[6:], strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        if ours.dtype != np.uint8:
            np.testing.assert_allclose(ours, expected, atol=1e-5)
        elif ours.size:  # each side has its own rounding, of about 0.005 or 0.09
            got, wanted = (quants.decode(x, kv_type.upper()) for x in (ours, expected))
            error = got @ hadamard_matrix(64) - wanted
            assert np.std(error) < {"q8_0": 0.01, "q4_0": 0.15}[kv_type]
