"""Compiled grammars, kept within a number of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from dunnock.stopping import WAKE_SECONDS, heed_stop

T = TypeVar("T")

MAX_BYTES = 256 << 20


class GrammarCache(Generic[T]):
    """The least recently used entry goes first. Entries grow, so `size_of` is asked each time."""

    def __init__(self, size_of: Callable[[T], float]) -> None:
        self._size_of = size_of
        self._entries: OrderedDict[str, T] = OrderedDict()
        self._lock = threading.Lock()
        self._compiling: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()

    def get(self, grammar: str, compile: Callable[[], T]) -> T:
        """Of the threads that want one grammar, one compiles it and the others wait for that."""
        with self._lock:
            turn = self._compiling.setdefault(grammar, threading.Semaphore())
        while not turn.acquire(timeout=WAKE_SECONDS):
            heed_stop()
        try:
            with self._lock:
                if grammar in self._entries:
                    self._entries.move_to_end(grammar)
                    return self._entries[grammar]
            entry = compile()
            with self._lock:
                self._entries[grammar] = entry
            self.trim()
            return entry
        finally:
            turn.release()

    def trim(self) -> None:
        with self._lock:
            room: float = MAX_BYTES
            for grammar, entry in reversed(list(self._entries.items())):
                if (size := self._size_of(entry)) > room:
                    del self._entries[grammar]
                else:
                    room -= size
