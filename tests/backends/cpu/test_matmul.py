import numpy as np
import pytest

from dunnock.backends.cpu.jit.isa import ISAS, supported
from dunnock.backends.cpu.kernels.layouts import Quantized
from dunnock.backends.cpu.kernels.matmul import microkernel_for
from dunnock.backends.cpu.kernels.microkernels_narrow import DotTwoBits, DotWholeBytes
from dunnock.backends.cpu.kernels.microkernels_rotated import RotatedInt8
from dunnock.backends.cpu.weights import LAYOUTS
from dunnock.formats import quants
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Linear
from tests.backends.cpu.harness import (
    ONE_OF_EACH,
    as_encoder,
    cpu,
    isas,
    matmul_network,
    network,
    normal,
    random_tensor,
    run,
    runnable,
    set_scales,
    whole_fours,
    whole_numbers,
    whole_words,
)


def kinds(quick, among=LAYOUTS):
    """Each type's kernel takes a second or more to compile, so `make test` has only some."""
    return [pytest.param(kind, marks=() if kind in quick else pytest.mark.heavy) for kind in among]


COMMON = {*ONE_OF_EACH, "Q4_0", "Q4_K"}
QUANTIZED = [kind for kind, layout in LAYOUTS.items() if issubclass(layout, Quantized)]


def shape(kind):
    """No multiple of any panel, and wider than one stage."""
    block = quants.block_size(kind)[0]
    return 77, 1027 if block == 1 else 1024 + block


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize("kind", kinds(COMMON))
def test_matmuls_are_right_and_have_the_same_bits_at_every_batch_size(kind, isa):
    random, (rows, columns) = np.random.default_rng(0), shape(kind)
    weight = random_tensor(random, kind, rows, columns)
    x = (whole_words if kind == "F32" else whole_numbers)(random, 150, columns)
    if kind == "Q1_0":  # whose inputs are rounded as sums of four, with a scale for each 128
        x = random.integers(-31, 32, x.shape).astype(np.float32)
        x.reshape(len(x), -1, 32)[..., :4] = 127, 0, 0, 0
    micro = microkernel_for(isa, LAYOUTS[kind], exact=False)
    if isinstance(micro, DotWholeBytes):
        x = whole_fours(random, 150, columns)
    if isinstance(micro, DotTwoBits):  # whose two groups of 32 take turns, a pair at a time
        x = x.reshape(150, -1, 2, 16, 2).swapaxes(2, 3).reshape(x.shape)
    bias = normal(random, rows)
    program = cpu(matmul_network(x, weight, bias), isa)

    [whole] = run(program, [np.arange(150)])
    expected = x.astype(np.float64) @ weight.floats().T + bias
    np.testing.assert_allclose(whole, expected, atol=1e-4 * expected.std())
    for chunk in (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 17):
        [pieces] = run(program, [np.arange(34)], chunk)
        np.testing.assert_array_equal(pieces, whole[:34])


