"""Graph replay, sampling on the device, and running out of memory."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from dunnock import ModelConfig, SamplingParams, errors
from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.executor import Capacity
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.sequences import Chunk, Limits
from dunnock.sampling.sampler import Sampler
from tests.backends.torch import networks
from tests.backends.torch.test_ops import program
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy
LIMITS = Limits(n_ctx=128, n_batch=64, n_seq_max=4, kv_type="f32")


def sequences(net, device):
    made = ReferenceProgram(net) if device is None else program(net, device)
    return PagedSequences(net, made, LIMITS)


def extend(target, counts, silent=()):
    """Add tokens to sequences by id. Those in `silent` want no row, and sequence 3 no logits."""
    chunks = []
    for seq_id, count in counts.items():
        start = len(target.tokens(seq_id))
        tokens = [(7 * seq_id + 11 * (start + i)) % networks.TOKENS for i in range(count)]
        outputs = [] if seq_id in silent else [count - 1]
        chunks.append(Chunk(seq_id, start, tokens, outputs, logits=seq_id != 3))
    return [rows.values.copy() for rows in target.forward(chunks)]


def test_replayed_steps_equal_the_reference_whatever_their_padding(fused):
    net, device, recorded = networks.hybrid(logit_scale=2.0, logit_cap=3.0), fused(graphs=True), []

    def counting():
        capture = device.capture()
        return lambda function: recorded.append(1) or capture(function)

    ours, expected = sequences(net, replace(device, capture=counting)), sequences(net, None)
    steps = [
        ({0: 31, 2: 2}, ()),  # not a graph's
        ({2: 1, 0: 1, 1: 1}, ()),  # padded to four, and sequence 1 starts in a replay
        ({3: 1, 0: 1, 1: 1, 2: 1}, (1,)),  # sequence 0 starts a second page
        ({1: 1}, ()),
        ({1: 1, 3: 1, 2: 1}, ()),  # fewer sequences and pages than the buffers last held
        ({0: 1}, ()),
    ]
    for step in steps:
        for got, wanted in zip(extend(ours, *step), extend(expected, *step), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert len(recorded) == 2


@pytest.mark.parametrize("name", ["plain", "fused"])
def test_experts_and_scans_equal_the_reference_step_by_step_and_in_replays(name, request):
    net, device = networks.sparse_hybrid(), request.getfixturevalue(name)
    ours = sequences(net, device(graphs=True) if name == "fused" else device)
    expected = sequences(net, None)
    steps = [
        ({0: 2}, (0,)),  # no row reaches the experts
        ({2: 1, 0: 1, 1: 1}, ()),  # padded to four
        ({3: 1, 0: 1, 1: 1, 2: 1}, (1,)),  # the same graph, with other routes
    ]
    for step in steps:
        for got, wanted in zip(extend(ours, *step), extend(expected, *step), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_the_stand_in_for_capture_refuses_what_a_card_would(fused):
    import torch

    device = fused(graphs=True)
    if device.place.type != "cpu":
        pytest.skip("a card needs no stand-in")
    x, scale = torch.ones(3), [2.0]
    graph = device.capture()(lambda: x * scale[0])
    x += 1
    scale[0] = 100.0
    graph.replay()
    assert graph.result.tolist() == [4, 4, 4]
    with pytest.raises(AssertionError):
        device.capture()(lambda: x * x.sum().item())


def test_a_failed_recording_is_a_clear_error_and_can_be_tried_again(fused):
    import torch

    net, device = networks.hybrid(), fused(graphs=True)
    faults = [torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")]

    capture = device.capture()

    def faulty(function):
        if faults:
            function()
            raise faults.pop()
        return capture(function)

    ours, expected = sequences(net, replace(device, capture=lambda: faulty)), sequences(net, None)
    with pytest.raises(errors.DecodeError, match="ran out of memory while computing a step"):
        extend(ours, {0: 1})
    np.testing.assert_allclose(extend(ours, {0: 1}), extend(expected, {0: 1}), atol=1e-4)


def test_a_contexts_memory_goes_with_it_without_the_collector(fused):
    executor = program(networks.hybrid(), fused(graphs=True)).executor(Capacity(4, 1, 1, "f16"))
    gc.disable()
    try:
        memory = weakref.ref(executor._memory)
        del executor
        assert memory() is None
    finally:
        gc.enable()


def test_a_cache_too_large_for_the_device_is_a_clear_error(device):
    with pytest.raises(errors.ContextBuilderError, match=r"out of memory.*kv_cache_tokens"):
        program(networks.hybrid(), device).executor(Capacity(4, 1, 2**45, "f16"))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 5.00 GB)",
        "shapes cannot be multiplied",
    ],
)
def test_only_exhaustion_is_called_that(message, plain, monkeypatch):
    def fail(self, array):
        raise RuntimeError(message)

    monkeypatch.setattr(type(plain), "upload", fail)
    expected = RuntimeError if "shapes" in message else errors.ModelLoaderError
    with pytest.raises(expected, match=r"shapes|out of memory while loading"):
        program(networks.hybrid(), plain)


def test_weights_that_cannot_fit_are_refused_before_they_are_read(plain, monkeypatch, tmp_path):
    monkeypatch.setattr(type(plain), "available_memory", lambda self: 1000)
    with pytest.raises(errors.ModelLoaderError, match="the weights take"):
        ModelConfig(backend="torch", device="cpu").load(tiny_model(tmp_path))


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_k": 40, "top_p": 0.9, "min_p": 0.02}]
)
def test_a_shortlist_gives_the_draws_of_the_whole_row(options, device):
    from dunnock.backends.torch.shortlist import shortlist

    logits = np.random.default_rng(0).standard_normal((200, 5000), np.float32)
    logits = np.round(logits * 64) / 64  # so that some of the best are tied
    found = 0
    for seed, row in enumerate(logits):
        params = SamplingParams(**{"temperature": 1.5, "seed": seed} | options)
        sampler = Sampler(params, prompt=[1], end_tokens=frozenset())
        if (best := shortlist(device, device.upload(row[None]), sampler.top)) is not None:
            found += 1
            assert best.ids.shape[-1] < 64
            assert best.ids[0, sampler.sample(best.values[0])] == sampler.sample(row)
    assert found > 150


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf, "tie"])
def test_a_row_that_a_shortlist_would_misjudge_comes_back_whole(fault, device):
    from dunnock.backends.torch.shortlist import shortlist

    logits = np.random.default_rng(0).standard_normal((2, 500), np.float32)
    assert shortlist(device, device.upload(logits), 5) is not None
    logits[1, 100:120] = 9 if fault == "tie" else fault
    assert shortlist(device, device.upload(logits), 5) is None
