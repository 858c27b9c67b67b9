"""The keys of a written GGUF file: copied from a GGUF, or translated from a folder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from dunnock.errors import UnsupportedModel
from dunnock.export import hyperparameters, limits
from dunnock.export.pooling import translate_pooling
from dunnock.export.tensors import Tensors, draft_head_tensors, gguf_tensors
from dunnock.export.vocabulary import vocabulary_keys
from dunnock.formats.checkpoint import FolderCheckpoint, GgufCheckpoint
from dunnock.models.loading.reader import Reader
from dunnock.models.network import Network
from dunnock.sampling.params import read_defaults

# These describe a file's storage, so a new file gets its own.
_STORAGE_KEYS = (
    "general.architecture",
    "general.alignment",
    "general.file_type",
    "general.quantization_version",
    "split.",
    "quantize.",
)
_SAMPLING = {
    "temperature": ("temp", GGUFValueType.FLOAT32),
    "top_k": ("top_k", GGUFValueType.INT32),
    "top_p": ("top_p", GGUFValueType.FLOAT32),
    "min_p": ("min_p", GGUFValueType.FLOAT32),
    "repetition_penalty": ("penalty_repeat", GGUFValueType.FLOAT32),
}


def copy_metadata(writer: GGUFWriter, checkpoint: GgufCheckpoint) -> None:
    header = checkpoint.headers[0]
    for key, value in header.metadata.items():
        if key.startswith(_STORAGE_KEYS):
            continue
        item_type = None
        if isinstance(value, np.ndarray):
            item_type, value = GGUFValueType[value.dtype.name.upper()], value.tolist()
        elif isinstance(value, list) and value and not isinstance(value[0], str):
            raise UnsupportedModel(
                f"{checkpoint.name}: key {key!r} nests arrays, which llama.cpp does not read"
            )
        if value != []:  # the writer takes no empty array, and one says nothing
            writer.add_key_value(key, value, GGUFValueType(header.value_types[key]), item_type)


def translate_folder(
    writer: GGUFWriter, checkpoint: FolderCheckpoint, network: Network, reader: Reader
) -> Tensors:
    """Add the folder's keys to `writer`, and return its tensors as GGUF lays them out."""
    ropes = hyperparameters.read_ropes(network, reader)
    if missing := next(limits.indescribable(network, reader, ropes), None):
        raise limits.cannot_describe(checkpoint.name, missing)
    pooling_keys, dense_tensors = translate_pooling(checkpoint, network)
    keys = hyperparameters.architecture_keys(network, reader, ropes) | pooling_keys
    limits.warn_of_ignored_keys(keys, network, reader)
    if head_tensors := draft_head_tensors(checkpoint, network, reader.depth):
        keys["block_count"] += 1
        keys["attention.recurrent_layers"].append(False)
        keys["nextn_predict_layers"] = 1
    add_keys(writer, {f"{network.family}.{key}": value for key, value in keys.items()})
    if "token_types.weight" in reader.weights or network.family == "bert":
        writer.add_token_type_count(network.token_types)
    defaults = read_defaults(checkpoint)
    for name, (key, value_type) in _SAMPLING.items():
        if (value := getattr(defaults, name)) is not None:
            writer.add_key_value(f"general.sampling.{key}", value, value_type)
    add_keys(writer, vocabulary_keys(checkpoint, network.vocabulary))
    return gguf_tensors(network, reader, ropes) | dense_tensors | head_tensors


def add_keys(writer: GGUFWriter, keys: Mapping[str, Any]) -> None:
    """Add each key in the type that llama.cpp expects of it, unless its value is empty."""
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            writer.add_array(key, value.tobytes() if value.itemsize == 1 else value.tolist())
        elif isinstance(value, list):
            writer.add_array(key, value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value != "":
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
