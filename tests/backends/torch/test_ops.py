"""Each operation against the reference: in plain PyTorch, and in Triton's kernels."""

import weakref
from dataclasses import replace

import numpy as np
import pytest

from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.formats import quants
from dunnock.formats.tensor import Tensor
from dunnock.models.blocks import Mixture
from dunnock.models.ops import Linear, Routing
from tests.backends.cpu.harness import network, run, spoiled
from tests.backends.torch import networks

pytestmark = pytest.mark.heavy
SEQUENCES = [np.arange(71), np.arange(71, 72), np.arange(80, 114)]
SHORT = [np.arange(9), np.arange(9, 10), np.arange(20, 25)]


def program(net, device):
    from dunnock.backends.torch.executor import TorchProgram

    return TorchProgram(net, device)


def dirty(executor, length, pages):
    """Leave NaN in every state before the first step."""
    for slot in range(len(pages) * (length == 0)):
        executor.write_state(slot, 300, [spoiled(x) for x in executor.read_state(slot, 300)])


def error(net, device, sequences, chunk=None, kv_type="f32"):
    """The largest difference from the reference, as a share of its largest value."""
    ours = np.concatenate(run(program(net, device), sequences, chunk, kv_type, dirty))
    expected = np.concatenate(run(ReferenceProgram(net), sequences, chunk, kv_type))
    return np.abs(ours - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("kind", [*networks.QUANTIZED, *networks.WIDENED])
def test_quantized_weights_keep_their_values_and_nearly_their_size(kind, fused):
    from dunnock.backends.torch.planes import bytes_per_weight

    table = networks.weight(kind, 3, 768 + quants.block_size(kind)[0])
    looking_up = program(network(table, table.columns, lambda ops, x: x), fused())
    [rows] = run(looking_up, [np.array([2, 0, 1])])
    largest = np.abs(table.floats()).max()  # a card fuses the multiplication with the minimum
    np.testing.assert_allclose(rows, table.floats()[[2, 0, 1]], rtol=0, atol=2e-7 * largest)
    planes = looking_up.weights.tables[table].planes
    size = sum(plane.nbytes for plane in planes if plane is not None) / table.floats().size
    assert 8 * size <= networks.WIDENED.get(kind, 1.2 * quants.bits_per_value(kind))
    assert size == bytes_per_weight(kind)


@pytest.mark.parametrize("kind", ["MXFP4", "NVFP4"])
def test_every_scale_of_one_byte_gives_the_values_of_the_gguf_package(kind, fused):
    blocks = np.random.default_rng(0).integers(0, 256, (256, quants.block_size(kind)[1]), "u1")
    blocks[:, 0] = np.arange(256)
    stored = blocks.reshape(2, -1)
    expected = quants.decode(stored, kind)
    table = Tensor(kind, kind, expected.shape, lambda start, stop: stored[start:stop])
    net = network(table, table.columns, lambda ops, x: x)
    np.testing.assert_array_equal(run(program(net, fused()), [np.arange(2)])[0], expected)


@pytest.mark.parametrize("kind", [*networks.QUANTIZED, "IQ1_M", "IQ2_S", "F32", "F16", "BF16"])
def test_matmuls(kind, device):
    net = networks.matmuls(kind, 512 + quants.block_size(kind)[0])
    assert error(net, device, [np.arange(2)]) < 1e-5


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "BF16"])
@pytest.mark.parametrize("count", [3, 70])
def test_matmuls_in_bfloat16(kind, count, fused):
    assert error(networks.matmuls(kind, 256, 70), fused("bfloat16"), [np.arange(count)]) < 1e-2


def test_every_block_type_that_can_be_read_stays_quantized():
    from dunnock.backends.torch.planes import FORMATS

    assert {kind for kind in quants.DECODABLE if quants.block_size(kind)[0] > 1} == set(FORMATS)


@pytest.mark.parametrize(("kind", "block", "width"), [("F32", 32, 96), ("Q2_0", 256, 512)])
def test_rotated_and_scaled_matmuls(kind, block, width, device):
    assert error(networks.rotated(kind, block, width), device, [np.arange(2)]) < 1e-5


def test_an_input_is_rotated_once_in_each_way_and_not_kept(plain):
    import torch

    rotations = [networks.rotation(32, 32) for _ in range(2)]
    made = program(network(np.ones((1, 32)), 32, lambda ops, x, *_: x, *rotations), plain)
    ops, x = made.ops(plain, made.weights, None, None), torch.ones(1, 32)
    first, second = (weakref.ref(ops.rotated(x, rotation)) for rotation in rotations)
    assert first() is ops.rotated(x, rotations[0]) is not second()
    del x
    assert first() is None


@pytest.mark.parametrize("name", networks.EXPERTS)
def test_experts_for_several_tokens_and_for_one(name, device):
    assert error(networks.EXPERTS[name], device, [np.arange(6)], chunk=5) < 1e-5


