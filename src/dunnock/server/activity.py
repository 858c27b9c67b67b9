"""What an engine has done lately, for the web page. It holds counts and times, and no text."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.engine.results import Ending
from dunnock.engine.stats import StepReport
from dunnock.engine.status import BatchRequest, RequestState, history

SECONDS = 60
MOST_REQUESTS = 100  # unfinished ones, and as many again that have ended
_MOST_CHANGES = 16  # of one request, which may be preempted again and again


@dataclass(frozen=True, slots=True)
class _Trace:
    id: int
    changes: list[tuple[RequestState, float]]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    finish_reason: Ending | None


@dataclass(slots=True)
class _Second:
    start: int
    generated_tokens: int = 0
    computed_tokens: int = 0


class Activity:
    """The engine's thread calls `observe`. Any thread may read."""

    def __init__(self) -> None:
        self._ended: deque[_Trace] = deque(maxlen=MOST_REQUESTS)
        self._seconds: deque[_Second] = deque(maxlen=SECONDS)

    def observe(self, report: StepReport) -> None:
        now = int(time.perf_counter())
        if not self._seconds or self._seconds[-1].start != now:
            self._seconds.append(_Second(now))
        second = self._seconds[-1]
        second.generated_tokens += len(report.first_token_waits) + len(report.token_gaps)
        second.computed_tokens += report.tokens
        if report.finished:
            self._ended.extend(map(_trace, report.finished[-MOST_REQUESTS:]))

    def requests(self, unfinished: Sequence[BatchRequest], now: float) -> list[dict[str, Any]]:
        """In order of arrival. Of a long queue, those that run and those that came first."""
        live = sorted(unfinished, key=lambda request: request.state is RequestState.WAITING)
        ended = [each for each in self._ended.copy() if each.changes[-1][1] > now - SECONDS]
        traces = {each.id: each for each in (*map(_trace, live[:MOST_REQUESTS]), *ended)}
        return [
            {
                "id": trace.id,
                "states": [
                    {"state": state.value, "seconds_ago": _ago(now, at)}
                    for state, at in trace.changes
                ],
                "prompt_tokens": trace.prompt_tokens,
                "cached_tokens": trace.cached_tokens,
                "generated_tokens": trace.generated_tokens,
                "finish_reason": trace.finish_reason,
            }
            for _, trace in sorted(traces.items())
        ]

    def seconds(self, now: float) -> list[dict[str, Any]]:
        """Each second in which a step ended, by its start. The last may be under way."""
        return [
            {
                "seconds_ago": _ago(now, second.start),
                "generated_tokens": second.generated_tokens,
                "computed_tokens": second.computed_tokens,
            }
            for second in self._seconds.copy()
            if second.start > now - SECONDS
        ]


def _trace(request: BatchRequest) -> _Trace:
    first, *changes = history(request)
    return _Trace(
        request.id,
        [first, *changes[-_MOST_CHANGES:]],
        len(request.prompt_tokens),
        request.cached_tokens,
        len(request.generated_tokens),
        request.finish_reason,
    )


def _ago(now: float, then: float) -> float:
    return round(max(0.0, now - then), 3)
