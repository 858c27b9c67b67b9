"""A model's files, opened: its settings, and tensors that are read on demand."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dunnock.errors import BadModel, InvalidPath, ModelLoaderError, UnsupportedModel
from dunnock.formats import gguf_file, hub, ollama_store, safetensors_file
from dunnock.formats.adapters import (
    PEFT_CONFIG,
    AdapterFiles,
    gguf_adapter,
    has_peft_adapter,
    is_adapter,
    is_gguf_adapter,
    read_adapter,
)
from dunnock.formats.files import File, Opener, parse_json, read_text
from dunnock.formats.gguf_header import TEMPLATE, Header
from dunnock.formats.hub_source import HubSource
from dunnock.formats.ollama_layouts import in_usual_layout
from dunnock.formats.ollama_store import OllamaModel
from dunnock.formats.ollama_templates import fitting_template
from dunnock.formats.tensor import Tensor

_SAMPLED_ROWS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class _Adapted:
    # If the source is an adapter, the checkpoint is that of its base, and this must be applied.
    adapter: AdapterFiles | None = field(default=None, repr=False)
    # How a merged adapter changes tensors as they are taken, by GGUF's names.
    changes: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class GgufCheckpoint(_Adapted):
    name: str  # the source as it was given, for messages
    tensors: Mapping[str, Tensor] = field(repr=False)
    headers: tuple[Header, ...] = field(repr=False)  # one for each shard
    ollama: OllamaModel | None = field(default=None, repr=False)  # if it is from Ollama's store

    @property
    def files(self) -> Sequence[File]:
        return [header.file for header in self.headers]

    @property
    def path(self) -> Path:
        return self.headers[0].file.path

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Arrays of strings are lists, and arrays of numbers are NumPy arrays."""
        return self.headers[0].metadata

    def identity(self) -> str:
        """A fingerprint of the settings and weights. Moving or copying the files keeps it."""
        return _fingerprint(b"".join(header.digest for header in self.headers), self.tensors)


@dataclass(frozen=True, eq=False)
class FolderCheckpoint(_Adapted):
    name: str  # the source as it was given, for messages
    tensors: Mapping[str, Tensor] = field(repr=False)
    folder: Path
    files: Sequence[File] = field(default=(), repr=False, kw_only=True)  # the safetensors files

    @property
    def path(self) -> Path:
        return self.folder

    def place(self, name: str) -> Path:
        """An adapter's own tokenizer, template and pooling take the place of its base's."""
        if self.adapter and name != "config.json" and os.path.lexists(self.adapter.path / name):
            return self.adapter.path / name
        return self.folder / name

    def text(self, name: str) -> str | None:
        """The text of a file in the folder, or None if there is no such file."""
        if not safetensors_file.stays_inside(name):
            raise BadModel(f"{self.name} names the file {name!r}, which is outside its folder")
        path = self.place(name)
        return read_text(path) if os.path.lexists(path) else None

    def json(self, name: str) -> dict[str, Any] | None:
        """The object in a JSON file in the folder, or None if there is no such file."""
        text = self.text(name)
        return None if text is None else parse_json(text, self.place(name))

    def identity(self) -> str:
        """A fingerprint of the settings and weights. Moving or copying the files keeps it."""
        settings = json.dumps(self.json("config.json"), sort_keys=True)
        return _fingerprint(settings.encode(), self.tensors)


Checkpoint = GgufCheckpoint | FolderCheckpoint
# Raises if a model cannot be used. It runs before a download, on tensors with their true names and
# shapes but stand-in values.
Preflight = Callable[[Checkpoint], object]


def open_checkpoint(
    source: str | os.PathLike[str], *, weights: bool = True, preflight: Preflight | None = None
) -> Checkpoint:
    """Open any model source. Without `weights`, `tensors` is empty and no safetensors are read.

    For an adapter, this is its base, with the adapter as `adapter`.
    """
    opened = open_source(os.fspath(source), weights, preflight)
    if not isinstance(opened, AdapterFiles):
        return opened
    how = f"load the base, and add --adapter NAME={opened.name} (adapters= in Python)"
    if not opened.base:
        raise InvalidPath(f"{opened.name} is an adapter that does not name its base: {how}")
    try:
        base = open_source(opened.base, weights, preflight)
    except InvalidPath as error:
        raise InvalidPath(f"{opened.name} needs its base, but {error}. Or {how}") from None
    if isinstance(base, AdapterFiles) or base.adapter:
        raise UnsupportedModel(f"{opened.name} names a base that has an adapter too: {opened.base}")
    return replace(base, adapter=opened)


def open_adapter(source: str | os.PathLike[str]) -> AdapterFiles:
    """Open an adapter, and nothing of its base."""
    name = os.fspath(source)
    is_local = os.path.lexists(os.path.expanduser(name))  # noqa: PTH111
    try:
        if not is_local and (remote := HubSource.parse(name)):
            remote = replace(remote, selector=remote.selector or PEFT_CONFIG)
            return read_adapter(name, download(remote, name, refresh=False, preflight=None))
        return read_adapter(name, locate(name))
    except OSError as error:
        raise ModelLoaderError(f"cannot read {name}: {error}") from error


