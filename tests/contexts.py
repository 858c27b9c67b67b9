"""Tiny models and contexts on them, for tests of the layer and the engine."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from dunnock import ModelConfig, Scheduler
from dunnock.engine.speculation import Speculation
from dunnock.export.quantize import write_gguf
from tests.tiny import tiny_model

BUILT_IN = ["reference", "cpu"]
BACKENDS = [*BUILT_IN, *(pytest.param(b, marks=pytest.mark.heavy) for b in ("torch", "llamacpp"))]
STATEFUL = ["windowed", "hybrid"]
MODELS = [
    pytest.param(
        (backend, kind),
        marks=()
        if backend == "cpu" or (backend, kind) == ("reference", "plain")
        else pytest.mark.heavy,
    )
    for backend in (*BUILT_IN, "torch", "llamacpp")
    for kind in ("plain", *STATEFUL)
]
VOCABULARY = 320
_FOLDER = tempfile.TemporaryDirectory(prefix="dunnock-tests-")


_KINDS = {
    "plain": {},
    "wide": {"family": "qwen3"},  # its heads are a block of q8_0
    # No layer of this has pages.
    "windowed": {
        "family": "mistral",
        "sliding_window": 40,
        "head_dim": 32,
        "max_position_embeddings": 4096,
    },
    "hybrid": {"family": "qwen35", "max_position_embeddings": 4096},
    "encoder": {"family": "bert"},
}


def tiny_folder(seed=0, kind="plain"):
    return _tiny_folder(seed, kind)


@cache
def _tiny_folder(seed, kind):
    return tiny_model(Path(_FOLDER.name) / f"{kind}-{seed}", seed=seed, **_KINDS[kind])


@cache
def load(backend="reference", seed=0, kind="plain", **config):
    if backend not in BUILT_IN:  # the tolerances here are float32's
        config = {"device": "cpu", "threads": 1} | config
    source = _tiny_gguf(seed, kind) if backend == "llamacpp" else tiny_folder(seed, kind)
    return ModelConfig(backend=backend, **config).load(source)


@cache
def _tiny_gguf(seed, kind):
    path, folder = Path(_FOLDER.name) / f"{kind}-{seed}.gguf", tiny_folder(seed, kind)
    if kind == "windowed":  # llama.cpp ignores Mistral's window
        folder = tiny_model(
            path.with_suffix(".gemma"), "gemma3", seed, max_position_embeddings=4096
        )
    write_gguf(folder, path, "F32")
    return path


def new_context(model, n_ctx=512, n_batch=128, n_seq_max=4, kv_type="auto"):
    builder = model.context().with_n_ctx(n_ctx).with_n_batch(n_batch)
    return builder.with_n_seq_max(n_seq_max).with_kv_type(kv_type).build()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


def feed(context, tokens, seq_id=0):
    """Append tokens to a sequence, and return the logits of the last."""
    for start in range(0, len(tokens), context.max_batch_len):
        batch = context.new_batch()
        first = len(context.tokens(seq_id))
        for pos, token in enumerate(tokens[start : start + context.max_batch_len], first):
            batch.add(token, pos, seq_ids=[seq_id], logits=True)
        context.decode(batch)
    return context.logits(batch.n_tokens - 1)


def alone(model, tokens, params):
    """The finished request, from a scheduler that has seen nothing else."""
    scheduler = Scheduler(new_context(model, n_ctx=model.max_model_len, n_batch=512))
    request = scheduler.submit(tokens, params)
    scheduler.run_to_completion()
    return request


def assert_same(model, got, expected):
    """Bit for bit on the CPU backend. NumPy's sums depend on the shape of the batch."""
    if model.config.backend == "cpu":
        np.testing.assert_array_equal(got, expected)
    else:
        np.testing.assert_allclose(got, expected, atol=5e-3)


def before_each_pass(context, hook):
    """Call `hook(step)` where the backend is about to compute a step."""
    executor = context.sequences.executor
    forward = executor.forward

    def hooked(step):
        hook(step)
        return forward(step)

    executor.forward = hooked


def draft_with(scheduler, drafter):
    scheduler._batcher.policy.speculation = drafter and Speculation(drafter)
