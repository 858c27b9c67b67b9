import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import logits
from tests.tiny import tiny_model

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("backend", logits.BACKENDS)]
MODELS = logits.PORTABLE | logits.OURS_ALONE | logits.INEXPRESSIBLE


def assert_agrees(folder, backend):
    actual = logits.from_dunnock(folder, backend=backend)
    np.testing.assert_allclose(actual, logits.from_transformers(folder), atol=2e-4, equal_nan=False)


@pytest.mark.parametrize("name", MODELS)
def test_random_models(tmp_path, name, backend):
    assert_agrees(tiny_model(tmp_path, **MODELS[name]), backend)


def test_a_stored_head_that_differs_from_the_tied_embeddings(tmp_path, backend):
    path = tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    save_file(tensors, path, metadata={"format": "pt"})
    assert_agrees(tmp_path, backend)


def test_shards_as_transformers_saves_them(tmp_path, backend):
    import torch
    from transformers import AutoModelForCausalLM

    folder = tiny_model(tmp_path, **MODELS["qwen3-yarn-older"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_agrees(folder, backend)


def test_smollm(smollm, backend):
    tokens = logits.prose(smollm)
    actual = logits.from_dunnock(smollm, tokens, backend)
    assert logits.mean_kl(logits.from_transformers(smollm, tokens), actual) < 1e-6
