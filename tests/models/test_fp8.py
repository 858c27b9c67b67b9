"""FP8 weights, as each of their publishers stores them, beside the float model that they mean."""

import hashlib
import json
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file

from dunnock import ModelConfig
from dunnock.errors import BadModel, UnsupportedModel
from dunnock.export.quantize import write_gguf
from dunnock.formats import quants
from dunnock.formats.checkpoint import open_checkpoint
from tests import gguf_files, logits
from tests.cli.commands import typed
from tests.models.test_families import edit_config, edit_tensors
from tests.models.test_published_quirks import assert_same_logits, parts
from tests.tiny import tiny_model


def compressed(**scheme):
    group = {"weights": {"type": "float", "num_bits": 8, **scheme}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
    }


# The settings, a scale's name, and the rows and columns that share one: 0 stands for all.
LAYOUTS = {
    "qwen": ({"quant_method": "fp8", "weight_block_size": [40, 48]}, "weight_scale_inv", (40, 48)),
    "even": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "weight_scale_inv", (16, 32)),
    "ministral": ({"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", (0, 0)),
    "channels": (compressed(strategy="channel"), "weight_scale", (1, 0)),
    "blocks": (compressed(strategy="block", block_structure=[40, 48]), "weight_scale", (40, 48)),
    "modelopt blocks": ({"quant_algo": "FP8_PB_WO"}, "weight_scale", (32, 16)),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (0, 0)),
}


def value_of(code):
    """E4M3, as the OCP's specification of 8-bit floats defines it."""
    exponent, fraction = code >> 3 & 15, code & 7
    size = 2.0 ** (exponent - 7) * (1 + fraction / 8) if exponent else 2.0**-6 * fraction / 8
    return -size if code >> 7 else size


VALUES = np.float32([value_of(code) for code in range(256)])


def random_codes(random, shape):
    return (random.integers(0, 127, shape) | random.integers(0, 2, shape) << 7).astype(np.uint8)


