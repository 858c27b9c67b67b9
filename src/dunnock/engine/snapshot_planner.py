"""Where a prompt pauses for a snapshot, on a model whose cached prefixes can end only at one."""

from collections import deque
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from dunnock.core.executor import Ints
from dunnock.core.snapshots import next_interval
from dunnock.core.spans import chunk_stop
from dunnock.engine.job import Job

# A stop costs a step and a copy of the states, so it must save at least this many tokens.
_LEAST_GAIN = 64
_RECENT_PROMPTS = 64


class SnapshotPlanner:
    """A prompt stops where later ones are likely to diverge from it, rounded down to `unit`."""

    def __init__(self, end_tokens: Collection[int], unit: int) -> None:
        self._end_tokens = list(end_tokens)
        self._unit = unit
        self._recent: deque[Ints] = deque(maxlen=_RECENT_PROMPTS)
        self._prompts: WeakKeyDictionary[Job, Ints] = WeakKeyDictionary()
        self.taken_at: WeakKeyDictionary[Job, int] = WeakKeyDictionary()  # its latest snapshot
        self._places: WeakKeyDictionary[Job, list[int]] = WeakKeyDictionary()

    def start(self, job: Job) -> None:
        """Note the places that the job's own prompt and earlier ones suggest."""
        prompt = self._prompt(job)
        # After the first message, since many chats share it. After the last, since the next turn
        # may rewrite all that follows, as templates do that drop an answer's reasoning.
        ends = (np.flatnonzero(np.isin(prompt, self._end_tokens)) + 1).tolist()
        divergence = max((_shared(prompt, other) for other in self._recent), default=0)
        self._places[job] = [*ends[:1], *ends[-1:], divergence, len(prompt)]
        self._recent.append(prompt)
        self.taken_at[job] = job.computed

    def next(self, job: Job, waiting: Sequence[Job]) -> int:
        """The length, past what the job has computed, at which its next snapshot is due."""
        prompt, last = self._prompt(job), self.taken_at[job]
        places = [*self._places[job], *(_shared(prompt, self._prompt(each)) for each in waiting)]
        rounded = [self._round(min(place, len(prompt) - 1)) for place in places]
        rounded = [self._clear(job, place, -self._unit) for place in rounded]
        useful = [
            place for place in rounded if place > job.computed and place - last >= _LEAST_GAIN
        ]
        due = max(next_interval(last), self._round(job.computed) + self._unit)
        return min([*useful, self._clear(job, due, self._unit)])

    def is_coming(self, job: Job, found: int, running: Sequence[Job]) -> bool:
        """Whether a running job will stop well past the `found` tokens that this one can reuse."""
        for other in running:
            if not other.is_decoding:
                shared = _shared(self._prompt(job), self._prompt(other))
                stop = self._round(min(shared, job.reusable(), len(self._prompt(other)) - 1))
                stop = self._clear(other, stop, -self._unit)
                if stop > other.computed and stop - found >= _LEAST_GAIN:
                    return True
        return False

    def _clear(self, job: Job, place: int, step: int) -> int:
        """The nearest place, in such steps, that is not among tokens which see one another."""
        while chunk_stop(job.request.spans, 0, place) != place:
            place += step
        return place

    def _round(self, length: int) -> int:
        return length - length % self._unit

    def _prompt(self, job: Job) -> Ints:
        if job not in self._prompts:
            self._prompts[job] = np.array(job.tokens[: len(job.request.tokens)], np.int32)
            for start, crop in job.request.spans:  # so that prompts diverge where images differ
                self._prompts[job][start] = ~int.from_bytes(crop.digest[:3])
            if adapter := job.request.adapter:  # and at once, where adapters do
                self._prompts[job][0] ^= ~int.from_bytes(adapter.digest[:3])
        return self._prompts[job]


def _shared(first: Ints, second: Ints) -> int:
    """The length of the prefix that both have."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
