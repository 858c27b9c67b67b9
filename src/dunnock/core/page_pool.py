"""Who holds each page of the KV cache, and which prefix a full page completes."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence


class PagePool:
    """A page is free, held by sequences, or cached: indexed but held by none.

    Cached pages are evicted in the order they were let go. A sequence lets go of its last page
    first, so a prefix shrinks from its end.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}  # page -> how many sequences hold it
        self.cached: OrderedDict[int, None] = OrderedDict()
        self.by_key: dict[bytes, int] = {}
        self.uses: Counter[int] = Counter()  # page -> how often it has been taken to be written
        self._keys: dict[int, bytes] = {}
        self._touched = 0  # pages from here on have never been used
        self._free: list[int] = []  # a heap: reusing low pages keeps the others out of memory

    def take(self) -> int:
        """A page for one holder to write to."""
        if not self._free:
            if self._touched < self.size:
                self._free.append(self._touched)
                self._touched += 1
            else:
                self.trim(len(self.cached) - 1)
        page = heapq.heappop(self._free)
        self.holders[page] = 1
        self.uses[page] += 1
        return page

    def hold(self, page: int) -> None:
        self.cached.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if page in self._keys:
            self.cached[page] = None
        else:
            heapq.heappush(self._free, page)

    def is_writable(self, page: int) -> bool:
        return self.holders[page] == 1 and page not in self._keys

    def index(self, page: int, key: bytes) -> int:
        """Index a held, full page. If an equal one is known, the holder gets that instead."""
        known = self.by_key.setdefault(key, page)
        self._keys[known] = key
        if known != page:
            self.hold(known)
            self.release(page)
        return known

    def trim(self, most: int) -> None:
        """Evict until at most so many pages are cached."""
        while len(self.cached) > most:
            page, _ = self.cached.popitem(last=False)
            del self.by_key[self._keys.pop(page)]
            heapq.heappush(self._free, page)

    def audit(self, held: Sequence[int]) -> None:
        """Assert that every page is accounted for, given every page of every sequence."""
        assert sorted(held) == sorted(p for p, n in self.holders.items() for _ in range(n))
        assert sorted([*self._free, *self.holders, *self.cached]) == list(range(self._touched))
        assert self._touched <= self.size
        assert self.by_key == {key: page for page, key in self._keys.items()}
        assert self.cached.keys() <= self._keys.keys() and self._keys.keys().isdisjoint(self._free)
