"""Who holds each page of the KV cache, and which prefix a full page completes."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence

NO_PAGE = -1

# The page before, then the page's own token ids. So the keys chain back to the first token, and
# a dictionary confirms each hash against the ids themselves.
_Key = tuple[int, ...]


class PagePool:
    """A page is free, held by sequences, or cached: indexed but held by none.

    Whoever holds an indexed page holds the pages before it, and lets go of them last. Cached pages
    are evicted in the order they were let go, so no key outlives the page that it names.
    """

    def __init__(self, size: int, cache_limit: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}  # page -> how many sequences hold it
        self.cached: OrderedDict[int, None] = OrderedDict()
        self._cache_limit = cache_limit
        self._touched = 0  # pages from here on have never been used
        self._free: list[int] = []  # a heap: reusing low pages keeps the others out of memory
        self._pages: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}

    def take(self) -> int:
        """A page for one holder to write to."""
        if not self._free:
            if self._touched < self.size:
                self._free.append(self._touched)
                self._touched += 1
            else:
                self._evict()
        page = heapq.heappop(self._free)
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.cached.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if page not in self._keys:
            heapq.heappush(self._free, page)
            return
        self.cached[page] = None
        if len(self.cached) > self._cache_limit:
            self._evict()

    def is_writable(self, page: int) -> bool:
        return self.holders[page] == 1 and page not in self._keys

    def find(self, previous: int, tokens: Sequence[int]) -> int | None:
        """The indexed page that holds `tokens` and follows the page `previous`."""
        return self._pages.get((previous, *tokens))

    def index(self, page: int, previous: int, tokens: Sequence[int]) -> int:
        """Index a held, full page. If an equal one is known, the holder gets that instead."""
        key = (previous, *tokens)
        known = self._pages.setdefault(key, page)
        self._keys[known] = key
        if known != page:
            self.hold(known)
            self.release(page)
        return known

    def recount(self, held: Sequence[int]) -> None:
        """Start over from the pages that sequences hold, and forget every prefix."""
        self.holders.clear()
        self.cached.clear()
        self._pages.clear()
        self._keys.clear()
        for page in held:
            self.hold(page)
        self._free = [page for page in range(self._touched) if page not in self.holders]

    def audit(self, held: Sequence[int]) -> None:
        """Assert that the books balance, given every page of every sequence."""
        assert sorted(held) == sorted(p for p, n in self.holders.items() for _ in range(n))
        assert sorted([*self._free, *self.holders, *self.cached]) == list(range(self._touched))
        assert self._touched <= self.size and len(self.cached) <= self._cache_limit
        assert self._pages == {key: page for page, key in self._keys.items()}
        assert self.cached.keys() <= self._keys.keys() and self._keys.keys().isdisjoint(self._free)
        assert all(key[0] == NO_PAGE or key[0] in self._keys for key in self._pages)

    def _evict(self) -> None:
        page, _ = self.cached.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        heapq.heappush(self._free, page)
