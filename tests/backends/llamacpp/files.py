"""Tiny GGUF files for llama.cpp, some of which dunnock's own backends refuse."""

import numpy as np

from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from tests import gguf_files
from tests.tiny import tiny_model


def tiny_gguf(folder, **options):
    write_gguf(tiny_model(folder / "source", **options), folder / "model.gguf", "F32")
    return folder / "model.gguf"


def contents(path):
    """Metadata and tensors, as `gguf_files.write` takes them."""
    checkpoint = open_checkpoint(path)
    metadata = {
        key: [b"\5\0\0\0" + x.tobytes() for x in value] if isinstance(value, np.ndarray) else value
        for key, value in checkpoint.metadata.items()
        if "dunnock" not in key
    }
    return metadata, {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}


def foreign_gguf(folder, changes=None):
    """OLMo, which is Llama with norms that have no weights, under a pre-tokenizer that we lack."""
    metadata, tensors = contents(tiny_gguf(folder))
    metadata = {key.replace("llama.", "olmo."): value for key, value in metadata.items()}
    metadata |= {
        "general.architecture": "olmo",
        "olmo.attention.layer_norm_epsilon": 1e-5,
        "tokenizer.ggml.pre": "chameleon",
    }
    tensors = {name: values for name, values in tensors.items() if "norm" not in name}
    return gguf_files.write(folder / "foreign.gguf", metadata | (changes or {}), tensors)
