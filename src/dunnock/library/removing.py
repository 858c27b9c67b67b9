"""Removing a model from the Hugging Face cache, through that library."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dunnock.errors import InvalidPath, InvalidRequest
from dunnock.formats import ollama_store
from dunnock.formats.gguf_file import shard_names
from dunnock.formats.hub_source import HubSource
from dunnock.library.finding import in_hub_cache, matching

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy


class Removal(NamedTuple):
    name: str
    size: int
    strategy: "DeleteCacheStrategy"

    def execute(self) -> None:
        self.strategy.execute()  # it logs what it may not delete, and goes on
        if any(path.exists() for path in (*self.strategy.repos, *self.strategy.blobs)):
            raise PermissionError(f"some files of {self.name} could not be removed")


def plan_removal(name: str) -> Removal:
    """Of one listed model, or of a whole repository. The others in its repository stay."""
    from huggingface_hub import scan_cache_dir

    entries = {entry.name: Path(entry.source) for entry in in_hub_cache()}
    source = HubSource.parse(found := matching(name, entries) or name)
    is_whole = source is not None and source == HubSource(source.repo) and source.cache.is_dir()
    if source is None or not (found in entries or is_whole):
        if ollama_store.find_manifest(name):
            raise InvalidRequest(
                f"{name} is Ollama's, and dunnock only reads that store: use `ollama rm`"
            )
        raise InvalidPath(f"the Hugging Face cache has no model {name}; `dunnock list` shows them")
    root, cache = source.cache, scan_cache_dir(source.cache.parent)
    others = [path for own, path in entries.items() if root in path.parents and own != found]
    if not others or found not in entries:
        files = (path for path in root.rglob("*") if path.is_file())
        size = sum({path.resolve(): path.stat().st_size for path in files}.values())
        return Removal(
            source.repo, size, replace(cache.delete_revisions(), repos=frozenset({root}))
        )
    revisions = [
        each for repo in cache.repos if repo.repo_path.samefile(root) for each in repo.revisions
    ]
    cached = {file.file_path: file for revision in revisions for file in revision.files}
    real = root.resolve()  # as the library spells its paths

    def files_of(path: Path) -> set[Path]:
        path = real / path.relative_to(root)
        if path.is_dir():
            return {own for own in cached if path in own.parents and own.suffix != ".gguf"}
        return {path.with_name(shard) for shard in shard_names(path.name)} & cached.keys()

    if not (own := files_of(entries[found])):
        raise InvalidRequest(
            f"the cache of {source.repo} is damaged: remove all of it by that name"
        )
    kept = {cached[path].blob_path for other in others for path in files_of(other)}
    sizes = {
        cached[p].blob_path: cached[p].size_on_disk for p in own if cached[p].blob_path not in kept
    }
    links = own | {path for path, file in cached.items() if file.blob_path in sizes}
    strategy = replace(cache.delete_revisions(), blobs=frozenset(links | sizes.keys()))
    return Removal(found, sum(sizes.values()), strategy)
