"""Speculative decoding: how many drafted tokens join a step, and which of them stay.

Logits have the same bits in any batch, and a draw is keyed by its position. So a job reads the
rows one by one as if each came from a step of its own, and a draft stays if the job chose it too.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from dunnock.core.sequences import MOST_DRAFTS, Chunk, Rows
from dunnock.engine.draft_head import HeadDrafter
from dunnock.engine.drafts import Drafter
from dunnock.engine.job import Job, Plan
from dunnock.engine.network_drafts import NetworkDrafter
from dunnock.engine.results import Ending
from dunnock.engine.stats import StepReport

MOST_STREAMS = 8  # with more, a step is bound by arithmetic and drafts gain too little
_LEAST_GAIN = 1.05  # the chances and the costs are both estimates
_LEAST_CHANCE = 0.15  # a draft that is less likely to be accepted is not considered
_FIXED_TOKENS = 5  # until it is measured, reading the weights costs as much as this many tokens
_LEARNING_RATE = 0.2
_MOST_SURPRISE = 0.25  # as a logarithm; it limits what one disturbed step can change


class Costs:
    """What drafts add to a step's time. Only neighbouring steps are compared, since the time of
    both drifts with the length of the sequences and the load on the machine.
    """

    def __init__(self) -> None:
        self.plain_seconds = math.inf  # of the latest step, had it carried no drafts
        self._ratios: dict[tuple[int, int], float] = {}
        self._last = (0, 0, 0.0)

    def ratio(self, streams: int, drafts: int) -> float:
        """A step's time with so many drafted tokens, over its time with none."""
        known = next((n for n in range(drafts, 0, -1) if (streams, n) in self._ratios), 0)
        return self._ratios.get((streams, known), 1) + (drafts - known) / (_FIXED_TOKENS + streams)

    def record(self, streams: int, drafts: int, seconds: float) -> None:
        last, self._last = self._last, (streams, drafts, seconds)
        if last[0] == streams and last[1] != drafts and min(seconds, last[2]) > 0:
            (_, few, short), (_, many, long) = sorted([last, self._last])
            known = self.ratio(streams, many)
            surprise = math.log(long / short * self.ratio(streams, few) / known)
            surprise = min(max(surprise, -_MOST_SURPRISE), _MOST_SURPRISE)
            self._ratios[streams, many] = max(1, known * math.exp(_LEARNING_RATE * surprise))
        self.plain_seconds = seconds / self.ratio(streams, drafts) or math.inf


class _Offer(NamedTuple):
    rate: float  # tokens in the time of a plain step
    counts: Mapping[Job, int]
    drafter: Drafter


class Speculation:
    """Each step takes its drafts from one of the drafters. If it `insists`, the likeliest draft
    joins the step even if it does not pay.
    """

    def __init__(self, *drafters: Drafter, insists: bool = False) -> None:
        self.costs = Costs()
        self._drafters, self._insists = list(drafters), insists
        # This one must see the target's hidden states.
        self.head = next((each for each in drafters if isinstance(each, HeadDrafter)), None)

    def extend(self, plan: Plan, room: int) -> Plan:
        """A plan in which every job decodes, with up to `room` drafted tokens if they would pay."""
        try:
            offers = []
            for drafter in self._drafters:
                offers += self._offer(drafter, plan, room)
            if not offers:
                return plan
            offer = max(offers, key=itemgetter(0))
            drafter = offer.drafter
            drafts = self._draft(offer, len(plan), room)
        except Exception:  # requests can do without drafts
            logging.getLogger(__name__).exception("drafting failed, and that kind is turned off")
            self._drafters.remove(drafter)
            self.head = None if drafter is self.head else self.head
            return plan
        return [(job, _with_drafts(chunk, drafts.get(job, ()))) for job, chunk in plan]

    def _offer(self, drafter: Drafter, plan: Plan, room: int) -> list[_Offer]:
        """The drafts that promise the most tokens a second: the likeliest, up to some number."""
        candidates = []
        for job, _ in plan:
            chance = 1.0
            for depth, link in enumerate(drafter.chances(job), 1):
                chance *= link
                is_unlikely = chance < _LEAST_CHANCE and not (self._insists and depth == 1)
                if is_unlikely or depth >= job.room or job.is_slow:
                    break
                candidates.append((chance, depth, job))
        if not candidates:
            return []
        candidates.sort(key=itemgetter(0), reverse=True)
        round_cost, backlog = drafter.seconds / self.costs.plain_seconds, 0.0
        best, best_rate = 0, 0 if self._insists else _LEAST_GAIN * len(plan)
        tokens, rounds = float(len(plan)), 0
        for count, (chance, depth, job) in enumerate(candidates[: max(room, 0)], 1):
            tokens, rounds = tokens + chance, max(rounds, depth)
            if depth == 1 and isinstance(drafter, NetworkDrafter):
                backlog += drafter.backlog_seconds(job) / self.costs.plain_seconds
            rate = tokens / (self.costs.ratio(len(plan), count) + rounds * round_cost + backlog)
            if rate > best_rate:
                best, best_rate = count, rate
        counts = Counter(job for _, _, job in candidates[:best])
        return [_Offer(best_rate, counts, drafter)] if best else []

    def _draft(self, offer: _Offer, streams: int, room: int) -> Mapping[Job, Sequence[int]]:
        """A network tells how sure it is of each token. So it stops sooner or later than the offer
        said: where one more token would take longer than it is likely to save.
        """
        rate, counts, drafter = offer
        if not isinstance(drafter, NetworkDrafter):
            return drafter.draft(counts)

        def price(drafts: int, more: int) -> float:
            checking = self.costs.ratio(streams, drafts + more) - self.costs.ratio(streams, drafts)
            drafting = drafter.seconds / self.costs.plain_seconds
            return max(_LEAST_CHANCE * more, rate * (checking + drafting))

        spare = (room - sum(counts.values())) // len(counts)
        most = {
            job: min(count + spare, job.room - 1, drafter.reach(job), MOST_DRAFTS)
            for job, count in counts.items()
        }
        return drafter.draft(most, price)


def verify(job: Job, chunk: Chunk, rows: Rows, report: StepReport) -> Ending | None:
    """Advance a job through a chunk with drafts, for as long as they are its own tokens."""
    job.computed = chunk.start
    for index, token in enumerate(chunk.tokens):
        if job.tokens[job.computed] != token or (index and job.is_slow):
            break
        own = job.chunk(chunk.seq_id, 1, 1)
        job.computed += 1
        if ending := job.advance(own, rows.part(index, index + len(own.outputs)), report):
            return ending
    return None


def without_drafts(job: Job, chunk: Chunk) -> Chunk:
    return job.chunk(chunk.seq_id, 1, 1) if chunk.drafts else chunk


def _with_drafts(chunk: Chunk, drafts: Sequence[int]) -> Chunk:
    if not drafts:
        return chunk
    tokens = [*chunk.tokens, *drafts]
    return chunk._replace(tokens=tokens, outputs=range(len(tokens)), drafts=len(drafts))
