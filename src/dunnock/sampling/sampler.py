"""Choosing one request's next token."""

import hashlib
import math
import struct
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from dunnock.errors import SamplingError
from dunnock.sampling.filters import Floats, Indices, Mask, require_finite, top_k, top_p
from dunnock.sampling.params import SamplingParams

_COLDEST, _HOTTEST = 1e-30, 1e30  # temperatures past these would leave float32, to no effect
_LARGEST = float(np.finfo(np.float32).max)
_BLOCK = 1024
_FEW = 64  # logits, as in a shortlist
_MARGIN = 1e-4  # float32 moves a sum of so few weights by under a millionth of their total


class Sampler:
    """The sampling state of one answer. `params` has been through `resolve`.

    The steps come in transformers' order: bias, penalties, temperature, top-k, top-p, min-p.
    """

    def __init__(
        self,
        params: SamplingParams,
        *,
        prompt: Sequence[int],
        end_tokens: frozenset[int],
        choice: int = 0,
    ) -> None:
        if params.seed is None or params.temperature is None:
            raise SamplingError("a sampler needs parameters that have been resolved")
        self._params = params
        self._temperature = params.temperature
        self._key = struct.pack("<QQ", params.seed % 2**64, choice)
        self._position = len(prompt)
        self._first_end = len(prompt) + params.min_tokens
        self._ends = frozenset(params.stop_token_ids).union(() if params.ignore_eos else end_tokens)
        self._ignored = end_tokens - self._ends
        self._biased = np.array(list(params.logit_bias), np.intp)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)
        penalized = params.presence_penalty or params.frequency_penalty
        repeats = params.repetition_penalty not in (None, 1)
        self._penalties = (
            _Penalties(params, prompt if repeats else ()) if penalized or repeats else None
        )

    @property
    def top(self) -> int:
        """How many of the largest logits decide the next token; 0 if any may."""
        if self._position < self._first_end or self._penalties or len(self._biased):
            return 0
        return max(self._params.top_k or 0, 0) if self._temperature > 0 else 1

    def sample(self, logits: Floats, allowed: Mask | None = None) -> int:
        """The next token, from logits [vocabulary]. Changes neither them nor the sampler.

        With `allowed` [vocabulary], it is one of those, as if the model had no others.
        Given a shortlist that includes the `top`, in order of id, it returns a place in that.
        """
        is_plain = len(logits) <= _FEW and allowed is None and self.top
        if is_plain and (found := self._estimate(logits.tolist())) is not None:
            return found
        require_finite(logits.min())
        tokens = None  # the ids that `logits` stands for; None while that is all of them
        with np.errstate(over="ignore", under="ignore"):
            if allowed is None:
                logits = self._adjusted(logits, self._position < self._first_end)
            else:
                tokens, logits = self._masked(logits, allowed)
            if self._temperature > 0:
                index = self._draw(logits)
            else:
                index = int(logits.argmax())
                require_finite(logits[index])
        return index if tokens is None else int(tokens[index])

    def accept(self, token: int) -> None:
        """Record that `token` joined the answer."""
        self._position += 1
        if self._penalties:
            self._penalties.count(token)

    def ends(self, token: int) -> bool:
        """Whether `token` ends the answer."""
        return token in self._ends

    def _estimate(self, logits: list[float]) -> int | None:
        """What `_draw` would choose, or None if float32's rounding could decide that.

        A step leaves the CPU's caches cold, and NumPy's calls then take longer than these loops.
        """
        require_finite(sum(logits))
        params, temperature = self._params, self._temperature
        if not temperature:
            return logits.index(max(logits))
        if params.min_p or not 1e-3 < temperature < 1e3:
            return None
        order = sorted(range(len(logits)), key=logits.__getitem__, reverse=True)[: params.top_k]
        best = logits[order[0]]
        weights = [math.exp((logit - best) / temperature) for logit in logits]
        if params.top_p is not None and params.top_p < 1:
            if (last := _clear_pick(weights, order, params.top_p)) is None:
                return None
            order, dropped = order[: last + 1], order[last + 1 :]
            if dropped and weights[order[-1]] - weights[dropped[0]] < _MARGIN:
                return None
        order.sort()
        place = _clear_pick(weights, order, _uniform(self._key, self._position))
        return None if place is None else order[place]

    def _masked(self, logits: Floats, allowed: Mask) -> tuple[Indices | None, Floats]:
        logits = self._adjusted(logits, too_short=False)
        unwanted = self._ignored | self._ends if self._position < self._first_end else self._ignored
        if unwanted:
            others = allowed.copy()
            others[[token for token in unwanted if token < len(others)]] = False
            if others.any():  # if the grammar allows only an end, that wins
                allowed = others
        # A grammar mostly allows a few tokens or nearly all, so list the smaller side.
        if 2 * np.count_nonzero(allowed) < len(allowed):
            tokens = allowed.nonzero()[0]
            return tokens, logits[tokens]
        logits = logits.copy()
        logits[(~allowed).nonzero()[0]] = -np.inf
        return None, logits

    def _adjusted(self, logits: Floats, too_short: bool) -> Floats:
        if not (too_short or self._penalties or len(self._biased)):
            return logits
        require_finite(logits.max())  # before a mask or a penalty can hide it
        logits = logits.copy()
        logits[self._biased] += self._biases
        if self._penalties:
            self._penalties.apply(logits)
        if too_short:
            masked = [token for token in self._ends if token < len(logits)]
            if len(masked) == len(logits):
                raise SamplingError("every token ends the answer, so min_tokens cannot be met")
            logits[masked] = -np.inf
        return logits

    def _draw(self, logits: Floats) -> int:
        params = self._params
        tokens = None  # the ids that `weights` stands for; None while that is all of them
        if params.top_k is not None and params.top_k > 0:
            tokens = top_k(logits, params.top_k)
            logits = logits[tokens]
        best = logits[logits.argmax()]
        require_finite(best)
        weights = logits - best
        weights /= min(max(self._temperature, _COLDEST), _HOTTEST)
        np.exp(weights, out=weights)
        if params.top_p is not None and params.top_p < 1:
            kept = top_p(weights, params.top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        if params.min_p:
            kept = (weights >= params.min_p).nonzero()[0]  # the best weight is 1
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        index = _pick(weights, _uniform(self._key, self._position))
        return index if tokens is None else int(tokens[index])


class _Penalties:
    """The repetition penalty covers prompt and answer; presence and frequency, the answer alone."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._repetition = params.repetition_penalty or 1.0
        self._presence = params.presence_penalty or 0.0
        self._frequency = params.frequency_penalty or 0.0
        self._slots = {token: slot for slot, token in enumerate(dict.fromkeys(prompt))}
        self._tokens = np.array(list(self._slots), np.intp)  # [distinct tokens seen]
        self._offsets = np.zeros(len(self._slots))  # [distinct tokens seen], to subtract
        self._answered: set[int] = set()

    def count(self, token: int) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._tokens):
            self._tokens = np.append(self._tokens, token)
            self._offsets = np.append(self._offsets, 0.0)
        self._offsets[slot] += self._frequency + self._presence * (token not in self._answered)
        self._answered.add(token)

    def apply(self, logits: Floats) -> None:
        seen = logits[self._tokens].astype(np.float64)
        seen = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
        logits[self._tokens] = (seen - self._offsets).clip(-_LARGEST, _LARGEST)


def _uniform(key: bytes, position: int) -> float:
    """A number in [0, 1) that depends on its arguments alone, in every release."""
    digest = hashlib.blake2b(key + position.to_bytes(8, "little"), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _clear_pick(weights: list[float], order: list[int], share: float) -> int | None:
    """Like `_pick` among `order`, or None if the answer is close to being its neighbour."""
    running = list(accumulate(map(weights.__getitem__, order)))
    place = bisect(running, (share - _MARGIN) * running[-1])
    return place if running[place] > (share + _MARGIN) * running[-1] else None


def _pick(weights: Floats, share: float) -> int:
    """The index at which the running sum of `weights` passes `share` of their total."""
    if len(weights) <= _BLOCK:
        running = np.add.accumulate(weights, dtype=np.float64)
        return int(running.searchsorted(share * running[-1], side="right"))
    # A running sum is serial and slow, so find the block first.
    running = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    target = share * running[-1]
    block = int(running.searchsorted(target, side="right"))
    before = running[block - 1] if block else 0.0
    share = min((target - before) / (running[block] - before), 1 - 2**-53)
    return block * _BLOCK + _pick(weights[block * _BLOCK : (block + 1) * _BLOCK], share)
