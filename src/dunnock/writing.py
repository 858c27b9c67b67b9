"""Writing a file so that two processes never mix their work, and a reader never sees half of it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

import platformdirs


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of `path`. The lock is released however the process ends.

    It is held on a file beside `path`, because Windows keeps even readers out of a locked file.
    Only in a folder that takes no new file is it held on `path` itself.
    """
    from filelock import FileLock, Timeout, lock_descriptor

    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    # The name avoids plain .lock, which a script may hold around the whole command.
    beside = Path(f"{os.path.realpath(path)}.dunnock-lock")
    with ExitStack() as held:
        try:
            if os.access(beside.parent, os.W_OK):
                held.enter_context(FileLock(beside).acquire(blocking=False))
                held.callback(_remove, beside)
            elif not lock_descriptor(held.enter_context(path.open("ab")).fileno(), blocking=False):
                raise Timeout(str(path))
        except Timeout:
            raise BlockingIOError(
                f"another process is writing to {path}: wait for it, or choose another output"
            ) from None
        yield


def _remove(lock: Path) -> None:
    """filelock drops a lock whose file is gone, so this is safe while the lock is held."""
    with suppress(OSError):  # Windows refuses, and there filelock removes the file itself
        lock.unlink()


@contextmanager
def replacing(path: Path, *, keep_draft: bool = False) -> Iterator[Path]:
    """A draft that takes the place of `path` if the block succeeds. Close it within the block.

    Its name is always the same, so the next run reuses a draft that a killed process left behind.
    """
    draft = path.with_name(f"{path.name}.partial")
    with locked(path):
        try:
            yield draft
        except BaseException:
            if not keep_draft:
                draft.unlink(missing_ok=True)
            raise
        try:
            draft.replace(path)
        except PermissionError:  # Windows replaces no file that is open
            raise PermissionError(
                f"cannot replace {path}, perhaps because another program has it open. "
                f"The new file is complete: close that program, and rename {draft}"
            ) from None


def cache_folder() -> Path:
    """Where dunnock keeps what it can make again."""
    return Path(os.environ.get("DUNNOCK_CACHE_DIR") or platformdirs.user_cache_dir("dunnock"))


def keep_in_cache(path: Path, data: bytes) -> None:
    """Store what can be made again. A cache that is read-only, full or busy is left as it is."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(data)


def write_all(file: FileIO, offset: int, data: bytes) -> None:
    """Write unbuffered, so that a kill loses nothing. A failure restores the old length."""
    length = file.seek(0, os.SEEK_END)
    try:
        file.seek(offset)
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]
    except OSError as error:
        with suppress(OSError):
            file.truncate(length)
        raise OSError(f"cannot write to {file.name}: {error.strerror}") from None
