"""The prefix cache on disk: an entry for each full page, and for each snapshot that ends with one.

A page's entry is its memory as it lies, so storing it costs the engine's thread nothing. Another
thread reads it in place, and drops the entry if the page was given to another sequence meanwhile.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import takewhile
from queue import SimpleQueue
from weakref import WeakKeyDictionary

import numpy as np

from dunnock.core.cache_folder import CacheFolder
from dunnock.core.executor import PAGE_TOKENS
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.prefixes import History, prefix_keys
from dunnock.core.sequences import Adapter, Chunk
from dunnock.text.chat.image_prompt import Span

_PAGE, _SNAPSHOT = b"page", b"snapshot"
_Contents = tuple[list[np.ndarray], Callable[[], bool]]  # arrays, and whether they are still right
_Reader = Callable[[], _Contents]


@dataclass(slots=True)
class _Progress:
    """How much of a sequence has gone to the writer."""

    found: int  # pages that came from a cache, so the disk probably has them
    pages: int = 0
    snapshot: int = 0  # the length at the latest one
    started: int = field(default_factory=time.time_ns)

    def used_at(self, pages: int) -> int:
        """A later page counts as older, so that eviction shortens a prefix from its end."""
        return self.started - 1000 * pages


class DiskPrefixes:
    """Its caller holds the context's lock. `fingerprint` is as `PagedModel` gives it."""

    def __init__(self, sequences: PagedSequences, folder: CacheFolder, fingerprint: bytes) -> None:
        self._sequences, self._folder, self._fingerprint = sequences, folder, fingerprint
        self._pool, self._slots = sequences.pages.pool, sequences.slots
        self._progress: WeakKeyDictionary[History, _Progress] = WeakKeyDictionary()
        self._unwritten: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write_all, name="dunnock-disk", daemon=True)
        self._writer.start()
        sequences.on_progress = self._note

    def recall(
        self,
        seq_id: int,
        tokens: Sequence[int],
        spans: Sequence[Span] = (),
        adapter: Adapter | None = None,
    ) -> Iterator[None]:
        """Extend a sequence that `reuse` has started, to the longest stored prefix of `tokens`.

        It pauses after each page, and nothing may compute the sequence until it has ended.
        """
        start = len(self._sequences.tokens(seq_id))
        try:
            yield from self._recall(seq_id, tokens, spans, adapter, start)
        except MemoryError:  # if computing runs out of memory too, that fails only its request
            self._sequences.truncate(seq_id, start)

    def _recall(
        self,
        seq_id: int,
        tokens: Sequence[int],
        spans: Sequence[Span],
        adapter: Adapter | None,
        start: int,
    ) -> Iterator[None]:
        sequences = self._sequences
        last = sequences.last_key(seq_id, adapter)
        keys = list(takewhile(self._has_page, prefix_keys(last, tokens, start, spans)))
        while keys:
            states = self._last_states(keys, start) if self._slots else []
            for place, key in enumerate(keys):
                ids = tokens[start + place * PAGE_TOKENS : start + (place + 1) * PAGE_TOKENS]
                if not sequences.append_page(
                    seq_id, ids, spans, adapter, key, partial(self._read_page, key)
                ):
                    del keys[place:]
                    break
                yield
            else:
                if states:
                    sequences.set_states(seq_id, states)
                return
            if not self._slots:
                return
            sequences.truncate(seq_id, start)  # these pages are of use only up to a snapshot

    def close(self) -> None:
        """Wait until all that has been computed is written."""
        self._sequences.on_progress = None
        self._unwritten.put(None)
        self._writer.join()

    def _name(self, kind: bytes, key: bytes) -> str:
        return sha256(self._fingerprint + kind + key).hexdigest()

    def _has_page(self, key: bytes) -> bool:
        return key in self._pool.by_key or self._folder.has(self._name(_PAGE, key))

    def _read_page(self, key: bytes, memory: list[np.ndarray]) -> bool:
        return self._folder.read(self._name(_PAGE, key), memory)

    def _last_states(self, keys: list[bytes], start: int) -> list[np.ndarray]:
        """Cut `keys` back to the last that has a snapshot, and return its layers."""
        assert self._slots is not None
        while keys:
            if layers := self._slots.snapshots.layers_at(keys[-1]):
                return layers
            if self._folder.has(name := self._name(_SNAPSHOT, keys[-1])):
                layers = self._sequences.layout.empty_snapshot(start + PAGE_TOKENS * len(keys))
                if self._folder.read(name, layers):
                    return layers
            keys.pop()
        return []

    def _note(self, chunk: Chunk, history: History) -> None:
        """Queue what is new in a sequence. This runs just before each step, and again after it."""
        if not chunk.remember:
            return
        if (own := self._progress.get(history)) is None:
            own = self._progress[history] = _Progress(found=chunk.start // PAGE_TOKENS)
        full = (len(history.tokens) - chunk.drafts) // PAGE_TOKENS
        while own.pages < full:
            page = int(self._sequences.pages.table[chunk.seq_id, own.pages])
            own.pages += 1
            name = self._name(_PAGE, history.keys[own.pages])
            self._queue(name, own, own.pages, self._page_reader(page))
        length = self._slots.saved(chunk.seq_id) if self._slots else 0
        if length != own.snapshot:
            own.snapshot, (pages, tail) = length, divmod(length, PAGE_TOKENS)
            if pages and not tail:
                key = history.keys[pages]
                self._queue(self._name(_SNAPSHOT, key), own, pages, partial(self._snapshot, key))

    def _page_reader(self, page: int) -> _Reader:
        memory, uses = self._sequences.pages.memory(page), self._pool.uses[page]
        return lambda: (memory, lambda: self._pool.uses[page] == uses)

    def _snapshot(self, key: bytes) -> _Contents:
        """It is looked up only now, so that a slow disk keeps no evicted snapshot in memory."""
        assert self._slots is not None
        layers = self._slots.snapshots.layers_at(key)
        return list(map(np.ascontiguousarray, layers)), lambda: bool(layers)

    def _queue(self, name: str, own: _Progress, pages: int, read: _Reader) -> None:
        used_at, was_found = own.used_at(pages), pages <= own.found

        def write() -> None:
            # What had to be computed is written even if the entry exists, as it may be damaged.
            if not (was_found and self._folder.touch(name, used_at)):
                arrays, is_intact = read()
                if is_intact():
                    self._folder.write(name, arrays, used_at, is_intact)

        self._unwritten.put(write)

    def _write_all(self) -> None:
        for write in iter(self._unwritten.get, None):
            with suppress(MemoryError):
                write()
