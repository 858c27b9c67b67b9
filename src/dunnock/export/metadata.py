"""The keys of a written GGUF file."""

import logging
from typing import Any

import gguf
import numpy as np

from dunnock.errors import UnsupportedModel
from dunnock.export.pooling import export_pooling
from dunnock.export.vocabulary import write_vocabulary
from dunnock.formats.checkpoint import FolderCheckpoint, GgufCheckpoint
from dunnock.models.registry import Reading
from dunnock.sampling.params import read_defaults

_Type = gguf.GGUFValueType
# These describe a file's storage, so a new file gets its own.
_STORAGE_KEYS = (
    "general.architecture",
    "general.alignment",
    "general.file_type",
    "general.quantization_version",
    "split.",
    "quantize.",
)
_TYPES = {
    bool: _Type.BOOL,
    int: _Type.UINT32,
    float: _Type.FLOAT32,
    str: _Type.STRING,
    list: _Type.ARRAY,
}
_SAMPLING = {
    "temperature": ("temp", _Type.FLOAT32),
    "top_k": ("top_k", _Type.INT32),
    "top_p": ("top_p", _Type.FLOAT32),
    "min_p": ("min_p", _Type.FLOAT32),
    "repetition_penalty": ("penalty_repeat", _Type.FLOAT32),
}


def copy_metadata(writer: gguf.GGUFWriter, checkpoint: GgufCheckpoint) -> None:
    header = checkpoint.headers[0]
    for key, value in header.metadata.items():
        if key.startswith(_STORAGE_KEYS):
            continue
        item_type = _item_type(checkpoint, key, value)
        if item_type is None or len(value):  # the writer takes no empty array, which says nothing
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, plain, _Type(header.value_types[key]), item_type)


def _item_type(checkpoint: GgufCheckpoint, key: str, value: Any) -> gguf.GGUFValueType | None:
    if isinstance(value, np.ndarray):
        return gguf.GGUFValueType[value.dtype.name.upper()]
    if not isinstance(value, list):
        return None
    if value and not isinstance(value[0], str):
        raise UnsupportedModel(
            f"{checkpoint.name}: key {key!r} nests arrays, which llama.cpp does not read"
        )
    return _Type.STRING


def translate_metadata(
    writer: gguf.GGUFWriter, checkpoint: FolderCheckpoint, reading: Reading
) -> None:
    settings = reading.settings
    export_pooling(checkpoint, reading)
    if settings.inexpressible:
        raise UnsupportedModel(
            f"{checkpoint.name} cannot be written as GGUF, "
            f"which has no way to describe {settings.inexpressible[0]}"
        )
    for key, value in settings.exported.items():
        writer.add_key_value(f"{writer.arch}.{key}", value, _TYPES[type(value)])
        if key in settings.ours_alone:
            logging.getLogger(__name__).warning(
                "llama.cpp ignores %s.%s, so it will not run this file as dunnock does",
                writer.arch,
                key,
            )
    if "token_types.weight" in reading.weights.exported or writer.arch == "bert":
        writer.add_token_type_count(reading.network.token_types)
    defaults = read_defaults(checkpoint)
    for name, (key, value_type) in _SAMPLING.items():
        if (value := getattr(defaults, name)) is not None:
            writer.add_key_value(f"general.sampling.{key}", value, value_type)
    write_vocabulary(writer, checkpoint, reading.network.vocabulary)
