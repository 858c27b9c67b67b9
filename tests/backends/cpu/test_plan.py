from dataclasses import dataclass

import numpy as np
import pytest

from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.cpu.jit.trace import I32, Address, In, InOut, KernelError, Out, Value
from dunnock.backends.cpu.plan import Buffer, Launch, Plan, observer

ONCE = np.ones(1, np.int32)


@dataclass(frozen=True)
class Copy:
    isa, scratch_size = supported()[0], 0

    def run(self, item: Value, scratch: Address, *, source: In, target: Out) -> None:
        target.store(source.load(I32))


@dataclass(frozen=True)
class Double:
    isa, scratch_size = supported()[0], 0

    def run(self, item: Value, scratch: Address, *, state: InOut) -> None:
        state.store(state.load(I32) * 2)


def test_calls_are_ordered_by_what_their_kernels_read_and_write():
    state, saved, first, second = np.int32([[3], [0], [0], [0]])
    buffer = Buffer(4)
    calls = {
        "save": (Copy(), {"source": state, "target": saved}),
        "read beside it": (Copy(), {"source": state[:], "target": buffer}),
        "update": (Double(), {"state": state[:]}),
        "read the buffer": (Copy(), {"source": buffer, "target": first}),
        "read the update": (Copy(), {"source": state, "target": second}),
        "restore": (Copy(), {"source": saved, "target": state}),
    }
    plan, stages = Plan([Launch(name, *call, ONCE) for name, call in calls.items()], None), []
    token = observer.set(lambda stage, seconds: stages.append([call.label for call in stage]))
    try:
        plan.run(parts=1)
    finally:
        observer.reset(token)
    assert stages == [
        ["save", "read beside it"],
        ["update", "read the buffer"],
        ["read the update"],
        ["restore"],
    ]
    assert (first[0], second[0], state[0]) == (3, 6, 3)


def test_an_address_that_is_not_declared_as_read_or_written_is_refused():
    class Vague(Copy):
        def run(self, item: Value, scratch: Address, *, out: Address) -> None: ...

    with pytest.raises(KernelError, match=r"test_plan.py:\d+: annotate `out` as In, Out, InOut or"):
        Plan([Launch("", Vague(), {"out": Buffer(4)}, ONCE)], None)
