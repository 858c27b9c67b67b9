"""The models in Ollama's store, which is only ever read.

`manifests/HOST/OWNER/MODEL/TAG` is a JSON file that lists a model's layers by their digests, and
`blobs/` has a file for each: the GGUF, and perhaps a template, a system prompt and parameters.
"""

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dunnock.errors import BadModel, InvalidPath, UnsupportedModel
from dunnock.formats.files import parse_json, read_text

SCHEME = "ollama://"
_HOST, _OWNER = "registry.ollama.ai", "library"  # a name leaves these out
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_PART = re.compile(r"\w[\w.-]*")
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Linux's installer puts it


@dataclass(frozen=True, kw_only=True)
class OllamaModel:
    weights: Path
    projector: Path | None = None  # an mmproj file
    adapter: Path | None = None  # a LoRA, as a GGUF
    template: str = ""  # in Go's template language
    system: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)  # that start each conversation
    parameters: Mapping[str, Any] = field(default_factory=dict)


def manifests() -> dict[str, Path]:
    """Each model's manifest, under the name that `ollama list` shows."""
    found: dict[str, Path] = {}
    for store in _stores():
        with suppress(OSError):
            for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
                *owner, model, tag = path.parts[-4:]
                if owner[0] == _HOST:
                    owner = [] if owner[1] == _OWNER else owner[1:]
                found.setdefault(f"{'/'.join([*owner, model])}:{tag}", path)
    return found


def find_manifest(name: str) -> Path | None:
    """As in Ollama, letter case does not matter, and the tag is `latest` if none is given."""
    *owner, model, tag = name.replace(":", "/").split("/") if ":" in name else (name, "latest")
    parts = [*[_HOST, _OWNER][: 2 - len(owner)], *owner, model, tag]
    for store in _stores() if len(parts) == 4 and all(map(_PART.fullmatch, parts)) else ():
        if os.path.isfile(path := store.joinpath("manifests", *parts)):  # noqa: PTH113
            return path  # a listing asks for each model by its exact name, and needs no search
    name = name.lower().removeprefix(f"{_HOST}/").removeprefix(f"{_OWNER}/")
    wanted = name, f"{name}:latest"
    return next((path for own, path in manifests().items() if own.lower() in wanted), None)


def read_manifest(path: Path, name: str) -> OllamaModel:
    layers: dict[str, Path] = {}
    try:
        for layer in parse_json(read_text(path), path).get("layers") or ():
            if not (digest := _DIGEST.fullmatch(layer["digest"])):
                raise ValueError(f"{layer['digest']!r:.80} is not a digest")
            blob = path.parents[4] / "blobs" / f"sha256-{digest[1]}"
            if (kind := layer["mediaType"].removeprefix(_LAYER)) == "adapter" and kind in layers:
                raise UnsupportedModel(f"{name} has several LoRA adapters, and only one can run")
            layers[kind] = blob
        if "adapter" in layers and "model" not in layers:
            raise UnsupportedModel(f"{name} is a LoRA adapter with no base model")
        if "model" not in layers:
            where = "is not stored as GGUF" if layers else "runs in Ollama's cloud"
            raise UnsupportedModel(f"{name} {where}, so dunnock cannot run it")
        kinds = layers.keys() & {"prompt", "template", "system", "messages", "params"}
        if not all(layers[kind].is_file() for kind in (*kinds, "model")):
            raise InvalidPath(f"a part of {name} is missing from Ollama's store: pull it again")
        texts = {kind: read_text(layers[kind]) for kind in kinds}
        return OllamaModel(
            weights=layers["model"],
            projector=layers.get("projector"),
            adapter=layers.get("adapter"),
            template=texts.get("template", texts.get("prompt", "")),
            system=texts.get("system", ""),
            messages=list(map(dict, json.loads(texts.get("messages", "[]")) or ())),
            parameters=dict(json.loads(texts.get("params", "{}")) or ()),
        )
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise BadModel(f"Ollama's manifest of {name} is damaged: {error}") from None


def _stores() -> list[Path]:
    if own := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(own)]
    home = Path(os.path.expanduser("~/.ollama/models"))  # noqa: PTH111 (it never raises)
    return [home, _SERVICE_STORE] if sys.platform == "linux" else [home]
