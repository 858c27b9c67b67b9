"""The models in the Hugging Face cache, in Ollama's store and in folders. No model is read."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dunnock.errors import InvalidPath
from dunnock.formats import hub, ollama_store
from dunnock.formats.adapters import PEFT_CONFIG
from dunnock.formats.hub_files import gguf_models, type_in
from dunnock.formats.hub_source import HubSource
from dunnock.library.entries import ModelEntry

_DEEPEST = 3  # folders below a models folder; LM Studio uses two
_LONGEST_NAME = 1024
_GGUF_ENDING = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$", re.IGNORECASE)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack")


def found_models(folders: Sequence[Path]) -> dict[str, ModelEntry]:
    """By name. Of two with one name, a folder's wins, and then the Hub's."""
    in_folders = (each for folder in folders for each in _in_folder(folder.absolute(), "", 0))
    in_ollama = (
        ModelEntry(name, ollama_store.SCHEME + name, store="ollama")
        for name in ollama_store.manifests()
    )
    return without_twins([*in_folders, *in_hub_cache(), *in_ollama])


def without_twins(entries: Iterable[ModelEntry]) -> dict[str, ModelEntry]:
    """By name, less each that a client could not tell from an earlier one of another place."""
    found: dict[str, ModelEntry] = {}
    stores: dict[str, str] = {}
    for entry in entries:
        if stores.setdefault(_plain(entry.name), entry.store) == entry.store:
            found.setdefault(entry.name, entry)
    return found


def entry_named(name: str, entries: Mapping[str, ModelEntry]) -> ModelEntry | None:
    """A name may also be any other under which the Hub's cache has the same listed file."""
    if found := matching(name, entries):
        return entries[found]
    path = len(name) < _LONGEST_NAME and (source := HubSource.parse(name)) and hub.cached(source)
    return next((each for each in entries.values() if path and each.source == str(path)), None)


def check_folders(folders: Sequence[Path]) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise InvalidPath(f"--models-dir needs a folder, and {folder} is none")


def matching(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that a client means, which may write it as Ollama's clients do."""
    if name in names:
        return name
    plain = _plain(name)
    found = [each for each in names if _plain(each) == plain]
    if not found and "/" in plain:  # a repository that has one GGUF here needs no type
        found = [each for each in names if _plain(each).partition(":")[0] == plain]
        return found[0] if len(found) == 1 else None
    return next(iter(found), None)


def _plain(name: str) -> str:
    name = name.lower().removesuffix(":latest").removesuffix(".gguf")
    return re.sub(r"^(hf\.co|huggingface\.co|registry\.ollama\.ai/library)/", "", name)


def _in_folder(folder: Path, prefix: str, depth: int) -> Iterator[ModelEntry]:
    """Each is named by its path within the folder, with no .gguf unless that clashes."""
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:  # a file, or a folder that this user may not read
        return
    is_model = "config.json" in names and any(name.endswith(_WEIGHTS) for name in names)
    if is_model or PEFT_CONFIG in names:
        yield ModelEntry(prefix.rstrip("/") or folder.resolve().name, str(folder), store="folder")
    for name in gguf_models(names):
        stem = _GGUF_ENDING.sub("", name)
        yield ModelEntry(
            prefix + (name if stem in names else stem), str(folder / name), store="folder"
        )
    if depth < _DEEPEST and not is_model:
        for name in names:
            yield from _in_folder(folder / name, f"{prefix}{name}/", depth + 1)


def in_hub_cache() -> Iterator[ModelEntry]:
    """Each is named as `dunnock run` would take it. Its source is a path, so it loads offline.

    A file that was downloaded before its branch moved on keeps its name.
    """
    for folder in sorted(HubSource("any").cache.parent.glob("models--*")):
        with suppress(OSError, ValueError):  # it is being removed, or is another user's
            yield from _in_repository(folder.name.removeprefix("models--").replace("--", "/"))


def _in_repository(repo: str) -> list[ModelEntry]:
    root, commits = HubSource(repo).cache, {"main": hub.cached_commit(HubSource(repo))}
    for ref in sorted(path for path in (root / "refs").rglob("*") if path.is_file()):
        commit: str | None = ref.read_text(errors="replace").strip()
        commits.setdefault(ref.relative_to(root / "refs").as_posix(), commit)
    snapshots = sorted((root / "snapshots").iterdir(), key=os.path.getmtime, reverse=True)
    unnamed = {path.name: path.name for path in snapshots if path.name not in commits.values()}
    entries: list[ModelEntry] = []
    listed, seen = set[Path](), set[str | None]()
    for revision, commit in (commits | unnamed).items():
        if commit not in seen and commit in [path.name for path in snapshots]:
            seen.add(commit)
            for selector, path in _in_snapshot(repo, folder := root / "snapshots" / str(commit)):
                own = path.relative_to(folder)
                if revision not in unnamed or own not in listed:  # else it is an older copy
                    listed.update([own] if revision in ("main", commit) else ())
                    name = (
                        repo + selector + ("" if revision in ("main", commit) else f"@{revision}")
                    )
                    entries.append(ModelEntry(name, str(path), store="hub"))
    return entries


def _in_snapshot(repo: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """Each model, and what follows the repository in its name."""
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    if any(name.endswith(_WEIGHTS) for name in files):
        yield "", folder
    for name in gguf_models(files):
        kind = type_in(name)
        is_enough = kind and hub.cached(HubSource(repo, folder.name, kind)) == folder / name
        yield f":{kind if is_enough else name}", folder / name
