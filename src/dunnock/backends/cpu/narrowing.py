"""Record a network so that each operation runs only on the rows that something depends on.

Later tokens need every row's keys, values and states. What feeds none of those is needed only for
the rows whose output is wanted: most of the last layer, and every layer that shares its cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import cast

from dunnock.backends.cpu.recorder import LazyRows, Recorder
from dunnock.models.network import Body
from dunnock.models.ops import Ops

_FOR_EVERY_TOKEN = ("embed", "convolve", "delta")


@dataclass(frozen=True, eq=False)
class _Call:
    """A call of one of `Ops`, which also stands for its result."""

    name: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]


class _Tape:
    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def __getattr__(self, name: str) -> Callable[..., _Call]:
        def note(*arguments: object, **keywords: object) -> _Call:
            self.calls.append(_Call(name, arguments, keywords))
            return self.calls[-1]

        return note


def record(body: Body, recorder: Recorder) -> LazyRows:
    tape = _Tape()
    result = body(cast(Ops[_Call], tape))

    whole = {call for call in tape.calls if call.name in _FOR_EVERY_TOKEN}

    def reads_every_row(call: _Call, place: object) -> bool:
        return call in whole or (call.name == "attention" and place not in (0, "queries"))

    for call in reversed(tape.calls):
        for place, value in (*enumerate(call.arguments), *call.keywords.items()):
            if isinstance(value, _Call) and reads_every_row(call, place):
                whole.add(value)

    rows: dict[_Call, LazyRows] = {}

    @cache
    def wanted(call: _Call) -> LazyRows:
        return recorder.outputs(rows[call]) if call in whole else rows[call]

    def given(call: _Call, place: int | str, value: object) -> object:
        if not isinstance(value, _Call):
            return value
        return rows[value] if reads_every_row(call, place) else wanted(value)

    for call in tape.calls:
        rows[call] = getattr(recorder, call.name)(
            *(given(call, place, value) for place, value in enumerate(call.arguments)),
            **{name: given(call, name, value) for name, value in call.keywords.items()},
        )
    return rows[result]
