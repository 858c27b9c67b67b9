import math

import numpy as np
import pytest

from dunnock.errors import SamplingError
from dunnock.sampling.logprobs import logprob_of


def test_logprobs_equal_a_float64_log_softmax():
    logits = np.random.default_rng(0).normal(900, 5, 50_000).astype(np.float32)
    wanted = logits - np.logaddexp.reduce(logits.astype(np.float64))
    entry = logprob_of(logits, np.int64(7), 5)
    assert (entry.token_id, entry.logprob) == (7, pytest.approx(wanted[7], abs=1e-5))
    best = np.argsort(-logits, kind="stable")[:5]
    assert entry.top == tuple((token, pytest.approx(wanted[token], abs=1e-5)) for token in best)
    assert logprob_of(logits, 7, 0).top == ()


@pytest.mark.filterwarnings("error")
def test_logprobs_are_finite_or_refused():
    entry = logprob_of(np.array([3e38, -3e38], np.float32), 1, 5)
    assert [math.isfinite(logprob) for _, logprob in entry.top] == [True, True]
    for bad in (np.nan, np.inf, -np.inf):
        with pytest.raises(SamplingError):
            logprob_of(np.array([0, bad], np.float32), 0, 1)
