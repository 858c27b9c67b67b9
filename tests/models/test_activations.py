import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import logits
from tests.tiny import tiny_model


@pytest.mark.parametrize("precision", ["auto", "q8_0"])
@pytest.mark.parametrize("backend", logits.BACKENDS)
def test_activations_beyond_float16_change_nothing(tmp_path, backend, precision):
    path = tiny_model(tmp_path) / "model.safetensors"
    expected = logits.from_dunnock(tmp_path)
    tensors = load_file(path)
    for name in tensors:  # the residual stream grows, and each norm takes the factor out again
        if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
            tensors[name] = tensors[name] * np.float32(2**17)
    save_file(tensors, path)
    actual = logits.from_dunnock(tmp_path, backend=backend, precision=precision)
    assert logits.mean_kl(expected, actual) < 0.02
