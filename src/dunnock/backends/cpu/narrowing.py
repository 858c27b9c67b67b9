"""Record a network so that each operation runs only on the rows that something depends on.

Later tokens need every row's keys, values and states. What feeds none of those is needed only for
the rows whose output is wanted: most of the last layer, and every layer that shares its cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import cast

from dunnock.backends.cpu.recorder import LazyRows, Recorder
from dunnock.models.network import Backbone
from dunnock.models.ops import Ops

_FOR_EVERY_TOKEN = ("embed", "given", "splice", "convolve", "delta", "scan")


@dataclass(frozen=True, eq=False)
class _Operation:
    """A call of one of `Ops`, which also stands for its result."""

    name: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]


class _Tape:
    def __init__(self) -> None:
        self.calls: list[_Operation] = []

    def __getattr__(self, name: str) -> Callable[..., _Operation]:
        def record_call(*arguments: object, **keywords: object) -> _Operation:
            self.calls.append(_Operation(name, arguments, keywords))
            return self.calls[-1]

        return record_call


def record(body: Backbone, recorder: Recorder) -> LazyRows:
    tape = _Tape()
    result = body(cast(Ops[_Operation], tape))

    for_all_rows = {call for call in tape.calls if call.name in _FOR_EVERY_TOKEN}

    def reads_every_row(call: _Operation, place: object) -> bool:
        return call in for_all_rows or (call.name == "attention" and place not in (0, "queries"))

    for call in reversed(tape.calls):
        for place, value in (*enumerate(call.arguments), *call.keywords.items()):
            if isinstance(value, _Operation) and reads_every_row(call, place):
                for_all_rows.add(value)

    rows: dict[_Operation, LazyRows] = {}

    @cache
    def wanted(call: _Operation) -> LazyRows:
        return recorder.outputs(rows[call]) if call in for_all_rows else rows[call]

    def operand(call: _Operation, place: int | str, value: object) -> object:
        if not isinstance(value, _Operation):
            return value
        return rows[value] if reads_every_row(call, place) else wanted(value)

    for call in tape.calls:
        rows[call] = getattr(recorder, call.name)(
            *(operand(call, place, value) for place, value in enumerate(call.arguments)),
            **{name: operand(call, name, value) for name, value in call.keywords.items()},
        )
    return rows[result]
