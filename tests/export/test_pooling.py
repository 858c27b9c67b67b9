import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from dunnock import ModelConfig
from dunnock.errors import UnsupportedModel
from dunnock.export.quantize import write_gguf
from tests import logits
from tests.models import states
from tests.tiny import tiny_model


def with_modules(folder, mode, *shapes):
    """Add sentence-transformers' Pooling, and a Dense module of each shape. Returns the weights."""
    modules, weights = (
        {"": ("Transformer", None), "1_Pooling": ("Pooling", {"pooling_mode": mode})},
        [],
    )
    for index, shape in enumerate(shapes, 2):
        settings = {
            "out_features": shape[0],
            "bias": False,
            "activation_function": "torch.nn.Identity",
        }
        modules[f"{index}_Dense"] = "Dense", settings
    for path, (kind, settings) in modules.items():
        if settings:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(settings))
        if kind == "Dense":
            weights.append(np.random.default_rng(0).standard_normal(shapes[len(weights)], "f4") / 8)
            save_file({"linear.weight": weights[-1]}, folder / path / "model.safetensors")
    listed = [
        {"path": p, "type": f"sentence_transformers.models.{k}"} for p, (k, _) in modules.items()
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    return weights


def embedding_gemma(folder):
    tiny_model(folder, "gemma3", use_bidirectional_attention=True)
    weights = with_modules(folder, "mean", (96, 64), (64, 96))
    write_gguf(folder, folder / "model.gguf", "F32")
    return folder / "model.gguf", weights


@pytest.mark.parametrize(
    ("mode", "method"), [("cls", "CLS"), ("mean", "MEAN"), ("lasttoken", "LAST")]
)
def test_the_method_is_kept_and_lost_defaults_are_named(tmp_path, caplog, mode, method):
    with_modules(tiny_model(tmp_path, "bert"), mode)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 128}')
    write_gguf(tmp_path, path := tmp_path / "model.gguf", "Q8_0")
    assert ModelConfig(backend="reference").load(path).recipe.methods == (method,)
    assert "length limit, unnormalized vectors" in caplog.text


@pytest.mark.parametrize(
    ("modules", "cause"), [(["max"], "MAX"), (["cls", (8, 64)], "after pooling")]
)
def test_modules_that_gguf_lacks_are_refused(tmp_path, modules, cause):
    with_modules(tiny_model(tmp_path, "bert"), *modules)
    with pytest.raises(UnsupportedModel, match=cause):
        write_gguf(tmp_path, tmp_path / "model.gguf", "F32")


def test_embedding_gemma_keeps_its_dense_modules(tmp_path):
    path, weights = embedding_gemma(tmp_path)
    projection = ModelConfig(backend="reference").load(path).network.projection
    assert [layer.weight.tolist() for layer in projection] == [w.tolist() for w in weights]


@pytest.mark.heavy
def test_llama_cpp_applies_them_alike(tmp_path):
    path, _ = embedding_gemma(tmp_path)
    network, [hidden] = states.from_dunnock(path, [logits.TOKENS])
    expected = states.applied(network.projection, hidden.mean(axis=0))
    actual = states.from_llama_cpp(path, logits.TOKENS, 64, "MEAN")
    np.testing.assert_allclose(actual, expected, atol=2e-3)
