"""Where a step's time goes, and how fast this machine could go."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from dunnock import machine
from dunnock.backends.cpu.jit.isa import choose
from dunnock.backends.cpu.kernels.ceilings import READ_BYTES, MultiplyAdd, ReadMemory
from dunnock.backends.cpu.plan import Launch, Plan, observer

_READ_ITEMS = 1024  # a gigabyte: far more than any cache


@dataclass
class Operation:
    seconds: float = 0.0
    weight_bytes: int = 0
    multiply_adds: int = 0


class Profile:
    def __init__(self) -> None:
        self._phases: dict[str, dict[str, Operation]] = {}

    @contextmanager
    def watch(self, phase: str) -> Iterator[None]:
        """Count the steps that this thread runs inside the block."""
        token = observer.set(partial(_observe, self._phases.setdefault(phase, {})))
        try:
            yield
        finally:
            observer.reset(token)

    def report(self, threads: int | None) -> dict[str, Any]:
        operations = {
            phase: {name: asdict(operation) for name, operation in named.items()}
            for phase, named in self._phases.items()
        }
        return {"operations": operations, "ceilings": ceilings(threads)}


def _observe(operations: dict[str, Operation], stage: list[Launch], seconds: float) -> None:
    if running := [launch for launch in stage if launch.count[0]]:
        name = ", ".join(dict.fromkeys(launch.label for launch in running))
        operation = operations.setdefault(name, Operation())
        operation.seconds += seconds
        for launch in running:
            if launch.matmul:
                matrix, rows = launch.matmul
                used = min(int(launch.count[0]), matrix.count)  # each task reads one expert
                operation.weight_bytes += matrix.size // matrix.count * used
                operation.multiply_adds += matrix.rows * matrix.tensor.columns * int(rows[0])


def ceilings(threads: int | None) -> dict[str, float]:
    """The machine's roofline: what these threads can do in one second."""
    isa = choose()
    memory = machine.allocate(min(_READ_ITEMS * READ_BYTES, machine.available_memory() // 2))
    memory[:] = 1
    read = Launch("", ReadMemory(isa), {"memory": memory}, _count(len(memory) // READ_BYTES))
    rates = {"bytes_read": READ_BYTES * _items_a_second(read, threads)}
    for name in ("byte", "float"):
        kernel = MultiplyAdd(isa, floats=name == "float")
        launch = Launch("", kernel, {"zeros": machine.allocate(64)}, _count(256))
        rates[f"{name}_multiply_adds"] = kernel.per_item * _items_a_second(launch, threads)
    return rates


def _count(items: int) -> np.ndarray:
    return np.array([items], np.int32)


def _items_a_second(launch: Launch, threads: int | None) -> float:
    plan, seconds = Plan([launch], threads), []
    for _ in range(7):
        started = time.perf_counter()
        plan.run(parts=1)
        seconds.append(time.perf_counter() - started)
    return int(launch.count[0]) / float(np.median(seconds))
