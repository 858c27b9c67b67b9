"""Dumps that releases wrote, in the folder `dumps`. They are never to be written again.

The models are made by arithmetic, so that no library's random numbers decide their identity.
"""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock import ModelConfig
from dunnock.formats.checkpoint import open_checkpoint
from tests import gguf_files
from tests.contexts import BUILT_IN, feed, new_context
from tests.tiny import tiny_model

TOKENS = [5, 300, 7, 41, 9]
ONE_HEAD = {"num_key_value_heads": 1}
SAMPLES = {
    "llama-f16": ONE_HEAD,
    "gemma3-q8_0": ONE_HEAD | {"sliding_window": 4},
    "gemma3-q8_0-rotated": ONE_HEAD | {"sliding_window": 4},  # format version 2
    "qwen35-f32": ONE_HEAD
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
}


def patterned(name, shape):
    """Exact in 16 bits: near 1 for a vector, and near 0 for a matrix."""
    steps = (np.arange(np.prod(shape)) + sum(name.encode())) ** 2 % 251 - 125
    return (steps.reshape(shape) / 512 + (len(shape) == 1)).astype(np.float32)


def sample_context(folder, sample, backend):
    family, kv_type, *_ = sample.split("-")
    path = tiny_model(folder, family, **SAMPLES[sample]) / "model.safetensors"
    shapes = {name: tensor.shape for name, tensor in load_file(path).items()}
    save_file({name: patterned(name, shape) for name, shape in shapes.items()}, path)
    return new_context(ModelConfig(backend=backend).load(folder), kv_type=kv_type)


@pytest.mark.parametrize("backend", BUILT_IN)
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_dump_of_an_earlier_release_continues(tmp_path, sample, backend):
    data = (Path(__file__).with_name("dumps") / f"{sample}.bin").read_bytes()
    context = sample_context(tmp_path, sample, backend)
    context.restore(0, data)
    assert context.tokens(0) == TOKENS
    np.testing.assert_allclose(feed(context, [11]), feed(context, [*TOKENS, 11], 1), atol=0.25)


def test_a_gguf_keeps_the_fingerprint_that_its_dumps_carry(tmp_path):
    tensors = {"matrix": patterned("matrix", (9, 32)), "vector": patterned("vector", (32,))}
    path = gguf_files.write(tmp_path / "a.gguf", {"general.architecture": "llama"}, tensors)
    assert open_checkpoint(path).identity() == (
        "ad7a11295df1a6980d824dcdce2c18331179f5620c14f0ac68f1a570db8c5fa2"
    )
