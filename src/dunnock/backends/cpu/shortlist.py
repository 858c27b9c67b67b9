"""The top k of the logits, found on all threads, so that the sampler need not read whole rows."""

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.jit.isa import Isa
from dunnock.backends.cpu.kernels.top_k import MOST_TOP_K, TopK
from dunnock.backends.cpu.plan import Argument, Buffer, LateAddress, Launch, Plan
from dunnock.backends.cpu.recorder import stride_of
from dunnock.core.sequences import Rows
from dunnock.formats.tensor import Floats


class Shortlist:
    def __init__(self, isa: Isa, most_rows: int, vocabulary: int, threads: int | None) -> None:
        self._rows, self._top, self._failed = (machine.allocate(4).view(np.int32) for _ in range(3))
        self._logits, out = LateAddress(), Buffer(8 * most_rows * MOST_TOP_K, kept=True)
        arguments: dict[str, Argument] = {
            "logits": self._logits,
            "stride": stride_of(vocabulary),
            "width": vocabulary,
            "top": self._top,
            "failed": self._failed,
            "out": out,
        }
        self._plan = Plan([Launch("top-k", TopK(isa), arguments, self._rows)], threads)
        self._out = self._plan.view(out).view(np.float32)
        self._has_failed = self._failed.data
        # With cold caches, setting up takes longer than the kernel, so a like call reuses it.
        self._key = 0, 0, 0
        self._found = Rows(self._out)

    def __call__(self, logits: Floats, top: int) -> Rows:
        """Each row's `top` largest logits, or else `logits` as they are.

        Their rows are `stride_of` the vocabulary apart.
        """
        rows, vocabulary = logits.shape
        if not 0 < top <= min(MOST_TOP_K, vocabulary):
            return Rows(logits)
        if (key := (logits.ctypes.data, rows, top)) != self._key:
            self._rows[0], self._top[0] = rows, top
            self._plan.bind(self._logits, logits)
            found = self._out[: rows * 2 * top].reshape(rows, 2, top)
            self._key = key
            self._found = Rows(found[:, 1], found[:, 0].view(np.int32))
        self._has_failed[0] = 0
        self._plan.run(parts=1)
        return Rows(logits) if self._has_failed[0] else self._found
