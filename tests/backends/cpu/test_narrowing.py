from dataclasses import replace

import numpy as np
import pytest

from dunnock.backends.cpu.jit.isa import supported
from dunnock.backends.cpu.plan import observer
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.executor import Capacity, Step
from dunnock.formats.tensor import Tensor
from dunnock.models.ops import Linear
from tests.backends.cpu.harness import cpu, network, normal
from tests.backends.cpu.test_attention import heads

LENGTHS = [300, 1, 40]
ROWS = sum(LENGTHS)
CHOICES = {
    "none": [],
    "last of each": [299, 300, 340],
    "across sequences": list(range(270, 330)),
    "shuffled": np.random.default_rng(0).permutation(ROWS)[:50].tolist(),
    "early in a long one": [3],
}


def sharing_network(first):
    """Two layers, of which the second reads the first's keys and values if it can."""
    random = np.random.default_rng(1)
    names = {"queries": 64, "keys": 32, "values": 32, "mixed": 64}
    linears = [Linear(Tensor.of(x, normal(random, rows, 64) / 8)) for x, rows in names.items()]

    def layers(ops, x, first, second, *linears):
        x = ops.attention(*(ops.linear(x, linear) for linear in linears[:3]), first)
        y = ops.attention(x, None, None, second) if first.causal else x
        return ops.linear(y, linears[3], residual=x)

    second = replace(first, source=first) if first.causal else None
    return network(normal(random, ROWS, 64), 64, layers, first, second, *linears)


def forward(program, outputs):
    arrays = {
        "tokens": np.arange(ROWS),
        "positions": np.concatenate([np.arange(length) for length in LENGTHS]),
        "token_types": np.zeros(ROWS),
        "offsets": np.cumsum([0, *LENGTHS]),
        "pages": np.arange(30).reshape(3, 10),
        "slots": np.arange(3),
        "outputs": outputs,
    }
    step = Step(**{name: np.array(x, np.int32) for name, x in arrays.items()}, logits=0)
    return program.executor(Capacity(ROWS, 3, 30, "f32")).forward(step).hidden


@pytest.mark.parametrize("options", [{}, {"window": 70}, {"causal": False}], ids=str)
def test_a_row_has_the_same_bits_whichever_others_are_wanted(options):
    net = sharing_network(heads(4, 2, 16, **options))
    program = cpu(net, supported()[0], exact=True)
    whole = forward(program, range(ROWS))
    np.testing.assert_allclose(whole, forward(ReferenceProgram(net), range(ROWS)), atol=3e-5)
    for outputs in CHOICES.values():
        np.testing.assert_array_equal(forward(program, outputs), whole[outputs])


def test_only_keys_and_values_are_computed_for_rows_that_are_not_wanted():
    launches = []
    token = observer.set(lambda stage, seconds: launches.extend(stage))
    try:
        forward(cpu(sharing_network(heads(4, 2, 16)), supported()[0]), CHOICES["last of each"])
    finally:
        observer.reset(token)
    counts = {x.matmul[0].tensor.name: int(x.count[0]) for x in launches if x.matmul}
    assert counts == {"queries": 3, "keys": ROWS, "values": ROWS, "mixed": 3}
