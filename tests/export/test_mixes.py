"""The K and IQ types as whole files, with llama.cpp's quantizer as the oracle."""

import gguf
import numpy as np
import pytest

from dunnock.export.mixes import MIXES
from dunnock.export.quantize import write_gguf
from tests import logits
from tests.tiny import tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 256}
SHAPES = {
    "deep": WIDE | {"num_hidden_layers": 16, "num_key_value_heads": 1},
    "narrow": {"intermediate_size": 256, "tie_word_embeddings": True},
    "experts": WIDE | {"family": "granitemoe"},
    "eight experts": WIDE | {"family": "granitemoe", "num_local_experts": 8},
    "fused": WIDE | {"family": "phi3"},
}


def kinds(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def values(path):
    tensors = sorted(gguf.GGUFReader(path).tensors, key=lambda tensor: tensor.name)
    return np.concatenate([gguf.dequantize(t.data, t.tensor_type).ravel() for t in tensors])


@pytest.fixture(scope="module", params=SHAPES)
def source(request, tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("mixes"), **SHAPES[request.param])
    return write_gguf(folder, folder / "f32.gguf", "F32")[0]


@pytest.mark.heavy
@pytest.mark.parametrize("mix", [mix for mix in MIXES if mix != "Q2_K_S"])  # it needs an imatrix
def test_a_mix_has_llama_cpps_types_and_no_more_error(tmp_path, source, mix):
    write_gguf(source, ours := tmp_path / "ours.gguf", mix)
    theirs, exact = logits.requantize(source, tmp_path / "theirs.gguf", mix), values(source)
    assert kinds(ours) == kinds(theirs)
    assert (values(ours) - exact).std() <= (values(theirs) - exact).std()
    assert np.isfinite(logits.from_llama_cpp(ours, logits.TOKENS[:4])).all()


@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ4_XS"])
def test_neither_the_format_nor_the_threads_change_the_file(tmp_path, mix):
    folder = tiny_model(tmp_path, **SHAPES["experts"])
    write_gguf(folder, tmp_path / "f32.gguf", "F32")
    write_gguf(tmp_path / "f32.gguf", again := tmp_path / "again.gguf", mix, threads=1)
    write_gguf(folder, out := tmp_path / "out.gguf", mix.lower().removesuffix("_m"), threads=3)
    assert out.read_bytes() == again.read_bytes()
    file_type = gguf.GGUFReader(out).fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType[f"MOSTLY_{mix}"]


def test_pure_gives_no_matrix_more_bits(tmp_path):
    folder, out = tiny_model(tmp_path, **WIDE), tmp_path / "out.gguf"
    write_gguf(folder, out, "Q3_K_M")
    assert {*kinds(out).values()} == {"F32", "Q3_K", "Q4_K", "Q5_K", "Q6_K"}
    write_gguf(folder, out, "Q3_K_M", pure=True)
    assert {*kinds(out).values()} == {"F32", "Q3_K"}


def test_rows_that_are_not_whole_superblocks(tmp_path, caplog):
    write_gguf(tiny_model(tmp_path, intermediate_size=48), out := tmp_path / "out.gguf", "Q4_K_S")
    found = kinds(out)
    names = "blk.0.attn_q.weight", "output.weight", "blk.0.ffn_down.weight"
    assert [found[name] for name in names] == ["Q5_0", "Q8_0", "F16"]
    assert "no multiple of 256" in caplog.text


def test_a_quantized_source_gets_a_warning(tmp_path, caplog):
    write_gguf(tiny_model(tmp_path, **WIDE), source := tmp_path / "source.gguf", "Q5_0")
    write_gguf(source, tmp_path / "out.gguf", "Q4_K_M")
    assert "already quantized, as Q5_0" in caplog.text
