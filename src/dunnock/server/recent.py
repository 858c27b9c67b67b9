"""Recent responses and their items, which a later request may refer to."""

import json
import threading
from collections import OrderedDict
from typing import Any

MAX_BYTES = 64 << 20
MAX_ENTRY_BYTES = 16 << 20
_OVERHEAD = 256  # for a key and its place in the table


class Recent:
    """JSON values by id, in memory only. The least recently used goes first."""

    def __init__(self) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def keep(self, key: str, text: str) -> None:
        """`text` is JSON in ASCII. Each key is used once."""
        if len(text) > MAX_ENTRY_BYTES:
            return
        with self._lock:
            self._texts[key] = text
            self._size += len(text) + _OVERHEAD
            while self._size > MAX_BYTES:
                self._size -= len(self._texts.popitem(last=False)[1]) + _OVERHEAD

    def find(self, key: str) -> tuple[Any, int]:
        """The value and its size in bytes. Raises KeyError if it is not held."""
        with self._lock:
            self._texts.move_to_end(key)
            text = self._texts[key]
        return json.loads(text), len(text)