def test_experts_with_several_tiles_or_none(device):
    logits = np.random.default_rng(0).normal([0, -9, 9, 0, -9], 1, (networks.TOKENS, 5))
    layer = networks.experts(5, Routing(2), width=16, inner=16)
    assert error(networks.routed(layer, logits), device, [np.arange(33)]) < 1e-5


def test_more_experts_than_a_warp_has_threads(device):
    layer = networks.experts(70, Routing(4), width=16, inner=16)
    assert error(networks.routed(layer), device, [np.arange(2)]) < 1e-5


@pytest.mark.parametrize("count", [1, 30])
def test_experts_in_bfloat16(count, fused):
    layer = networks.experts(3, Routing(2), ("Q4_K", "Q4_K", "BF16"), 256, 16, full=True)
    assert error(networks.routed(layer), fused("bfloat16"), [np.arange(count)]) < 1e-2


def test_a_token_with_faulty_logits_leaves_the_others_as_they_were(device):
    logits = np.float32([[np.nan] * 3, [0, 1, 2], [np.inf, np.nan, -np.inf], [-np.inf] * 3])
    net = networks.routed(networks.experts(3, Routing(2), width=16, inner=16), logits)
    [rows] = run(program(net, device), [np.arange(4)])
    [[alone]] = run(ReferenceProgram(net), [np.array([1])])
    assert np.isnan(rows[[0, 2, 3]]).all()
    assert np.abs(rows[1] - alone).max() < 1e-5 * np.abs(alone).max()


def test_a_router_tells_apart_logits_that_are_equal_in_bfloat16(device):
    import torch

    router = Linear(Tensor.of("router", np.float32([[1] * 16, [1.0001] * 16])))
    mixture = Mixture(router, networks.experts(2, Routing(1), width=16, inner=16))

    def body(ops, x, mixture, neighbour):
        ops.linear(x, neighbour)  # it has the router's input and type, but is not fused with it
        return mixture(ops, x, None)

    net = network(np.ones((1, 16)), 16, body, mixture, networks.dense(4, 16))
    assert error(net, replace(device, dtype=torch.bfloat16), [np.arange(1)]) < 1e-2


@pytest.mark.parametrize("name", networks.ROWWISE)
def test_norms_and_activations(name, device):
    assert error(networks.ROWWISE[name], device, [np.arange(2)]) < 1e-5


@pytest.mark.parametrize("name", networks.CAUSAL)
def test_causal_attention_in_prefill_and_decode(name, device):
    assert error(networks.CAUSAL[name], device, SEQUENCES[:2], chunk=70) < 1e-5


def test_a_window_goes_round_its_ring(device):
    assert error(networks.CAUSAL["window"], device, [np.arange(100)], chunk=20) < 1e-5


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_rounded_caches(kv_type, device):
    # A value on the edge of a rounding step may fall the other way.
    tolerance = {"f16": 1e-3, "q8_0": 1e-2}[kv_type]
    assert error(networks.CAUSAL["window"], device, SEQUENCES[1:], 33, kv_type) < tolerance


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0"])
def test_attention_in_16_bits(kv_type, fused):
    assert error(networks.CAUSAL["grouped"], fused("bfloat16"), SEQUENCES[2:], 33, kv_type) < 1e-2


@pytest.mark.parametrize("name", networks.BIDIRECTIONAL)
def test_bidirectional_attention(name, device):
    assert error(networks.BIDIRECTIONAL[name], device, SEQUENCES[1:] + SEQUENCES[:1]) < 1e-5


@pytest.mark.parametrize("name", networks.RECURRENT)
def test_recurrences(name, device):
    assert error(networks.RECURRENT[name], device, SHORT, chunk=4) < 1e-5


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0"])
def test_what_is_kept_reads_as_in_the_reference_and_can_be_written_back(kv_type, device):
    net, seen = networks.hybrid(), []

    def read(executor, length, pages):
        if length:
            state, page = executor.read_state(0, length), executor.read_page(pages[0, 0])
            seen.append([*state, *(layer[:, :length] for layer in page)])
            return state, page

    def rewrite(executor, length, pages):
        if length:
            state, page = read(executor, length, pages)
            dirty(executor, 0, pages)
            executor.write_state(0, length, state)
            executor.write_page(pages[0, 0], [spoiled(x) for x in page])
            executor.write_page(pages[1, 0], page)
            executor.copy_page(pages[1, 0], pages[0, 0])

    ours, expected = (
        run(each, [np.arange(5), np.arange(1)], 4, kv_type, visit)[0]
        for each, visit in ((program(net, device), rewrite), (ReferenceProgram(net), read))
    )
    np.testing.assert_allclose(
        ours, expected, atol={"f32": 1e-4, "f16": 1e-2, "q8_0": 0.1}[kv_type]
    )
    for got, wanted in zip(*seen, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if got.dtype == np.uint8:
            got, wanted = quants.decode(got, "Q8_0"), quants.decode(wanted, "Q8_0")
        np.testing.assert_allclose(got, wanted, atol=1e-4 if kv_type == "f32" else 0.05)
