"""Recent responses and their items, which a later request may refer to."""

import hashlib
import json
import re
import threading
from collections import OrderedDict
from typing import Any

MAX_BYTES = 64 << 20
MAX_ENTRY_BYTES = 16 << 20
MAX_IMAGE_BYTES = 256 << 20  # each is held once, however many turns repeat it
_IMAGE_SHARE = 8  # an image counts for an eighth of its size toward `MAX_ENTRY_BYTES`
_IMAGE = re.compile(r'"data:image/[^"\\]{4096,}"')
_HELD_IMAGE = re.compile(r"\0(\w+)\0")  # JSON text never has a NUL
_OVERHEAD = 256  # for a key and its place in the table


class _Texts:
    def __init__(self) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._size = 0

    def keep(self, key: str, text: str, most_bytes: int) -> None:
        if key not in self._texts:
            self._size += len(text) + _OVERHEAD
        self._texts[key] = text
        self._texts.move_to_end(key)
        while self._size > most_bytes:
            self._size -= len(self._texts.popitem(last=False)[1]) + _OVERHEAD

    def find(self, key: str) -> str:
        self._texts.move_to_end(key)
        return self._texts[key]


class Recent:
    """JSON values by id, in memory only. The least recently used goes first."""

    def __init__(self) -> None:
        self._values, self._images = _Texts(), _Texts()
        self._lock = threading.Lock()

    def keep(self, key: str, text: str) -> None:
        """`text` is JSON in ASCII. Each key is used once."""
        images: dict[str, str] = {}

        def apart(found: re.Match[str]) -> str:
            images[name := hashlib.sha256(found[0].encode()).hexdigest()] = found[0]
            return f"\0{name}\0"

        if len(text := _IMAGE.sub(apart, text)) <= MAX_ENTRY_BYTES:
            with self._lock:
                self._values.keep(key, text, MAX_BYTES)
                for name, image in images.items():
                    self._images.keep(name, image, MAX_IMAGE_BYTES)

    def find(self, key: str) -> tuple[Any, int]:
        """The value and its size in bytes. Raises KeyError if it is not held."""
        with self._lock:
            text = self._values.find(key)
            whole = _HELD_IMAGE.sub(lambda found: self._images.find(found[1]), text)
        return json.loads(whole), len(text) + (len(whole) - len(text)) // _IMAGE_SHARE
