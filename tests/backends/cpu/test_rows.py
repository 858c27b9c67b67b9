import numpy as np
import pytest

from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Hadamard, Heads, Linear, Norm
from tests.backends.cpu.harness import cpu, isas, network, normal, run


def agree(net, isa, tokens, **tolerances):
    [result], [expected] = (
        run(p, [np.arange(tokens)]) for p in (cpu(net, isa), ReferenceProgram(net))
    )
    np.testing.assert_allclose(result, expected, **tolerances)


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity"])
def test_activations(activation, isa):
    x = np.float32([*np.linspace(-12, 12, 992), 0, 1e-20, 59, -61, 100, -100, 1e6, -1e6])

    def body(ops, x):
        return ops.add(ops.activate(x, activation), ops.activate(x, activation, times=x))

    def plain(ops, x):
        return ops.activate(x, activation)

    agree(network(x.reshape(20, 50), 50, plain), isa, 20, rtol=1e-6, atol=1e-6)
    agree(network(x.reshape(20, 50), 50, body), isa, 20, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [3, 32, 100, 1024])
def test_norms(width, centered, isa):
    random = np.random.default_rng(0)
    x = (normal(random, 9, width) + 2) * np.float32(10.0 ** np.arange(-3, 6))[:, None]
    norm = Norm(normal(random, width), 1e-5, normal(random, width) if centered else None, centered)
    agree(network(x, width, lambda ops, x: ops.norm(x, norm)), isa, 9, atol=1e-5)


def rotated(block, width):
    """An inverse rotation, and then two scaled matmuls that share a forward one."""
    random = np.random.default_rng(0)
    back, forth = (Hadamard(block, np.sign(normal(random, width)), x) for x in (True, False))
    weights = [Tensor.of("w", normal(random, 5, width) / width**0.5) for _ in range(2)]
    linears = [Linear(w, normal(random, 5), normal(random, 1), forth) for w in weights]

    def body(ops, x, first, second):
        x = ops.hadamard(x, back)
        return ops.linear(x, first, ops.linear(x, second))

    return network(normal(random, 9, width), 5, body, *linears)


@pytest.mark.parametrize("isa", isas(quick=()))
@pytest.mark.parametrize(("block", "width"), [(32, 96), (1024, 2048)])
def test_rotations_and_scales(block, width, isa):
    net = rotated(block, width)
    [result], [expected] = (
        run(p, [np.arange(9)]) for p in (cpu(net, isa, exact=True), ReferenceProgram(net))
    )
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("isa", isas(quick=()))
def test_one_column_gates_a_whole_row(isa):
    def body(ops, x):
        return ops.activate(ops.columns(x, 7, 8), "sigmoid", times=x)

    agree(network(normal(np.random.default_rng(0), 9, 300), 300, body), isa, 9, atol=1e-6)


@pytest.mark.parametrize("isa", isas())
def test_float16_is_read_and_rounded_as_numpy_does(isa):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (finite[1:] + finite[:-1]) / 2
    values = np.concatenate([finite, ties, np.nextafter(ties, 0), np.float32([1e9, -np.inf])])
    values = np.resize(values, (750, 256))

    def body(ops, x, zeros, heads):  # each token sees only its own value
        return ops.attention(*[ops.embed(zeros, "tokens")] * 2, x, heads)

    zeros = Tensor.of("zeros", np.zeros_like(values))
    net = network(values, 256, body, zeros, Heads(32, 32, 8, 1.0, window=1))
    [result] = run(cpu(net, isa), [np.arange(750)])
    np.testing.assert_array_equal(result, np.clip(values, -65504, 65504).astype(np.float16))
