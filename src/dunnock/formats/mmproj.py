"""Finding the mmproj file that holds the vision tower of a GGUF model."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from dunnock.formats import hub
from dunnock.formats.checkpoint import Checkpoint, ollama_model
from dunnock.formats.hub_files import gguf_models, type_in
from dunnock.formats.hub_source import HubSource

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TYPES = ("Q8_0", "BF16", "F16", "F32")  # the fastest first, where none has the type of the model
_NO_NAME = re.compile(r"-[0-9]{5}-of-[0-9]{5}|\.gguf$|mmproj|model|vision|[\W_]")


def find_mmproj(source: str, path: Path) -> Path | None:
    """The one on this machine for the model `source`, whose GGUF is at `path`."""
    if ollama := ollama_model(source):
        return ollama.projector
    return _beside(path)


def may_hold_tower(checkpoint: Checkpoint) -> bool:
    """A folder may, and so do the GGUFs that Ollama builds."""
    return checkpoint.path.is_dir() or any(name.startswith("v.") for name in checkpoint.tensors)


def fetch_for_images(source: HubSource | None, path: Path) -> None:
    """Download what only images need, for the model from the Hub that is at `path`."""
    if source is None:
        return
    if path.is_dir():
        hub.fetch_more(source, lambda files: [each for each in _PROCESSOR_FILES if each in files])
    elif not _beside(path):
        hub.fetch_more(source, lambda files: filter(None, [choose_mmproj(path.name, files)]))


def on_hub(source: str) -> HubSource | None:
    return None if os.path.lexists(source) or ollama_model(source) else HubSource.parse(source)


def _beside(path: Path) -> Path | None:
    # A large repository has a folder for each type, and its mmproj above them.
    for folder in path.parents[: 2 if type_in(f"{path.parent.name}/") else 1]:
        with suppress(OSError):
            if name := choose_mmproj(path.name, [each.name for each in folder.iterdir()]):
                return folder / name
    return None


def choose_mmproj(model: str, files: Collection[str]) -> str | None:
    """One that is named after the model, or else after none. Any will do beside a single model."""
    own, models = _plain(model), {_plain(name) for name in gguf_models(files)}

    def distance(name: str) -> int:
        other = _plain(name)
        if other and (other in own or (own and own in other)):
            return 0 if other == own else 1 if other not in models else 4
        return 2 if not other else 3 if len(models) <= 1 else 4

    def rank(name: str) -> tuple[int, int, str]:
        kinds = [type_in(model).upper(), *_TYPES, type_in(name).upper()]
        return distance(name), kinds.index(kinds[-1]), name

    found = [name for name in files if "mmproj" in name.lower() and name.lower().endswith(".gguf")]
    return min((name for name in found if distance(name) < 4), key=rank, default=None)


def _plain(name: str) -> str:
    """What a file's name says of its model."""
    name = PurePosixPath(name).name
    return _NO_NAME.sub("", name.replace(type_in(name), "").lower())
