import json

import numpy as np
import pytest

from dunnock.backends.reference import ops
from dunnock.export.quantize import write_gguf
from dunnock.export.recipe import FILE_TYPES
from dunnock.formats.checkpoint import open_checkpoint
from tests import logits
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy
each_backend = pytest.mark.parametrize("backend", logits.BACKENDS)
REQUANTIZED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"]
REQUANTIZED += ["IQ4_NL", "IQ4_XS", "IQ3_S", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A GGUF whose rows are whole blocks of every type."""
    folder = tiny_model(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512)
    write_gguf(folder, folder / "f32.gguf", "F32")
    return folder / "f32.gguf"


@pytest.fixture(scope="module")
def smollm_gguf(smollm, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "bf16.gguf"
    write_gguf(smollm, path, "BF16")
    yield path
    path.unlink()


def halved(values):
    return values.astype(np.float16).astype(np.float32)


def assert_same_weights(path, backend="reference"):
    """llama.cpp rounds activations beside quantized weights, so it gets them decoded."""
    decoded = logits.requantize(path, path.with_name("decoded.gguf"), "F32")
    actual = logits.from_dunnock(path, backend=backend)
    np.testing.assert_allclose(actual, logits.from_llama_cpp(decoded), atol=2e-3, equal_nan=False)


def round_gelu_like_llama_cpp(monkeypatch):
    gelu = ops._ACTIVATIONS["gelu_tanh"]  # llama.cpp looks it up in a table of float16
    monkeypatch.setitem(ops._ACTIVATIONS, "gelu_tanh", lambda x: halved(gelu(halved(x))))


@pytest.mark.parametrize("name", logits.PORTABLE)
def test_each_family_and_rope(tmp_path, monkeypatch, name):
    round_gelu_like_llama_cpp(monkeypatch)
    folder = tiny_model(tmp_path, **logits.PORTABLE[name])
    write_gguf(folder, path := tmp_path / "model.gguf", "F32")
    errors = abs(logits.from_llama_cpp(path) - logits.from_dunnock(folder))
    # A last bit can tip an input over to the table's next entry, which spoils a few logits.
    assert errors.max() < (1e-2 if name.startswith(("gemma", "gpt2")) else 2e-3)
    assert np.median(errors) < 1e-4


@pytest.mark.parametrize("kind", FILE_TYPES)
def test_each_type_that_we_write(tmp_path, wide, kind):
    write_gguf(wide, path := tmp_path / "model.gguf", kind)
    assert logits.mean_kl(logits.from_dunnock(path), logits.from_llama_cpp(path)) < 0.005
    assert_same_weights(path)


@each_backend
@pytest.mark.parametrize("kind", REQUANTIZED)
def test_each_type_that_llama_cpp_writes(tmp_path, wide, kind, backend):
    path = logits.requantize(wide, tmp_path / "model.gguf", kind)
    assert kind.removesuffix("_M") in {t.kind for t in open_checkpoint(path).tensors.values()}
    assert_same_weights(path, backend)


def test_end_tokens(tmp_path):
    import llama_cpp

    folder = tiny_model(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 300]}))
    write_gguf(folder, path := tmp_path / "model.gguf", "F32")
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    vocabulary = llama_cpp.llama_model_get_vocab(model.model)
    ends = [llama_cpp.llama_vocab_is_eog(vocabulary, token) for token in (2, 300, 301)]
    assert ends == [True, True, False]


def test_smollm_has_its_logits_in_llama_cpp(smollm, smollm_gguf):
    tokens = logits.prose(smollm)
    expected = logits.from_dunnock(smollm, tokens)
    assert logits.mean_kl(expected, logits.from_llama_cpp(smollm_gguf, tokens)) < 1e-3


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_cpu_follows_the_reference_on_quantized_smollm(tmp_path, smollm_gguf, kind):
    path = logits.requantize(smollm_gguf, tmp_path / "model.gguf", kind)
    tokens = logits.prose(path)
    actual = logits.from_dunnock(path, tokens, "cpu", precision="auto")
    assert logits.mean_kl(logits.from_dunnock(path, tokens), actual) < 0.005
    path.unlink()
