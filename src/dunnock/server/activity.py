"""What an engine has done lately, for the web page. It holds counts and times, and no text."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.engine.stats import StepReport
from dunnock.engine.status import BatchRequest, RequestState, history
from dunnock.server.encoding import Json

SECONDS = 60
MOST_REQUESTS = 100  # unfinished ones, and as many again that have ended
_MOST_CHANGES = 16  # of one request, which may be preempted again and again


@dataclass(slots=True)
class _Second:
    start: int
    generated_tokens: int = 0
    computed_tokens: int = 0


class Activity:
    """The engine's thread calls `observe`. Any thread may read."""

    def __init__(self) -> None:
        self._ended: deque[Json] = deque(maxlen=MOST_REQUESTS)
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

    def requests(self, unfinished: Sequence[BatchRequest], now: float) -> list[Json]:
        """Recent requests in order of arrival. If there are too many, running ones come first."""
        live = sorted(unfinished, key=lambda request: request.state is RequestState.WAITING)
        ended = [each for each in self._ended.copy() if each["states"][-1][1] > now - SECONDS]
        traces = {each["id"]: each for each in (*map(_trace, live[:MOST_REQUESTS]), *ended)}

        def states(trace: Json) -> list[Json]:
            return [{"state": s.value, "seconds_ago": _ago(now, at)} for s, at in trace["states"]]

        return [trace | {"states": states(trace)} for _, trace in sorted(traces.items())]

    def seconds(self, now: float) -> list[Json]:
        """The counts for each second in which a step ended. The last second may be under way."""
        return [
            {
                "seconds_ago": _ago(now, second.start),
                "generated_tokens": second.generated_tokens,
                "computed_tokens": second.computed_tokens,
            }
            for second in self._seconds.copy()
            if second.start > now - SECONDS
        ]


def _trace(request: BatchRequest) -> Json:
    first, *changes = history(request)
    return {
        "id": request.id,
        "states": [first, *changes[-_MOST_CHANGES:]],
        "prompt_tokens": len(request.prompt_tokens),
        "cached_tokens": request.cached_tokens,
        "generated_tokens": len(request.generated_tokens),
        "finish_reason": request.finish_reason,
    }


def _ago(now: float, then: float) -> float:
    return round(max(0.0, now - then), 3)
