"""The model's own log-probabilities, before temperature, penalties and masks."""

import math
from dataclasses import dataclass

import numpy as np

from dunnock.sampling.filters import Floats, require_finite, top_k


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability. `top` has the likeliest (token id, logprob) pairs, best first."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


def logprob_of(logits: Floats, token: int, top: int) -> Logprob:
    """The entry for `token` under logits [vocabulary], with its `top` likeliest alternatives."""
    best = logits.max()
    require_finite(best)
    require_finite(logits.min())
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - best
        log_total = math.log(np.exp(weights, out=weights).sum())

    def logprob(index: int) -> float:
        return float(logits[index]) - float(best) - log_total

    others = [(other, logprob(other)) for other in top_k(logits, top).tolist()] if top else []
    return Logprob(int(token), logprob(token), tuple(sorted(others, key=lambda pair: -pair[1])))
