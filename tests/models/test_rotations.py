"""Bonsai 2's rotated weights, beside the plain model that they were folded from."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.export.quantize import write_gguf
from dunnock.formats import quants
from dunnock.models.ops import Hadamard
from tests import gguf_files, logits
from tests.models.test_families import build
from tests.models.test_published_quirks import assert_same_logits, parts
from tests.tiny import tiny_model

BLOCK, WIDTHS = 32, (96, 64, 128)
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ssm_out")
MATRICES += ("ffn_gate", "ffn_up", "ffn_down", "output")
WAYS = {
    "as published": {},
    "tied": {"tied": True},
    "no signs": {"signed": False},
    "tiled heads": {"grouped": False},
}


def sylvester(size):
    return np.kron([[1, 1], [1, -1]], sylvester(size // 2)) if size > 1 else np.ones((1, 1))


def folded(folder, hadamard=sylvester, tied=False, signed=True, grouped=True):
    """The keys and tensors of a rotated Qwen3.5, whose plain form is left in `folder`."""
    tiny_model(folder, "qwen35", linear_num_value_heads=6, tie_word_embeddings=tied)
    (keys, tensors), plain = parts(folder), load_file(folder / "model.safetensors")
    random = np.random.default_rng(0)
    signs = {width: random.choice([-1, 1] if signed else [1], width) for width in WIDTHS}
    names = [name for name in tensors if name.removesuffix(".weight").split(".")[-1] in MATRICES]
    for name in [*names, "token_embd.weight"]:
        rows = tensors[name]
        if grouped and "ssm_out" in name:
            rows = plain[f"model.layers.{name.split('.')[1]}.linear_attn.out_proj.weight"]
        blocks = (rows * signs[rows.shape[1]]).reshape(-1, BLOCK)
        tensors[name] = (blocks @ hadamard(BLOCK) / BLOCK**0.5).reshape(rows.shape)
    own = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": BLOCK,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signed else "identity",
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": grouped,
    }
    if signed:
        own |= {"sign_widths": np.array(WIDTHS), "sign_values": np.hstack([*signs.values()])}
    return keys | {f"prism.hadamard.{key}": value for key, value in own.items()}, tensors


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return folded(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("way", WAYS)
def test_a_rotated_file_and_its_copy_are_the_plain_model(tmp_path, way):
    path = gguf_files.write(tmp_path / "m.gguf", *folded(tmp_path, **WAYS[way]))
    write_gguf(path, again := tmp_path / "again.gguf", "F32")
    assert_same_logits(path, tmp_path)
    assert_same_logits(again, tmp_path)
    assert len(build(path).parts(Hadamard)) == len(WIDTHS) + 1  # the last is the inverse


@pytest.mark.heavy
@pytest.mark.parametrize("way", WAYS)
def test_against_transformers(tmp_path, way):
    from scipy.linalg import hadamard

    path = gguf_files.write(tmp_path / "m.gguf", *folded(tmp_path, hadamard, **WAYS[way]))
    expected = logits.from_transformers(tmp_path)
    for backend in logits.BACKENDS:
        np.testing.assert_allclose(logits.from_dunnock(path, backend=backend), expected, atol=2e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("way", WAYS)
def test_against_llama_cpp(tmp_path, way):
    path = gguf_files.write(tmp_path / "m.gguf", *folded(tmp_path, **WAYS[way]))
    write_gguf(path, again := tmp_path / "again.gguf", "F32")
    np.testing.assert_allclose(logits.from_llama_cpp(again), logits.from_dunnock(path), atol=2e-3)


@pytest.mark.parametrize("kind", ["Q2_0_G128", "PTQ1_0"])
def test_prismmls_types(tmp_path, sound, kind):
    (keys, tensors), name = sound, "blk.3.attn_output.weight"
    blocks = np.random.default_rng(0).integers(0, 256, (64, quants.block_size(kind)[1]), np.uint8)
    blocks[:, slice(-2, None) if kind == "PTQ1_0" else slice(2)] = np.float16([0.1]).view("u1")
    stored = quants.type_id(kind), (64, 128), blocks.tobytes()
    path, meant = (
        gguf_files.write(tmp_path / f"{index}.gguf", keys, tensors | {name: tensor})
        for index, tensor in enumerate((stored, quants.decode(blocks, kind)))
    )
    assert_same_logits(path, meant)


@pytest.mark.parametrize(
    ("key", "value", "error", "cause"),
    [
        ("version", 3, UnsupportedModel, "version"),
        ("version", None, BadModel, "version is missing"),
        ("version", 2, BadModel, "tied_output"),
        ("transform", "paley", UnsupportedModel, "paley"),
        ("axis", "output", UnsupportedModel, "axis"),
        ("sign_mode", "seeded", UnsupportedModel, "seeded"),
        ("seed", 1, UnsupportedModel, "hadamard.seed"),
        ("block_size", 48, UnsupportedModel, "powers of two"),
        ("block_size", 64, BadModel, "divisor of the 96 columns"),
        ("sign_widths", [96, 192], BadModel, "with the 64 columns"),
        ("sign_widths", [96, 96, 96], BadModel, "different widths"),
        ("sign_values", [1] * 287, BadModel, "288 numbers"),
        ("sign_values", [2] * 288, BadModel, "1 or -1"),
        ("weight_names", None, BadModel, "weight_names is missing"),
        ("weight_names", ["blk.0.ssm_conv1d.weight"], UnsupportedModel, "ssm_conv1d"),
        ("weight_names", ["token_embd.weight"], UnsupportedModel, "token_embd"),
        ("inverse_weight_names", ["output.weight"], UnsupportedModel, "'output.weight"),
    ],
)
def test_what_is_unknown_or_damaged_is_refused_by_name(tmp_path, sound, key, value, error, cause):
    keys = {k: v for k, v in (sound[0] | {f"prism.hadamard.{key}": value}).items() if v is not None}
    with pytest.raises(error, match=cause):
        build(gguf_files.write(tmp_path / "m.gguf", keys, sound[1]))


def test_rotated_embeddings_are_the_output_only_if_the_file_says_so(tmp_path):
    keys, tensors = folded(tmp_path, tied=True)
    keys |= {"prism.hadamard.version": 1, "prism.hadamard.tied_output": False}
    with pytest.raises(BadModel, match=r"tied_output.*no output\.weight"):
        build(gguf_files.write(tmp_path / "m.gguf", keys, tensors))