def extreme_blocks(kind):
    """The blocks with the largest and the smallest sum, found by changing a byte at a time."""
    size = quants.block_size(kind)[1]
    for sign in (1, -1):
        block = np.zeros(size, np.uint8)
        for place in [*range(size), *range(size)]:
            trials = np.tile(block, (256, 1))
            trials[:, place] = np.arange(256)
            set_scales(trials, kind, lambda: [1])
            block = trials[(sign * quants.decode(trials, kind).sum(axis=1)).argmax()]
        yield block


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize("kind", kinds(COMMON, QUANTIZED))
def test_the_largest_codes_and_inputs_do_not_overflow(kind, isa):
    (values, size), columns = quants.block_size(kind), 256
    stored = np.repeat(np.uint8([[0x00], [0xFF], [0x80], [0x7F], [0x77]]), size, axis=1)
    if "IQ1" <= kind < "IQ4":  # whose largest codes are somewhere in a grid
        stored = np.vstack([stored, *extreme_blocks(kind)])
    set_scales(stored, kind, lambda: [1])
    stored = np.tile(stored, columns // values)
    weight = Tensor(kind, kind, (len(stored), columns), lambda i, j: stored[i:j])
    x = np.float32([[1] * columns, [-1] * columns])
    if kind == "Q1_0":  # so that bytes hold every sum of four exactly
        x *= np.arange(columns) % 4 == 0

    [result] = run(cpu(matmul_network(x, weight), isa), [np.arange(2)])
    np.testing.assert_allclose(result, x @ weight.floats().T, rtol=1e-5, atol=1e-3)


def test_q8_0_on_narrow_sums_is_as_accurate_as_one_step_for_32_inputs_and_never_overflows():
    """Weights are the extreme codes, in every pattern of signs that a group of four can meet."""
    random, columns = np.random.default_rng(6), 256
    codes = random.choice(np.int8([-128, 127]), (128, columns // 32, 32)).view(np.uint8)
    stored = np.pad(codes, ((0, 0), (0, 0), (2, 0)))
    set_scales(stored, "Q8_0", lambda: [1])
    weight = Tensor("w", "Q8_0", (128, columns), lambda i, j: stored[i:j].reshape(j - i, -1))
    bell = normal(random, 60, columns)
    x = np.concatenate([bell, bell**3])

    [result] = run(cpu(matmul_network(x, weight), runnable(ISAS["avx2"])), [np.arange(120)])
    by_32 = quants.decode(quants.encode(x, "Q8_0"), "Q8_0")
    ours, theirs = (y - x @ weight.floats().T for y in (result, by_32 @ weight.floats().T))
    assert ours[:60].std() < theirs[:60].std()
    assert ours[60:].std() < 0.6 * theirs[60:].std()


@pytest.mark.parametrize("name", ["avx512", pytest.param("avx2-vnni", marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("power", "allowed"), [(1, 1.25), (3, 1.0)])
def test_an_encoder_quantized_at_load_is_about_as_accurate_as_q8_0(power, allowed, name):
    """The largest of 128 values on a bell curve is a sixth above that of 32. Outliers gain."""
    random = np.random.default_rng(7)
    values, x = (normal(random, rows, 1056) ** power for rows in (77, 150))
    weight = Tensor.of("w", values).converted("Q8_0")
    program = cpu(as_encoder(matmul_network(x, weight)), runnable(ISAS[name]))
    assert program.weights[weight][0].layout is RotatedInt8

    [whole] = run(program, [np.arange(150)])
    as_q8_0 = quants.decode(quants.encode(x, "Q8_0"), "Q8_0") @ weight.floats().T
    assert (whole - x @ values.T).std() < allowed * (as_q8_0 - x @ values.T).std()
    for chunk in (1, 2, 3, 4, 5, 9, 17):
        np.testing.assert_array_equal(run(program, [np.arange(34)], chunk)[0], whole[:34])


def test_rotated_weights_can_be_looked_up_and_keep_faults_to_their_rows():
    random, isa = np.random.default_rng(8), runnable(ISAS["avx512"])
    values, x = normal(random, 40, 160), normal(random, 4, 160)
    weight = Tensor.of("w", values).converted("Q8_0")
    tied = as_encoder(network(weight, 160, lambda ops, x, head: x, Linear(weight)))
    assert (run(cpu(tied, isa), [np.arange(40)])[0] - values).std() < 0.01

    x[0, 5], x[1, 150], x[2] = np.nan, np.inf, 0
    [result] = run(cpu(as_encoder(matmul_network(x, weight)), isa), [np.arange(4)])
    assert np.isfinite(result).all(axis=1).tolist() == [False, False, True, True]
    assert not result[2].any()


def test_an_encoder_keeps_the_codes_of_a_q8_0_file():
    random = np.random.default_rng(9)
    net = matmul_network(normal(random, 5, 256), random_tensor(random, "Q8_0", 40, 256))
    results = (
        run(cpu(x, runnable(ISAS["avx512"])), [np.arange(5)]) for x in (net, as_encoder(net))
    )
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("isa", isas(quick=()))
def test_f32_rows_times_themselves_do_not_overflow(isa):
    """No dot product is larger for its lengths. The rows run from one spike to all alike."""
    random, columns = np.random.default_rng(5), 384
    flat = np.arange(columns) % 128 < np.arange(1, 129)[:, None]
    values = np.float32([*flat, *normal(random, 40, columns), *normal(random, 40, columns) ** 5])
    x = np.concatenate([values, -values])

    [result] = run(cpu(matmul_network(x, Tensor.of("w", values)), isa), [np.arange(len(x))])
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(values, axis=1))
    assert (np.abs(result - x.astype(np.float64) @ values.T) < 3e-4 * lengths).all()


@pytest.mark.parametrize("kind", kinds({"F32", "BF16", "Q8_0", "IQ3_S"}))
def test_f32_precision_rounds_no_input_and_tied_rows_are_looked_up_exactly(kind):
    random, (rows, columns) = np.random.default_rng(1), shape(kind)
    weight = random_tensor(random, kind, rows, columns)
    values, tokens, isa = weight.floats(), [np.arange(rows)], supported()[0]

    x = normal(random, rows, columns)
    [product] = run(cpu(matmul_network(x, weight), isa, exact=True), tokens)
    expected = x.astype(np.float64) @ values.T
    np.testing.assert_allclose(product, expected, atol=3e-6 * np.abs(expected).max())

    tied = network(weight, columns, lambda ops, x, head: x, Linear(weight))
    [looked_up] = run(cpu(tied, isa), tokens)
    np.testing.assert_allclose(looked_up, values, atol=3e-7 * np.abs(values).max())


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q1_0", "BF16", "F32"])
@pytest.mark.parametrize("isa", isas(quick=()))
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(kind, isa):
    random = np.random.default_rng(2)
    x = normal(random, 9, 256)
    x[2, 5], x[4, 200], x[6], x[7] = np.nan, np.inf, 0, 1e30
    program = cpu(matmul_network(x, random_tensor(random, kind, 40, 256)), isa)
    [result] = run(program, [np.arange(9)])
    assert np.flatnonzero(~np.isfinite(result).all(axis=1)).tolist() == [2, 4]
    assert not result[6].any()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", QUANTIZED)
def test_rows_of_every_type_are_looked_up_exactly_and_held_at_their_own_size(kind):
    weight = random_tensor(np.random.default_rng(1), kind, 128, 512)
    program = cpu(network(weight, 512, lambda ops, x, head: x, Linear(weight)), supported()[0])
    [looked_up], values = run(program, [np.arange(128)]), weight.floats()
    np.testing.assert_allclose(looked_up, values, atol=3e-7 * np.abs(values).max())
    assert program.weights[weight][0].size == weight.nbytes


def test_a_type_without_kernels_is_converted_with_a_notice(caplog):
    random, kind, held = np.random.default_rng(3), "TQ2_0_G128", "Q2_0"
    stored = random.integers(0, 64, (40, 2 * 34), np.uint8)
    weight = Tensor("w", kind, (40, 256), lambda start, stop: stored[start:stop])
    x = whole_numbers(random, 5, 256)
    [result] = run(cpu(matmul_network(x, weight), supported()[0]), [np.arange(5)])
    expected = x @ weight.floats().T
    np.testing.assert_allclose(result, expected, atol=0.03 * expected.std())
    assert f"no kernels for {kind}: those tensors run as {held}" in caplog.text


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize(
    ("kind", "error"),
    [("F32", 3e-4), ("BF16", 3e-3), ("Q8_0", 1e-2), ("Q4_0", 1e-2), ("Q2_0", 1e-2), ("Q1_0", 1e-2)],
)
def test_rounding_costs_no_more_than_its_bits_imply(kind, error, isa):
    random = np.random.default_rng(4)
    weight, x = Tensor.of("w", normal(random, 64, 512)).converted(kind), normal(random, 20, 512)
    [result] = run(cpu(matmul_network(x, weight), isa), [np.arange(20)])
    expected = x @ weight.floats().T
    assert (result - expected).std() < error * expected.std()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize("name", ["avx2-vnni", "avx512-bw", "neon-i8mm"])
def test_matmuls_on_sets_that_differ_in_matmuls_alone(name, kind):
    isa = runnable(ISAS[name])
    test_matmuls_are_right_and_have_the_same_bits_at_every_batch_size(kind, isa)