def open_source(
    name: str, weights: bool = True, preflight: Preflight | None = None
) -> Checkpoint | AdapterFiles:
    """Like `open_checkpoint`, but it does not go on from an adapter to its base."""
    files: list[File] = []

    def opener(path: Path) -> File:
        files.append(File(path))
        return files[-1]

    try:
        path = locate(name, weights=weights, preflight=preflight)
        if path.is_dir():
            adapter = read_adapter(name, path, weights=weights) if has_peft_adapter(path) else None
            if adapter and is_adapter(path):
                return adapter
            tensors = safetensors_file.read_folder(path, opener) if weights else {}
            return FolderCheckpoint(name, tensors, path, files=files, adapter=adapter)
        headers = tuple(gguf_file.read_headers(path, first_only=not weights))
    except OSError as error:  # without permission for a folder, even looking for a file fails
        raise ModelLoaderError(f"cannot read {name}: {error}") from error
    if is_gguf_adapter(headers[0]):
        return gguf_adapter(name, headers)
    tensors = gguf_file.read_tensors(headers) if weights else {}
    return gguf_checkpoint(name, in_usual_layout(headers[0].metadata, tensors), headers)


def gguf_checkpoint(
    name: str, tensors: Mapping[str, Tensor], headers: tuple[Header, ...]
) -> GgufCheckpoint:
    """The checkpoint, with what Ollama's store keeps beside the file if `name` is one of its."""
    ollama, metadata = ollama_model(name), headers[0].metadata
    if ollama:
        tokens, own = metadata.get("tokenizer.ggml.tokens"), str(metadata.get(TEMPLATE) or "")
        if source := fitting_template(ollama.template, tokens if type(tokens) is list else (), own):
            metadata[TEMPLATE] = source
    try:
        adapter = read_adapter(name, ollama.adapter) if ollama and ollama.adapter else None
    except (BadModel, InvalidPath) as error:  # Ollama once kept them in an older format
        raise UnsupportedModel(f"{name} has a LoRA adapter that cannot be read: {error}") from None
    return GgufCheckpoint(name, tensors, headers, ollama, adapter=adapter)


def locate(
    source: str, *, weights: bool = True, refresh: bool = False, preflight: Preflight | None = None
) -> Path:
    """The source's file or folder on this machine, downloaded if `preflight` passes it."""
    # Unlike Path's, these two functions do not raise for a name that is invalid as a path.
    path = os.path.expanduser(source)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return Path(path).absolute()
    if ollama := ollama_model(source):
        return ollama.weights
    if remote := HubSource.parse(source):
        return download(remote, source, weights=weights, refresh=refresh, preflight=preflight)
    raise InvalidPath(f"{source!r} is not a file, a folder or a Hub id such as org/repo")


def download(
    remote: HubSource,
    name: str,
    *,
    weights: bool = True,
    refresh: bool,
    preflight: Preflight | None,
) -> Path:
    inspect = partial(_inspect, name, preflight) if preflight else None
    return hub.fetch(remote, weights=weights, refresh=refresh, inspect=inspect)


def ollama_model(source: str) -> OllamaModel | None:
    """A plain name counts as Ollama's only if it is no path, and the Hub's cache lacks it."""
    name = source.removeprefix(ollama_store.SCHEME)
    manifest = ollama_store.find_manifest(name)
    if name == source:
        remote = HubSource.parse(source)
        if not manifest or os.path.lexists(source) or (remote and hub.cached(remote)):
            return None
    if not manifest:
        raise InvalidPath(f"Ollama's store has no model {name}; `dunnock list` shows what it has")
    return ollama_store.read_manifest(manifest, name)


def _inspect(name: str, preflight: Preflight, path: Path, opener: Opener | None) -> None:
    if opener is None:
        with suppress(BadModel):  # it has no weights yet
            preflight(FolderCheckpoint(name, {}, path))
    elif not path.is_dir():
        headers = tuple(gguf_file.read_headers(path, opener))
        if not is_gguf_adapter(headers[0]):
            usual = in_usual_layout(headers[0].metadata, gguf_file.read_tensors(headers))
            preflight(GgufCheckpoint(name, usual, headers))
    elif (path / safetensors_file.INDEX).exists():
        preflight(FolderCheckpoint(name, safetensors_file.read_shards(path, opener), path))
    elif not has_peft_adapter(path):
        tensors = safetensors_file.read_file(path / safetensors_file.SINGLE, opener)
        preflight(FolderCheckpoint(name, tensors, path))


def _fingerprint(settings: bytes, tensors: Mapping[str, Tensor]) -> str:
    """Stored context dumps carry this, so what goes into it must never change."""
    digest = hashlib.sha256(settings)
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.kind, tensor.shape]).encode())
        if tensor.nbytes:
            last = tensor.rows - 1
            for row in sorted({last * i // (_SAMPLED_ROWS - 1) for i in range(_SAMPLED_ROWS)}):
                digest.update(tensor.read(row, row + 1).data)
    return digest.hexdigest()
