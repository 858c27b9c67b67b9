"""A LoRA adapter's files: the folder that PEFT saves, or the GGUF that llama.cpp makes of that."""

import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dunnock.errors import BadModel, InvalidPath, UnsupportedModel
from dunnock.formats import gguf_file, safetensors_file
from dunnock.formats.files import File, parse_json, read_text
from dunnock.formats.gguf_header import Header
from dunnock.formats.tensor import Tensor

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_PICKLE = "adapter_model.bin"
HOW_TO_RESAVE = "Have PEFT load it, and save it again with save_pretrained(FOLDER)"
# The key and value as a GGUF stores them, among its first few: a string of seven bytes.
_GGUF_TYPE, _GGUF_START = b"general.type" + struct.pack("<IQ", 8, 7) + b"adapter", 4096


@dataclass(frozen=True, eq=False)
class AdapterFiles:
    name: str  # the source as it was given, for messages
    path: Path  # a folder, or a GGUF file
    settings: Mapping[str, Any] = field(repr=False)  # PEFT's config, or the GGUF's metadata
    tensors: Mapping[str, Tensor] = field(repr=False)
    files: Sequence[File] = field(repr=False)
    is_gguf: bool

    @property
    def base(self) -> str:
        """The source of the model that it was trained on, or nothing if it does not say."""
        key = "general.base_model.0.repo_url" if self.is_gguf else "base_model_name_or_path"
        if not isinstance(name := self.settings.get(key), str) or not name:
            return ""
        name = name.removeprefix("https://huggingface.co/")
        for path in (Path(name), self.path.parent / name):  # it may have been saved beside its base
            if os.path.lexists(path):
                return str(path.absolute())
        revision = self.settings.get("revision")
        return f"{name}@{revision}" if isinstance(revision, str) and revision else name

    def close(self) -> None:
        for file in self.files:
            file.close()


def has_peft_adapter(folder: Path) -> bool:
    return os.path.lexists(folder / PEFT_CONFIG)


def is_adapter(path: Path) -> bool:
    """Whether it is an adapter with no base beside it. Of a GGUF, this reads only the start."""
    if path.is_dir():
        weights = safetensors_file.SINGLE, safetensors_file.INDEX
        return has_peft_adapter(path) and not any((path / name).exists() for name in weights)
    file = File(path)
    try:
        return _GGUF_TYPE in file.read(0, min(file.size, _GGUF_START)).tobytes()
    finally:
        file.close()


def is_gguf_adapter(header: Header) -> bool:
    return str(header.metadata.get("general.type")) == "adapter"


def read_adapter(name: str, path: Path, *, weights: bool = True) -> AdapterFiles:
    """The adapter at `path`, which may also be one of the files in PEFT's folder."""
    if path.name in (PEFT_CONFIG, PEFT_WEIGHTS):
        path = path.parent
    if not path.is_dir():
        return gguf_adapter(name, gguf_file.read_headers(path))
    if not has_peft_adapter(path):
        raise InvalidPath(f"{name} is no adapter, as it has no {PEFT_CONFIG}")
    config = parse_json(read_text(path / PEFT_CONFIG), path / PEFT_CONFIG)
    if not weights:
        return AdapterFiles(name, path, config, {}, (), is_gguf=False)
    if not (path / PEFT_WEIGHTS).exists():
        if (pickled := path / PEFT_PICKLE).exists():
            raise UnsupportedModel(f"{pickled} is a pickle, which can run code. {HOW_TO_RESAVE}")
        raise BadModel(f"{name} has an {PEFT_CONFIG}, but no {PEFT_WEIGHTS}")
    file = File(path / PEFT_WEIGHTS)
    tensors = safetensors_file.read_file(file.path, lambda path: file)
    return AdapterFiles(name, path, config, tensors, [file], is_gguf=False)


def gguf_adapter(name: str, headers: Sequence[Header]) -> AdapterFiles:
    first, files = headers[0], [header.file for header in headers]
    if not is_gguf_adapter(first):
        raise InvalidPath(f"{name} is no adapter, as its general.type is not 'adapter'")
    tensors = gguf_file.read_tensors(headers)
    return AdapterFiles(name, first.file.path, first.metadata, tensors, files, is_gguf=True)
