"""What can be said of a model without loading or downloading it.

Reading a large vocabulary takes most of a second, so each description is kept in the user's cache
folder, for as long as the model's files and dunnock's source stay the same.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from dunnock.core.fingerprint import source_digest
from dunnock.core.model import ModelConfig
from dunnock.core.paged import read_network
from dunnock.core.vision import usable_tower
from dunnock.errors import DunnockError
from dunnock.formats import hub
from dunnock.formats.adapters import AdapterFiles, has_peft_adapter
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint, ollama_model, open_source
from dunnock.formats.gguf_file import shard_names
from dunnock.formats.hub_source import HubSource
from dunnock.formats.mmproj import find_mmproj
from dunnock.library.entries import SAMPLING_KEYS, ModelEntry
from dunnock.models.adapters.reading import read_modules
from dunnock.models.summary import storage_type
from dunnock.sampling.params import read_defaults
from dunnock.text.chat.template import read_chat_template
from dunnock.text.infilling import can_fill_in
from dunnock.writing import cache_folder, keep_in_cache

OWN_BACKENDS = ("cpu", "reference", "torch")


@dataclass(frozen=True, kw_only=True)
class Description:
    """What is not known is empty."""

    problem: str = ""  # why it cannot run
    size: int = 0  # of its files; 0 if it is yet to be downloaded
    modified: float = 0
    digest: str = ""  # changes with its files
    format: str = ""
    family: str = ""
    type: str = ""  # such as Q4_K_M
    parameters: int = 0
    width: int = 0
    max_model_len: int = 0
    tasks: list[str] = field(default_factory=list)
    fills_in: bool = False
    sees: bool = False  # it has a vision tower on this machine
    template: str = ""
    system: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)
    base: str | None = None  # the source that an adapter names as its base; None for other models


def describe(entry: ModelEntry) -> Description:
    """The model as the entry's options make it. Whatever is wrong with it becomes its `problem`."""
    own, options = _of_any_source(entry.source), entry.options
    if entry.parent or own.base is not None:
        own = _on_its_base(entry, own)
    elif options.get("backend", "cpu") not in OWN_BACKENDS and own.format == "gguf":
        own = replace(own, problem="")  # only that backend can tell
    return replace(
        own,
        problem=entry.without_paths(own.problem),
        max_model_len=min(own.max_model_len, options.get("max_model_len") or own.max_model_len),
        sees=own.sees or "mmproj" in options,
        template=options.get("chat_template") or own.template,
        system=options.get("system", own.system),
        sampling=own.sampling | entry.sampling,
    )


def _on_its_base(entry: ModelEntry, own: Description) -> Description:
    """An adapter has its own files, and does what its base does."""
    if entry.parent:
        base = describe(entry.parent)
    elif not own.base:
        how = "give it to its base with --adapter, or as adapters in the base's table"
        base = Description(problem=f"it is an adapter that does not name its base: {how}")
    elif not (base := _of_any_source(own.base)).size and entry.store:  # no request downloads one
        base = Description(problem=f"its base, {own.base}, is not on this machine")
    files = {key: getattr(own, key) for key in ("size", "modified", "digest", "format", "base")}
    return replace(base, problem=own.problem or base.problem, **files)


def _of_any_source(source: str) -> Description:
    try:
        return _of_source(source)
    except (DunnockError, OSError) as error:
        return Description(problem=str(error))


def _of_source(source: str) -> Description:
    path: Path | None = Path(os.path.expanduser(source))  # noqa: PTH111 (it never raises)
    if ollama := ollama_model(source):
        path = ollama.weights
    elif not os.path.lexists(str(path)) and (remote := HubSource.parse(source)):
        path = hub.cached(remote)
        source = str(path)
    if path is None:
        return Description()
    files = [path.with_name(name) for name in shard_names(path.name)]
    if path.is_dir():
        is_flat = (path / "config.json").exists() or has_peft_adapter(path)
        files = sorted(path.glob("*" if is_flat else "**/*"))
    elif mmproj := find_mmproj(source, path):
        files.append(mmproj)
    stats = {str(file): file.stat() for file in files if file.is_file()}
    stamp = [(name, status.st_size, status.st_mtime_ns) for name, status in stats.items()]
    digest = hashlib.sha256(repr((source, stamp, ollama)).encode()).hexdigest()
    try:
        own = _remembered(source, digest)
    except DunnockError as error:
        own = Description(problem=str(error))
    return replace(
        own,
        size=sum(status.st_size for status in stats.values()),
        modified=max((status.st_mtime for status in stats.values()), default=0),
        digest=digest,
    )


@lru_cache(1024)
def _remembered(source: str, digest: str) -> Description:
    name, version = hashlib.sha256(os.fsencode(source)).hexdigest(), digest + source_digest().hex()
    path = cache_folder() / "descriptions" / f"{name[:32]}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        return Description(**json.loads(path.read_bytes())[version])
    checkpoint = open_source(source)  # a file that cannot be read now may be readable later
    if isinstance(checkpoint, AdapterFiles):  # quick to read, and its base may come and go
        return _read_adapter(checkpoint)
    try:
        description = _read(checkpoint)
    finally:
        for file in checkpoint.files:
            file.close()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds system prompts
    keep_in_cache(path, json.dumps({version: asdict(description)}).encode())
    return description


def _read_adapter(adapter: AdapterFiles) -> Description:
    stored = Description(format="gguf" if adapter.is_gguf else "safetensors", base=adapter.base)
    try:
        read_modules(adapter)
    except DunnockError as error:
        return replace(stored, problem=str(error))
    finally:
        adapter.close()
    return stored


def _read(checkpoint: Checkpoint) -> Description:
    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    stored = Description(
        format="gguf" if is_gguf else "safetensors",
        type=storage_type(checkpoint),
        parameters=sum(tensor.rows * tensor.columns for tensor in checkpoint.tensors.values()),
    )
    try:
        network, tokenizer, recipe = read_network(checkpoint, ModelConfig())
        template, defaults = read_chat_template(checkpoint, tokenizer), read_defaults(checkpoint)
    except DunnockError as error:
        return replace(stored, problem=str(error))
    systems = (each.get("content") for each in template.opening if each.get("role") == "system")
    sampling = {key: getattr(defaults, key) for key in SAMPLING_KEYS}
    return replace(
        stored,
        family=network.family,
        width=network.width,
        max_model_len=min(network.max_length, recipe.max_length or network.max_length),
        tasks=list(recipe.tasks),
        fills_in=can_fill_in(tokenizer),
        sees=usable_tower(checkpoint, network, ModelConfig()) is not None,
        template=template.source(has_tools=False),
        system=str(next(systems, "")),
        sampling={key: value for key, value in sampling.items() if value not in (None, ())},
    )
