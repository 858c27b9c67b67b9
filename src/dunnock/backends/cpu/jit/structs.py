"""Descriptions of memory, so that kernels name what they load instead of computing offsets."""

from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple

from dunnock.backends.cpu.jit.trace import Address, Type, Value

# Named arrays, each as a function that loads or computes one element: `weights.values(3)`.
Operands = SimpleNamespace


class Struct:
    """Arrays that follow each other in memory: `Struct(values=(I32, 8), scale=(F32, 1))`."""

    def __init__(self, start: int = 0, /, **arrays: tuple[Type, int]) -> None:
        *starts, end = accumulate((type.size * n for type, n in arrays.values()), initial=start)
        self.arrays, self.size = arrays, end - start
        self._starts = dict(zip(arrays, starts, strict=True))

    def repeated(self, count: int) -> list["Struct"]:
        """The elements of an array of this struct."""
        return [Struct(index * self.size, **self.arrays) for index in range(count)]

    def load(
        self, at: Address, name: str, index: Value | int = 0, pinned: bool = False, count: int = 1
    ) -> Value:
        """One element, or `count` adjacent ones as one vector."""
        type = self.arrays[name][0]
        return (at + self._offset(name, index)).load(type * (type.lanes * count), pinned=pinned)

    def store(self, at: Address, name: str, value: Value, index: Value | int = 0) -> None:
        """A wide `value` fills as many elements as it covers."""
        (at + self._offset(name, index)).store(value)

    def operands(self, at: Address, pinned: bool = True) -> Operands:
        return Operands(**{x: partial(self.load, at, x, pinned=pinned) for x in self.arrays})

    def _offset(self, name: str, index: Value | int) -> Value | int:
        return index * self.arrays[name][0].size + self._starts[name]


class Strided(NamedTuple):
    """Rows that start `stride` bytes apart."""

    start: Address
    stride: Value | int

    def row(self, index: Value | int) -> Address:
        return self.start + index * self.stride
