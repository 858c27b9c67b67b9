"""The memory of layers that keep every token's keys and values, in pages that sequences share."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import cast

import numpy as np

from dunnock.checks import ceil_div
from dunnock.core.executor import PAGE_TOKENS, Capacity, Executor, InPlace
from dunnock.core.page_pool import PagePool
from dunnock.core.prefixes import History
from dunnock.core.sequences import Chunk


class Pages:
    """Implements `Memory`. It counts tokens against `n_ctx` even if no layer has pages."""

    def __init__(self, executor: Executor, capacity: Capacity, longest: int) -> None:
        self.pool = PagePool(capacity.pages)
        # The same pages as in `_pages`, in the form that a step takes, so no step converts a list.
        self.table = np.zeros((capacity.sequences, ceil_div(longest, PAGE_TOKENS)), np.int32)
        self._executor = executor
        self._pages: defaultdict[int, list[int]] = defaultdict(list)
        self._indexed = [0] * capacity.sequences  # how many of each one's pages are in the index

    def used(self, histories: dict[int, History]) -> int:
        """A full page counts once, however many sequences share it. A sequence's tokens past its
        last full page count as its own, so copying a page to write to it adds nothing.
        """
        holders = self.pool.holders
        used = PAGE_TOKENS * len(holders)
        ending_in: dict[int, int] = {}
        for seq_id, history in histories.items():
            if tail := len(history.tokens) % PAGE_TOKENS:
                page = self._pages[seq_id][-1]
                ending_in[page] = ending_in.get(page, 0) + 1
                is_full_for_none = ending_in[page] == holders[page]
                used += tail - PAGE_TOKENS * is_full_for_none
        return used

    def used_without(self, seq_id: int, histories: dict[int, History]) -> int:
        lengths = {i: len(each.tokens) for i, each in histories.items() if i != seq_id}
        full = {page for i, n in lengths.items() for page in self._pages[i][: n // PAGE_TOKENS]}
        return PAGE_TOKENS * len(full) + sum(length % PAGE_TOKENS for length in lengths.values())

    def find(self, keys: Iterable[bytes]) -> list[bytes]:
        return list(takewhile(self.pool.by_key.__contains__, keys))

    def resume(self, seq_id: int, history: History) -> None:
        pages = [self.pool.by_key[key] for key in history.keys[1:]]
        self._share(seq_id, pages, len(pages))

    def memory(self, page: int) -> list[np.ndarray]:
        return cast(InPlace, self._executor).page_memory(page)

    def append(self, seq_id: int, key: bytes, fill: Callable[[list[np.ndarray]], bool]) -> bool:
        """Add a full page to a sequence of such: the cache's, or else one that `fill` can write."""
        if (page := self.pool.by_key.get(key)) is not None:
            self.pool.hold(page)
        else:
            page, is_filled = self.pool.take(), False
            try:
                is_filled = fill(self.memory(page))
            finally:
                if not is_filled:
                    self.pool.release(page)
            if not is_filled:
                return False
            self.pool.index(page, key)
        self.table[seq_id, len(self._pages[seq_id])] = page
        self._pages[seq_id].append(page)
        self._indexed[seq_id] += 1
        return True

    def prepare(self, chunk: Chunk, history: History) -> None:
        """Give the chunk's positions pages that only its sequence sees."""
        pages = self._pages[chunk.seq_id]
        if chunk.start % PAGE_TOKENS and not self.pool.is_writable(shared := pages[-1]):
            copy = self.pool.take()
            try:
                self._executor.copy_page(shared, copy)
                self.table[chunk.seq_id, len(pages) - 1] = pages[-1] = copy
            finally:
                self.pool.release(shared if pages[-1] == copy else copy)
        while len(pages) * PAGE_TOKENS < chunk.start + len(chunk.tokens):
            pages.append(self.pool.take())
            self.table[chunk.seq_id, len(pages) - 1] = pages[-1]

    def commit(self, chunk: Chunk, history: History) -> None:
        seq_id, pages = chunk.seq_id, self._pages[chunk.seq_id]
        while chunk.remember and (place := self._indexed[seq_id]) < len(history.keys) - 1:
            page = self.pool.index(pages[place], history.keys[place + 1])
            self.table[seq_id, place] = pages[place] = page
            self._indexed[seq_id] += 1

    def roll_back(self, seq_id: int, length: int) -> None:
        pages, kept = self._pages[seq_id], ceil_div(length, PAGE_TOKENS)
        self._indexed[seq_id] = min(self._indexed[seq_id], length // PAGE_TOKENS)
        self.table[seq_id, kept : len(pages)] = 0
        while len(pages) > kept:
            self.pool.release(pages.pop())

    def fork(self, source: int, target: int) -> None:
        self._share(target, list(self._pages[source]), self._indexed[source])

    def read(self, seq_id: int, history: History, layers: list[np.ndarray]) -> None:
        for place, page in enumerate(self._pages[seq_id]):
            for layer, stored in zip(layers, self._executor.read_page(page), strict=True):
                part = layer[:, place * PAGE_TOKENS :][:, :PAGE_TOKENS]
                part[:] = stored[:, : part.shape[1]]

    def write(self, seq_id: int, history: History, layers: list[np.ndarray]) -> None:
        self.prepare(Chunk(seq_id, 0, history.tokens, ()), history)
        for place, page in enumerate(self._pages[seq_id]):
            start, stop = place * PAGE_TOKENS, (place + 1) * PAGE_TOKENS
            padding = [(0, 0), (0, max(0, stop - len(history.tokens))), (0, 0), (0, 0)]
            self._executor.write_page(page, [np.pad(x[:, start:stop], padding) for x in layers])

    def audit(self, histories: dict[int, History]) -> None:
        self.pool.audit([page for pages in self._pages.values() for page in pages])
        for seq_id, row in enumerate(self.table):
            pages, history = self._pages[seq_id], histories.get(seq_id)
            assert len(pages) == (ceil_div(len(history.tokens), PAGE_TOKENS) if history else 0)
            assert row.tolist() == pages + [0] * (len(row) - len(pages))

    def _share(self, seq_id: int, pages: list[int], indexed: int) -> None:
        for page in pages:
            self.pool.hold(page)
        self.table[seq_id, : len(pages)] = pages
        self._pages[seq_id], self._indexed[seq_id] = pages, indexed
