"""Adapters on each implementation of the operations, beside recorded graphs."""

import numpy as np
import pytest

from dunnock import LLM
from dunnock.core.sequences import Chunk
from tests.adapters import tiny_adapter
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy


def two_steps(base, sources, backend):
    """The first step's outputs are not in its tokens' order, and the second only decodes."""
    options = {"precision": "f32", "kv_cache_tokens": 256, "max_model_len": 64, "max_concurrent": 3}
    with LLM(base, adapters=sources, backend=backend, **options) as llm:
        owners = llm.adapters["a"], None, llm.adapters["b"]
        first = [Chunk(i, 0, [5, 9], [0, 1], i > 0, adapter=own) for i, own in enumerate(owners)]
        second = [Chunk(i, 2, [7], [0], adapter=own) for i, own in enumerate(owners)]
        forward = llm.engine.context.sequences.forward
        return [rows.values.copy() for chunks in (first, second) for rows in forward(chunks)]


@pytest.mark.parametrize("kernels", ["plain", "fused"])
def test_mixed_adapters_equal_the_reference(kernels, request, tmp_path, monkeypatch):
    found = request.getfixturevalue(kernels)
    device = found(graphs=True) if kernels == "fused" else found
    monkeypatch.setattr("dunnock.backends.torch.model.choose", lambda config: device)
    base = tiny_model(tmp_path / "base", attention_bias=True, num_hidden_layers=1)
    sources = {
        "a": tiny_adapter(tmp_path / "a", base, use_dora=True),
        "b": tiny_adapter(tmp_path / "b", base, 1, targets="k_proj|down_proj|lm_head"),
    }
    ours, expected = (two_steps(base, sources, backend) for backend in ("torch", "reference"))
    for got, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3)
