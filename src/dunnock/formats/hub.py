"""Models on the Hugging Face Hub, kept in its standard cache.

The cache alone cannot tell a file that a repository lacks from one whose download never began. So
each commit's list of files is kept beside its snapshot, and a model counts as cached when all that
it needs from that list is there.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from shutil import rmtree
from typing import Any

from dunnock.errors import BadModel, InvalidPath, ModelLoaderError
from dunnock.formats.adapters import PEFT_CONFIG
from dunnock.formats.files import File, Opener
from dunnock.formats.gguf_file import shard_names
from dunnock.formats.hub_files import (
    adapter_files,
    choose_gguf,
    folder_files,
    is_pickled,
    is_setting,
)
from dunnock.formats.hub_preview import NoPreview, RemoteFile
from dunnock.formats.hub_source import HubSource
from dunnock.formats.safetensors_file import INDEX, stays_inside
from dunnock.writing import keep_in_cache

_log = logging.getLogger(__name__)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 15
_CONVERTER = "SFconvertbot"  # the Hub's own account, which adds safetensors in pull requests

# May refuse a model before its weights are downloaded. It gets the model's path, and a way to open
# the weights on the Hub. A folder is shown once before that, with no opener and only its config.
Inspect = Callable[[Path, Opener | None], None]

# A class like tqdm's, through which downloads report. By default, the Hub's library draws its own.
progress_bars: ContextVar[Any] = ContextVar("progress_bars", default=None)


@dataclass(frozen=True)
class _Snapshot:
    source: HubSource
    commit: str
    files: frozenset[str]  # all of the repository's, downloaded or not
    weights: bool
    is_converted: bool = False  # it is a pull request that adds safetensors to the revision

    @property
    def folder(self) -> Path:
        return self.source.cache / "snapshots" / self.commit

    def target(self) -> Path:
        name = choose_gguf(self.source.repo, self.files, self.source.selector)
        return self.folder / name if name else self.folder

    def missing(self) -> list[str]:
        if name := choose_gguf(self.source.repo, self.files, self.source.selector):
            needed = shard_names(name) if self.weights else [name]
        elif self.source.selector == PEFT_CONFIG:
            needed = adapter_files(self.source.repo, self.files)
        else:
            needed = folder_files(self.source.repo, self.files, self.folder, self.weights)
        return [name for name in needed if not (self.folder / name).exists()]

    def open_remote(self, path: Path) -> File:
        name = path.relative_to(self.folder).as_posix()
        if name not in self.files:
            raise InvalidPath(f"{self.source.repo} has no {name}")
        return RemoteFile(self.source.repo, self.commit, name)

    def has_model(self) -> bool:
        try:
            self.missing()
        except ModelLoaderError:
            return False
        return True

    def complete(self) -> bool:
        return self.has_model() and self.folder.is_dir() and not self.missing()


def fetch(
    source: HubSource,
    *,
    weights: bool = True,
    refresh: bool = False,
    inspect: Inspect | None = None,
) -> Path:
    """The model's folder or GGUF file. The Hub is asked if the cache lacks it, or to `refresh`."""
    if [path.name for path in source.cache.glob("*")] == [".dunnock"]:
        rmtree(source.cache, ignore_errors=True)  # 0.1.0 left this, and Hub tools call it corrupt
    local, listed = _cached(source, weights)
    if local and local.complete():
        if listed and not refresh:
            return local.target()
        try:  # without the list, another program filled the cache, and may have left files out
            snapshot = _list_remote(source, weights, None if refresh else local.commit)
        except ModelLoaderError as error:
            if refresh:
                _log.warning("keeping the cached copy: %s", error)
            return local.target()
    elif local and listed and not refresh and local.has_model():
        snapshot = local  # a download resumes at the commit where it began
    else:
        snapshot = _list_remote(source, weights)
    ref = source.cache / "refs" / source.revision
    if weights and is_pickled(snapshot.files):
        snapshot = _converted(snapshot) or snapshot
        if not snapshot.is_converted and local and local.complete():
            _log.warning("keeping the cached copy: the newest commit has no safetensors")
            return local.target()
    if snapshot.is_converted:
        ref = _conversion_ref(source)  # other programs must not take this commit for the branch's
    try:
        _download_missing(snapshot, inspect)
    finally:
        if snapshot.folder.is_dir():  # the Hub's tools call a cache with no snapshot corrupt
            listing = json.dumps(sorted(snapshot.files))
            keep_in_cache(_listing_path(source, snapshot.commit), listing.encode())
    # The ref is written last, so that an interrupted refresh leaves the older commit in use.
    if source.revision != snapshot.commit:
        keep_in_cache(ref, snapshot.commit.encode())
    if weights and not snapshot.is_converted:
        with suppress(OSError):
            _conversion_ref(source).unlink()
    return snapshot.target()


def cached(source: HubSource) -> Path | None:
    """The model's folder or GGUF file, if the cache has all of it. The Hub is never asked."""
    snapshot, _ = _cached(source, weights=True)
    return snapshot.target() if snapshot and snapshot.complete() else None