def save(path, tensors):
    """NumPy has no FP8, so bytes stand for it."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        kind = "F8_E4M3" if tensor.dtype == np.uint8 else "F32"
        span = [len(data), len(data := data + tensor.tobytes())]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def both(tmp_path, layout, family="llama", spoil=dict):
    """An FP8 folder, and the float32 folder with the same values."""
    settings, scale_name, block = LAYOUTS[layout]
    folder, meant = (tiny_model(tmp_path / name, family) for name in ("fp8", "meant"))
    stored, random = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    exact = dict(stored)
    for name in [name for name in stored if name.endswith("proj.weight")]:
        stored[name] = codes = random_codes(random, stored[name].shape)
        steps = [step or size for step, size in zip(block, codes.shape, strict=True)]
        grid = [len(range(0, size, step)) for size, step in zip(codes.shape, steps, strict=True)]
        scales = random.uniform(5e-4, 2e-3, grid).astype(np.float32)
        spread = np.kron(scales, np.ones(steps, np.float32))
        exact[name] = VALUES[codes] * spread[: len(codes), : codes.shape[1]]
        if layout == "modelopt blocks":
            scales = scales[:, None, :, None]
        stem = name.removesuffix("weight")
        stored[stem + scale_name] = scales if any(block) else scales.reshape(())
        stored[f"{stem}activation_scale"] = stored[f"{stem}input_scale"] = np.float32([0.1])
    save(folder / "model.safetensors", spoil(stored))
    edit_config(folder, {"quantization_config": settings})
    return folder, edit_tensors(meant, lambda _: exact)


@pytest.mark.parametrize(
    ("layout", "family"), [*((layout, "llama") for layout in LAYOUTS), ("qwen", "phi3")]
)
def test_each_layout_of_scales(tmp_path, layout, family):
    folder, meant = both(tmp_path, layout, family)
    assert_same_logits(folder, meant)
    write_gguf(folder, tmp_path / "m.gguf", "F32")
    assert_same_logits(tmp_path / "m.gguf", meant)


def test_by_default_it_takes_a_byte_a_weight_and_stays_close(tmp_path):
    folder, meant = both(tmp_path, "qwen")

    def divergence(source, **options):
        return logits.mean_kl(logits.from_dunnock(meant), logits.from_dunnock(source, **options))

    assert divergence(folder, precision="auto") < 1e-3
    # How finely the kernels round activations depends on the CPU, so compare on the same one.
    as_q8_0 = divergence(meant, backend="cpu", precision="q8_0")
    assert divergence(folder, backend="cpu", precision="auto") <= as_q8_0
    network = ModelConfig(backend="reference").load(folder).network
    layers = [tensor for tensor in network.tensors if "proj" in tensor.name]
    assert {tensor.kind for tensor in layers} == {"Q8_0"}
    types = json.loads(typed("info", folder, "--json").out)["tensor_types"]
    assert types["F8_E4M3"] == sum(tensor.rows * tensor.columns for tensor in layers)


def test_a_scale_that_fits_no_layout_is_damage(tmp_path):
    wrong = {"model.layers.0.mlp.up_proj.weight_scale_inv": np.ones((5, 5), np.float32)}
    with pytest.raises(BadModel, match=r"up_proj.weight_scale_inv' has shape \[5, 5\]"):
        logits.from_dunnock(both(tmp_path, "qwen", spoil=lambda stored: stored | wrong)[0])


@pytest.mark.parametrize(
    "settings",
    [compressed(type="int"), compressed() | {"transform_config": {"config_groups": {"u": {}}}}],
)
def test_other_compressed_tensors_are_refused(tmp_path, settings):
    with pytest.raises(UnsupportedModel, match=r"'compressed-tensors'.*GGUF"):
        logits.from_dunnock(edit_config(tiny_model(tmp_path), {"quantization_config": settings}))


def ggufs(folder):
    """A file of type 43 with a scale beside each matrix, and one with the same values in F32."""
    keys, exact = parts(tiny_model(folder))
    stored, random = dict(exact), np.random.default_rng(0)
    for name in [name for name, tensor in exact.items() if "blk" in name and tensor.ndim == 2]:
        codes, scale = random_codes(random, exact[name].shape), random.uniform(5e-4, 2e-3, 1)
        stored[name], exact[name] = (43, codes.shape, codes.tobytes()), VALUES[codes] * scale
        stored[name.replace("weight", "scale")] = scale
        stored[name.replace("weight", "input_scale")] = np.ones(1)
    return (gguf_files.write(folder / f"{i}.gguf", keys, t) for i, t in enumerate((stored, exact)))


def test_gguf(tmp_path):
    path, meant = ggufs(tmp_path)
    assert_same_logits(path, meant)
    write_gguf(path, tmp_path / "again.gguf", "F32")
    assert_same_logits(tmp_path / "again.gguf", meant)


@pytest.mark.heavy
def test_gguf_against_llama_cpp(tmp_path):
    path, _ = ggufs(tmp_path)
    np.testing.assert_allclose(logits.from_dunnock(path), logits.from_llama_cpp(path), atol=2e-3)


@pytest.mark.heavy
def test_every_code_against_pytorch():
    import torch

    codes = torch.arange(256, dtype=torch.uint8).reshape(4, 64)
    for kind, dtype in (("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)):
        np.testing.assert_array_equal(quants.decode(codes.numpy(), kind), codes.view(dtype).float())


@pytest.mark.heavy
def test_against_transformers(tmp_path):
    folder, _ = both(tmp_path, "even")
    np.testing.assert_allclose(
        logits.from_dunnock(folder), logits.from_transformers(folder), atol=2e-4
    )


@pytest.mark.heavy
def test_on_llama_cpp_a_file_keeps_the_identity_that_the_first_release_gave_it(tmp_path):
    """Dumps and batch outputs carry it. That release could read only the header."""
    path, _ = ggufs(tmp_path)
    files = hashlib.sha256(open_checkpoint(path).headers[0].digest).hexdigest()
    identity = ModelConfig(backend="llamacpp").load(path).identity
    assert identity == hashlib.sha256(f"{files} llamacpp".encode()).digest()
