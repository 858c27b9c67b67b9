"""Models on the Hugging Face Hub, kept in its standard cache.

The cache alone cannot tell a file that a repository lacks from one whose download never began. So
each commit's list of files is kept beside its snapshot, and a model counts as cached when all that
it needs from that list is there.
"""

import json
import logging
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dunnock.errors import BadModel, InvalidPath, ModelLoaderError
from dunnock.formats.gguf_file import shard_names
from dunnock.formats.hub_files import choose_gguf, folder_files
from dunnock.formats.safetensors_file import stays_inside

_SOURCE = re.compile(
    r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(@(?P<revision>[^:@]+))?(:(?P<selector>[^:@]+))?(@(?P<late_revision>[^:@]+))?",
    re.ASCII,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class HubSource:
    repo: str
    revision: str
    selector: str | None  # a GGUF file's name or type

    @staticmethod
    def parse(text: str) -> "HubSource | None":
        match = _SOURCE.fullmatch(text)
        if not match or (match["revision"] and match["late_revision"]):
            return None
        if text == match["repo"] and text.lower().endswith((".gguf", ".safetensors")):
            return None  # a mistyped path, such as models/small.gguf
        revision = match["revision"] or match["late_revision"] or "main"
        if not stays_inside(revision):
            return None
        return HubSource(match["repo"], revision, match["selector"])

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.repo.replace('/', '--')}"


@dataclass(frozen=True)
class _Snapshot:
    source: HubSource
    commit: str
    files: frozenset[str]  # all of the repository's, downloaded or not
    weights: bool

    @property
    def folder(self) -> Path:
        return self.source.cache / "snapshots" / self.commit

    def target(self) -> Path:
        name = choose_gguf(self.source.repo, self.files, self.source.selector)
        return self.folder / name if name else self.folder

    def missing(self) -> list[str]:
        if name := choose_gguf(self.source.repo, self.files, self.source.selector):
            needed = shard_names(name) if self.weights else [name]
        else:
            needed = folder_files(self.source.repo, self.files, self.folder, self.weights)
        return [name for name in needed if not (self.folder / name).exists()]

    def has_model(self) -> bool:
        try:
            self.missing()
        except ModelLoaderError:
            return False
        return True

    def complete(self) -> bool:
        return self.has_model() and self.folder.is_dir() and not self.missing()


def fetch(source: HubSource, *, weights: bool = True, refresh: bool = False) -> Path:
    """The model's folder or GGUF file. The Hub is asked if the cache lacks it, or to `refresh`."""
    cached, listed = _cached(source, weights)
    if cached and cached.complete():
        if listed and not refresh:
            return cached.target()
        try:  # without the list, another program filled the cache, and may have left files out
            snapshot = _list(source, weights, None if refresh else cached.commit)
        except ModelLoaderError as error:
            if refresh:
                logging.getLogger(__name__).warning("keeping the cached copy: %s", error)
            return cached.target()
    elif cached and listed and not refresh and cached.has_model():
        snapshot = cached  # a download goes on at the commit where it began
    else:
        snapshot = _list(source, weights)
    for _ in ("files", "the shards that their index lists"):
        for name in snapshot.missing():
            _download(snapshot, name)
    # Last of all, so that a refresh that breaks off leaves the older commit in use.
    if source.revision != snapshot.commit:
        _remember(source.cache / "refs" / source.revision, snapshot.commit)
    return snapshot.target()


def _listing(source: HubSource, commit: str) -> Path:
    return source.cache / ".dunnock" / f"{commit}.files-v1.json"


def _remember(path: Path, text: str) -> None:
    with suppress(OSError):  # a read-only cache still serves what it has
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(text)
        draft.replace(path)


def _cached(source: HubSource, weights: bool) -> tuple[_Snapshot | None, bool]:
    """The cache's snapshot of the revision, and whether its list of files is the Hub's own."""
    commit = source.revision
    with suppress(OSError, ValueError):
        commit = (source.cache / "refs" / source.revision).read_text().strip()
    if not _COMMIT.fullmatch(commit):
        return None, False
    with suppress(OSError, ValueError, TypeError):
        files = frozenset(map(str, json.loads(_listing(source, commit).read_text())))
        return _Snapshot(source, commit, files, weights), True
    folder = source.cache / "snapshots" / commit
    files = frozenset(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return _Snapshot(source, commit, files, weights), False


def _list(source: HubSource, weights: bool, commit: str | None = None) -> _Snapshot:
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
    snapshot = _Snapshot(source, str(info.sha), frozenset(filter(stays_inside, names)), weights)
    _remember(_listing(source, snapshot.commit), json.dumps(sorted(snapshot.files)))
    return snapshot


def _download(snapshot: _Snapshot, name: str) -> None:
    from huggingface_hub import hf_hub_download

    repo = snapshot.source.repo
    if name not in snapshot.files:
        raise BadModel(f"the shard {name} is missing from {repo}")
    try:
        hf_hub_download(repo, name, revision=snapshot.commit)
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
