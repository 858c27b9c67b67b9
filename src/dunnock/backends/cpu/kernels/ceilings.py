"""Kernels that measure this machine's roofline: its memory bandwidth and its multiply-adds."""

from dataclasses import dataclass

from dunnock.backends.cpu.jit.isa import CACHE_LINE, Isa
from dunnock.backends.cpu.jit.trace import F32, I32, Address, In, Value, Variable, loop

READ_BYTES = 1 << 20  # in an item
_STREAMS = 4  # several at once get more from memory than one
_CHAINS, _ROUNDS = 12, 100_000


@dataclass(frozen=True)
class ReadMemory:
    isa: Isa

    scratch_size = CACHE_LINE

    def run(self, item: Value, scratch: Address, *, memory: In) -> None:
        line = I32 * (CACHE_LINE // 4)
        seen = Variable(scratch.load(line))
        for offset in loop(0, READ_BYTES // _STREAMS, CACHE_LINE):
            for stream in range(0, READ_BYTES, READ_BYTES // _STREAMS):
                place = memory + (item * READ_BYTES + offset + stream)
                (place + 1024).prefetch()
                seen.value ^= place.load(line)
        scratch.store(seen.value)


@dataclass(frozen=True)
class MultiplyAdd:
    """Multiply-adds of bytes, or of floats, in registers."""

    isa: Isa
    floats: bool

    scratch_size = CACHE_LINE * (_CHAINS + 1)

    @property
    def per_item(self) -> int:
        return _CHAINS * _ROUNDS * self.isa.lanes * (1 if self.floats else 4)

    def run(self, item: Value, scratch: Address, *, zeros: In) -> None:
        isa = self.isa
        vector = (F32 if self.floats else I32) * isa.lanes
        sums = [Variable(zeros.load(vector, pinned=True)) for _ in range(_CHAINS)]
        x = Variable(zeros.load(vector, pinned=True))
        for _ in loop(0, _ROUNDS):
            for sum in sums:
                x.value = y = isa.pin(x.value)  # without this, all chains would share a multiply
                sum.value = isa.fma(y, y, sum.value) if self.floats else isa.dot(sum.value, y, y)
        for index, sum in enumerate(sums):
            scratch.store(sum.value, index)
