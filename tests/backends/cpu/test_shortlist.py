import numpy as np
import pytest

from dunnock import machine
from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.cpu.kernels.top_k import MOST_TOP_K
from dunnock.backends.cpu.recorder import stride_of
from dunnock.backends.cpu.shortlist import Shortlist
from tests.backends.cpu.harness import isas, normal


def as_logits(values):
    """Laid out as the head writes them, with NaN between the rows."""
    rows, width = values.shape
    memory = machine.allocate(rows * stride_of(width))
    memory[:] = 0xFF
    logits = memory.view(np.float32).reshape(rows, -1)[:, :width]
    logits[:] = values
    return logits


@pytest.mark.parametrize("isa", isas())
@pytest.mark.parametrize("width", [1, 31, 64, 129, 5000, 49152])
def test_it_is_the_start_of_a_stable_sort(isa, width):
    values = np.round(normal(np.random.default_rng(width), 9, width) * 16) / 16  # with ties
    values[0].sort()
    values[1] = (values[1] - 10) * 1e37
    shortlist = Shortlist(isa, len(values), width, None)
    for top in {min(top, width) for top in (1, 2, 40, MOST_TOP_K)}:
        ids = np.sort(np.argsort(-values, kind="stable")[:, :top])
        found = shortlist(as_logits(values), top)
        np.testing.assert_array_equal(found.ids, ids)
        np.testing.assert_array_equal(found.values, np.take_along_axis(values, ids, 1))


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf, "flat", "too many"])
def test_rows_come_back_whole_where_it_cannot_serve(fault):
    values = normal(np.random.default_rng(0), 3, 1001)
    shortlist, spoiled = Shortlist(supported()[0], 3, 1001, None), as_logits(values)
    if fault == "flat":
        spoiled[1] = 0
    elif fault != "too many":
        spoiled[1, -1] = fault
    assert shortlist(spoiled, MOST_TOP_K + 1 if fault == "too many" else 5).values is spoiled
    assert shortlist(as_logits(values), 5).ids.shape == (3, 5)