def fetch_more(source: HubSource, choose: Callable[[Collection[str]], Iterable[str]]) -> None:
    """Add some of the repository's other files to a model in the cache, from the same commit."""
    snapshot, listed = _cached(source, weights=True)
    if snapshot and not listed:
        with suppress(ModelLoaderError):  # offline, what another program has cached must do
            snapshot = _list_remote(source, True, snapshot.commit)
    for name in choose(snapshot.files) if snapshot else ():
        if snapshot and not (snapshot.folder / name).exists():
            _download(snapshot, name)


def cached_commit(source: HubSource) -> str | None:
    snapshot, _ = _cached(source, weights=True)
    return snapshot.commit if snapshot else None


def _download_missing(snapshot: _Snapshot, inspect: Inspect | None) -> None:
    """Download what is missing, with the largest files last."""
    is_folder = snapshot.target() == snapshot.folder
    needs_weights = any(not is_setting(name) or name == INDEX for name in snapshot.missing())
    if inspect and is_folder and needs_weights and "config.json" in snapshot.files:
        if "config.json" in snapshot.missing():
            _download(snapshot, "config.json")
        inspect(snapshot.folder, None)
    for name in snapshot.missing():
        if is_setting(name):
            _download(snapshot, name)
    if inspect and snapshot.missing():
        with suppress(NoPreview):
            inspect(snapshot.target(), snapshot.open_remote)
    for name in snapshot.missing():  # by now the index has named its shards
        _download(snapshot, name)


def _listing_path(source: HubSource, commit: str) -> Path:
    return source.cache / ".dunnock" / f"{commit}.files-v1.json"


def _conversion_ref(source: HubSource) -> Path:
    """The file that names the commit which adds safetensors to a revision that has none."""
    return source.cache / ".dunnock" / "converted" / source.revision


def _cached(source: HubSource, weights: bool) -> tuple[_Snapshot | None, bool]:
    """The cache's snapshot of the revision, and whether its list of files is the Hub's own."""
    commit, is_converted = source.revision, False
    with suppress(OSError, ValueError):
        commit = (source.cache / "refs" / source.revision).read_text().strip()
    with suppress(OSError, ValueError):
        commit, is_converted = _conversion_ref(source).read_text(), True
    if not _COMMIT.fullmatch(commit):
        return None, False
    with suppress(OSError, ValueError, TypeError):
        files = frozenset(map(str, json.loads(_listing_path(source, commit).read_text())))
        return _Snapshot(source, commit, files, weights, is_converted), True
    folder = source.cache / "snapshots" / commit
    files = frozenset(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return _Snapshot(source, commit, files, weights, is_converted), False


def _list_remote(source: HubSource, weights: bool, commit: str | None = None) -> _Snapshot:
    from huggingface_hub import HfApi, errors

    repo = source.repo
    try:
        info = HfApi().model_info(
            repo, revision=commit or source.revision, timeout=_TIMEOUT_SECONDS
        )
    except errors.RevisionNotFoundError as error:
        raise InvalidPath(f"{repo} has no revision {source.revision!r}") from error
    except Exception as error:  # the HTTP library under the client differs between its releases
        raise InvalidPath(f"{repo} is no file or folder here, and {_cause(error)}") from error
    if not _COMMIT.fullmatch(str(info.sha)):
        raise ModelLoaderError(f"the Hub named no commit for {repo}")
    names = (sibling.rfilename for sibling in info.siblings or ())
    return _Snapshot(source, str(info.sha), frozenset(filter(stays_inside, names)), weights)


def _converted(snapshot: _Snapshot) -> _Snapshot | None:
    """The converter's pull request on top of this commit, which transformers would use too."""
    from huggingface_hub import HfApi

    repo, api = snapshot.source.repo, HfApi()
    with suppress(Exception):  # the refusal that follows says what else to do
        requests = api.get_repo_discussions(repo, author=_CONVERTER, discussion_status="open")
        for request in requests:
            if request.author == _CONVERTER and request.git_reference:  # anyone can open one
                own, parent, *_ = api.list_repo_commits(repo, revision=request.git_reference)
                if parent.commit_id == snapshot.commit:
                    return replace(
                        _list_remote(snapshot.source, True, own.commit_id), is_converted=True
                    )
    return None


def _download(snapshot: _Snapshot, name: str) -> None:
    from huggingface_hub import hf_hub_download

    repo = snapshot.source.repo
    if name not in snapshot.files:
        raise BadModel(f"the shard {name} is missing from {repo}")
    try:
        hf_hub_download(repo, name, revision=snapshot.commit, tqdm_class=progress_bars.get())
    except Exception as error:
        raise ModelLoaderError(f"{repo} needs {name}, but {_cause(error)}") from error


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated: accept its terms on the Hub, then set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "the Hub does not serve it (a private repository needs HF_TOKEN)"
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"it could not be fetched from the Hub: {detail}"
