"""The block encoders, with the `gguf` package as the decoder."""

import gguf
import numpy as np
import pytest

from dunnock.backends.cpu.jit.isa import supported
from dunnock.export.blocks import feedback
from dunnock.export.blocks.encoding import encode
from dunnock.export.blocks.grids import GRIDS, NONLINEAR_LEVELS
from dunnock.export.workers import Workers

each_kind = pytest.mark.parametrize("kind", GRIDS)
WEIGHTS = (np.random.default_rng(0).standard_t(8, (37, 512)) / 20).astype(np.float32)


def decoded(blocks, kind):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])


def errors(blocks, kind):
    return decoded(blocks, kind) - WEIGHTS


def correlated_moments():
    random = np.random.default_rng(1)
    x = random.normal(size=(2048, 64)) @ random.normal(size=(64, 512))
    x += random.normal(size=x.shape)
    return (x.T @ x).astype(np.float32)


def factor_of(moments, kind):
    return feedback.factorize(moments, 0 * moments.diagonal(), GRIDS[kind].size, Workers())


@each_kind
def test_the_error_is_that_of_so_many_levels(kind):
    grid = GRIDS[kind]
    levels = 16 if grid.is_nonlinear else grid.high - grid.low + 1
    # Evenly spaced levels from minus a block's largest magnitude to plus that would do as well.
    steps = 2 * abs(WEIGHTS).reshape(-1, grid.size).max(axis=1) / (levels - 1)
    assert errors(encode(WEIGHTS, kind), kind).var() < np.mean(steps**2 / 12)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_a_search_beats_the_fixed_rule(kind):
    fixed = gguf.quantize(WEIGHTS, gguf.GGMLQuantizationType[kind])
    assert errors(encode(WEIGHTS, kind), kind).std() < 0.98 * errors(fixed, kind).std()


def test_nonlinear_values_go_to_their_nearest_level():
    blocks = encode(WEIGHTS, "IQ4_NL").reshape(-1, 18)
    choices = blocks[:, :2].copy().view(np.float16) * np.array(NONLINEAR_LEVELS, np.float32)
    least = abs(WEIGHTS.reshape(-1, 32, 1) - choices[:, None]).min(axis=2)
    actual = abs(decoded(blocks, "IQ4_NL") - WEIGHTS.reshape(-1, 32))
    np.testing.assert_allclose(actual, least, atol=1e-7)


@each_kind
def test_degenerate_rows(kind):
    spike = np.eye(1, 512, 7)[0]
    rows = np.float32(
        [0 * spike, 1 + 0 * spike, -1 + 0 * spike, spike, -6e4 * spike, 1e-38 * spike]
    )
    identity = factor_of(np.eye(512, dtype=np.float32), kind)
    for blocks in (encode(rows, kind), feedback.encode(rows, kind, identity)):
        misses = abs(decoded(blocks, kind) - rows).max(axis=1)
        assert (misses <= 0.03 * abs(rows).max(axis=1) + 1e-37).all()


@each_kind
def test_important_columns_get_smaller_errors(kind):
    importance = np.where(np.arange(512) % 16, 1, 100).astype(np.float32)
    importance[64:128] = 0
    plain, weighted = (errors(encode(WEIGHTS, kind, each), kind) for each in (None, importance))
    assert (weighted**2 @ importance).sum() < 0.75 * (plain**2 @ importance).sum()
    assert weighted[:, 64:128].std() < 1.2 * plain[:, 64:128].std()


def test_columns_of_small_weights_are_taken_to_have_large_inputs():
    rows = np.tile(WEIGHTS, (4, 1))
    rows[:, ::32] /= 8
    even, guessed = (encode(rows, "Q4_K", each) for each in (np.ones(512, np.float32), None))
    before, after = ((decoded(each, "Q4_K") - rows)[:, ::32].std() for each in (even, guessed))
    assert after < 0.6 * before


@each_kind
def test_feedback_halves_the_error_of_the_outputs(kind):
    moments = correlated_moments()
    plain = errors(encode(WEIGHTS, kind, moments.diagonal()), kind)
    fed = errors(feedback.encode(WEIGHTS, kind, factor_of(moments, kind)), kind)
    assert (fed @ moments * fed).sum() < 0.5 * (plain @ moments * plain).sum()


def test_a_pull_moves_the_weights_to_the_least_squares_solution():
    moments, target = correlated_moments(), WEIGHTS[::-1]
    factor = factor_of(moments, "Q8_0")
    pull = factor.whitened(moments @ (target - WEIGHTS).T)
    result = decoded(feedback.encode(WEIGHTS, "Q8_0", factor, pull), "Q8_0")
    assert (result - target).std() < 0.05 * target.std()


@pytest.mark.parametrize("kind", ["Q4_K", "IQ4_XS", "Q5_0"])
@pytest.mark.parametrize("isa", [isa.name for isa in supported() if isa.lanes < 16])
def test_each_instruction_set_rounds_as_well(monkeypatch, isa, kind):
    expected = errors(encode(WEIGHTS, kind), kind).std()
    monkeypatch.setenv("DUNNOCK_ISA", isa)
    assert errors(encode(WEIGHTS, kind), kind).std() == pytest.approx(expected, rel=1e-3)
