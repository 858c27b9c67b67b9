"""Typed access to settings that come from a file."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel

MAX_COUNT = 1 << 24  # float32 holds every position up to here
_MAX_ITEMS = 1 << 16
_SMALLEST, _LARGEST = 1e-37, 1e37  # inside the range of float32


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.size <= _MAX_ITEMS else f"{value.size:,} numbers"


def _positive(value: Any) -> bool:
    return type(value) in (int, float) and bool(_SMALLEST <= value <= _LARGEST)


class Values:
    """A null counts as absent, and a key with no default is required."""

    def __init__(self, where: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.where, self._prefix = where, prefix  # how messages name the file and its keys
        self._values = {key: _plain(value) for key, value in values.items() if value is not None}
        self._read: set[str] = set()

    def name(self, key: str) -> str:
        """What the file calls `key`."""
        return key

    def __contains__(self, key: str) -> bool:
        return self.name(key) in self._values

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(self.name(key))
        return self._values.get(self.name(key), default)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, list):  # GGUF may list a size for each layer, with 0 for none
            sizes = [size for size in value if size != 0]
            if not sizes or sizes.count(sizes[0]) < len(sizes):
                raise self.unsupported(key)
            value = sizes[0]
        if type(value) not in (int, float) or not least <= value <= MAX_COUNT or value % 1:
            raise self.bad(key, f"a whole number from {least} to {MAX_COUNT:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _positive(value):
            raise self.bad(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        items = self.get(key)
        if not isinstance(items, list) or len(items) != count or not all(map(_positive, items)):
            raise self.bad(key, f"a list of {count} positive numbers")
        return tuple(map(float, items))

    def flags(self, key: str, default: list[bool]) -> list[bool]:
        """A list of flags that is as long as `default`."""
        items = self.get(key, default)
        is_list = isinstance(items, list) and len(items) == len(default)
        if not is_list or any(item not in (True, False) for item in items):
            raise self.bad(key, f"a list of {len(default)} flags")
        return list(map(bool, items))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.bad(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.bad(key, "a string")
        if value not in choices:
            raise self.unsupported(key, f" (only {', '.join(choices)})")
        return value

    def table(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.bad(key, "an object")
        return value

    def refuse_unread(self, keys: Collection[str] | None = None, **neutral: object) -> None:
        """Refuse any of `keys` (or of all) that nothing read, unless its value changes nothing."""
        for key, value in self._values.items():
            unread = key not in self._read and (keys is None or key in keys)
            if unread and neutral.get(key) not in (value, ...):  # `...` stands for any value
                raise self.unsupported(key)

    def bad(self, key: str, expected: str) -> BadModel:
        name = self.name(key)
        found = f"is {self._values[name]!r:.100}" if key in self else "is missing"
        return BadModel(f"{self.where}: {self._prefix}{name} {found}, but must be {expected}")

    def unsupported(self, key: str, advice: str = "") -> UnsupportedModel:
        name = self.name(key)
        setting = f"{self._prefix + name!r:.200} = {self._values.get(name)!r:.200}"
        return UnsupportedModel(f"{self.where}: {setting} is not supported{advice}")
