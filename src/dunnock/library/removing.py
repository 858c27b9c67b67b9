"""Removing a model from the Hugging Face cache, through that library."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dunnock.errors import InvalidPath, InvalidRequest
from dunnock.formats import ollama_store
from dunnock.formats.gguf_file import shard_names
from dunnock.formats.hub_source import HubSource
from dunnock.library.finding import entry_named, in_hub_cache

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy

_SMALL_FILES = ("", ".json", ".jinja", ".md", ".txt")  # by their endings


class Removal(NamedTuple):
    name: str
    source: HubSource
    path: Path | None  # of one listed model; None stands for the whole repository

    def size(self) -> int:
        return self._strategy().expected_freed_size

    def execute(self) -> int:
        """Returns the bytes that it has freed."""
        strategy = self._strategy()
        strategy.execute()  # it logs what it may not delete, and goes on
        if any(path.exists() for path in (*strategy.repos, *strategy.blobs)):
            raise PermissionError(f"some files of {self.name} could not be removed")
        return strategy.expected_freed_size

    def _strategy(self) -> "DeleteCacheStrategy":
        """The library's own plans go by commit, which two repositories may share."""
        from huggingface_hub import scan_cache_dir

        root, cache = self.source.cache, scan_cache_dir(self.source.cache.parent)
        files = [path for path in root.glob("snapshots/**/*") if not path.is_dir()]
        others = [Path(each.source) for each in in_hub_cache()]
        others = [path for path in others if root in path.parents and path != self.path]
        kept = {file for other in others for file in _files_of(other, files)}
        own = set(files) if self.path is None else _with_older_copies(self.path, files) - kept
        if self.path is None or not (kept or any(map(_is_of_use, set(files) - own))):
            stored = (path for path in root.rglob("*") if path.is_file())
            size = sum({path.resolve(): path.stat().st_size for path in stored}.values())
            whole = frozenset({root} if root.exists() else ())
            return replace(cache.delete_revisions(), repos=whole, expected_freed_size=size)
        blobs = set(map(_blob, own)) - set(map(_blob, set(files) - own))
        size = sum(blob.stat().st_size for blob in blobs if blob.exists())
        return replace(
            cache.delete_revisions(), blobs=frozenset(own | blobs), expected_freed_size=size
        )


def plan_removal(name: str) -> Removal:
    """Of one listed model, or of a whole repository. The others in its repository stay."""
    entries, source = {entry.name: entry for entry in in_hub_cache()}, HubSource.parse(name)
    if name not in entries and ollama_store.find_manifest(name):
        raise InvalidRequest(f"{name} is Ollama's, whose store dunnock only reads: use `ollama rm`")
    if source and source == HubSource(name) and name not in entries and source.cache.is_dir():
        return Removal(name, source, None)
    entry = entry_named(name, entries)
    if entry is None or (source := HubSource.parse(entry.name)) is None:
        raise InvalidPath(f"the Hugging Face cache has no model {name}; `dunnock list` shows them")
    return Removal(entry.name, source, Path(entry.source))


def _files_of(model: Path, files: list[Path]) -> set[Path]:
    if model.name.lower().endswith(".gguf"):
        return set(map(model.with_name, shard_names(model.name))).intersection(files)
    return {file for file in files if model in file.parents and file.suffix.lower() != ".gguf"}


def _with_older_copies(model: Path, files: list[Path]) -> set[Path]:
    snapshots = next(folder for folder in model.parents if folder.name == "snapshots")
    _, *inner = model.relative_to(snapshots).parts
    return {
        file for each in snapshots.glob("*") for file in _files_of(each.joinpath(*inner), files)
    }


def _is_of_use(file: Path) -> bool:
    """Whether a file is worth keeping when its repository's last listed model goes."""
    return file.suffix.lower() not in _SMALL_FILES and "mmproj" not in file.name.lower()


def _blob(file: Path) -> Path:
    """The repository's own blob, which may in turn link to a store that others share."""
    if not file.is_symlink():
        return file
    blobs = next(folder for folder in file.parents if folder.name == "snapshots").with_name("blobs")
    return blobs / file.readlink().name
