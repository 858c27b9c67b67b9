import json
import statistics

import pytest

from dunnock.backends.reference.executor import ReferenceExecutor
from tests.cli.commands import dunnock
from tests.contexts import tiny_folder


def test_it_times_the_work_that_was_asked_for(monkeypatch):
    steps, forward = [], ReferenceExecutor.forward

    def spy(executor, step):
        steps.append((len(step.tokens), int(step.positions[0]), step.logits))
        return forward(executor, step)

    monkeypatch.setattr(ReferenceExecutor, "forward", spy)
    flags = ("--prompt", 300, "--generate", 2, "--depth", 10, "--batch", 2, "--json")
    result = json.loads(dunnock("bench", *flags).out)
    prefill, decode = [(512, 10, 1), (88, 222, 1)], [(2, 10, 2), (2, 11, 2)]
    assert steps == [(20, 0, 2), *prefill * 4, *decode * 4]
    for phase in ("prefill", "decode"):
        runs = result[f"{phase}_runs"]
        assert len(runs) == 3 and result[f"{phase}_tokens_per_second"] == statistics.mean(runs)


def test_a_phase_can_be_skipped():
    code, out, _ = dunnock("bench", "--prompt", 0, "--generate", 2)
    assert code == 0 and out.startswith("decode") and out.count("\n") == 1


def test_mistakes():
    assert "nothing to time" in dunnock("bench", "--prompt", 0, "--generate", 0).err
    assert "513 tokens" in dunnock("bench", "--depth", 1).err
    assert "for the cpu backend" in dunnock("bench", "--profile").err


@pytest.mark.heavy
def test_a_profile_counts_the_matmuls_of_the_timed_runs():
    flags = ("--backend", "cpu", "--prompt", 10, "--generate", 2, "--profile")
    result = json.loads(dunnock("bench", *flags, "--json").out)
    config = json.loads((tiny_folder() / "config.json").read_text())
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    head = result["operations"]["decode"][f"F32 {vocabulary}x{width}"]
    assert head["multiply_adds"] == 3 * 2 * vocabulary * width
    assert "attention" in result["operations"]["prefill"]
    assert all(rate > 0 for rate in result["ceilings"].values())
    assert "This machine reads" in dunnock("bench", *flags).out
