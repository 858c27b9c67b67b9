"""The prefix cache on models that keep states: what is computed, and that nothing changes."""

import numpy as np
import pytest

from dunnock import ModelConfig, SamplingParams, Scheduler
from tests.contexts import (
    STATEFUL,
    alone,
    before_each_pass,
    feed,
    load,
    new_context,
    random_tokens,
    tiny_folder,
)

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)


class Watched:
    def __init__(self, model, n_ctx=8192):
        self.model, self.steps = model, []
        self.scheduler = Scheduler(new_context(model, n_ctx, 512, 8))
        before_each_pass(self.scheduler.context, self.steps.append)

    def run(self, *prompts, params=GREEDY):
        """The requests, and how many tokens the backend computed for them, replays included."""
        self.steps.clear()
        requests = [self.scheduler.submit(prompt, params) for prompt in prompts]
        self.scheduler.run_to_completion()
        self.scheduler.context.sequences.audit()
        for request in requests:
            assert request.logprobs == alone(self.model, request.prompt_tokens, params).logprobs
        return requests, sum(len(step.tokens) for step in self.steps)


@pytest.fixture(params=STATEFUL)
def watched(request):
    return Watched(load("cpu", kind=request.param))


def test_the_next_turn_of_a_long_chat_computes_little_more_than_the_last_exchange(
    template, tmp_path
):
    for file in tiny_folder(kind="hybrid").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "chat_template.jinja").write_text(template("qwen3.5"))
    watched = Watched(ModelConfig().load(tmp_path))
    encode = watched.model.chat_template.encode
    story = " ".join(np.random.default_rng(0).choice(["the", "bird", "sings", "and"], 1990))
    messages = [{"role": "system", "content": "Hello"}, {"role": "user", "content": story}]
    earlier = encode(messages)
    assert watched.run(earlier)[1] > 2000

    for turn in range(12):  # each of another length, so that turns end all over a page
        messages.append({"role": "assistant", "content": "Hmm</think>Once upon a time"})
        messages.append({"role": "user", "content": "and" + " the" * turn})
        prompt = encode(messages)
        assert prompt[: len(earlier)] != earlier  # the template has rewritten the last turn
        computed = watched.run(prompt)[1] - (GREEDY.max_tokens - 1)
        assert computed < len(prompt) - len(earlier) + 96
        earlier = prompt


def test_questions_that_arrive_together_compute_their_document_once(watched):
    prompts = [random_tokens(2000) + random_tokens(100, seed) for seed in range(1, 7)]
    requests, computed = watched.run(*prompts)
    assert [request.cached_tokens for request in requests] == [0] + [1984] * 5
    assert computed == 1984 + 6 * (116 + 7)


def test_questions_that_come_one_by_one_learn_where_their_document_ends(watched):
    prompts = [random_tokens(2000) + random_tokens(200, seed) for seed in range(1, 5)]
    computed = [watched.run(prompt)[1] - 7 for prompt in prompts]
    assert computed == [2200, 2200 - 1536, 216, 216]


def test_chats_share_their_first_message(watched):
    prompts = [[*random_tokens(200), 2, *random_tokens(200, seed), 2, 1] for seed in (1, 2)]
    assert [watched.run(prompt)[0][0].cached_tokens for prompt in prompts] == [0, 192]


def test_choices_share_their_prompt(watched):
    params = SamplingParams(n=4, seed=1, max_tokens=6, temperature=2, ignore_eos=True, logprobs=0)
    assert watched.run(random_tokens(300), params=params)[1] == 288 + 4 * (12 + 5)


def test_a_preempted_answer_resumes_from_a_snapshot(watched):
    watched = Watched(watched.model, n_ctx=1100)
    params = SamplingParams(max_tokens=540, temperature=0, ignore_eos=True, logprobs=0)
    _, computed = watched.run(random_tokens(20, 1), random_tokens(20, 2), params=params)
    assert watched.scheduler.stats().preemptions == 1
    assert computed == 2 * 559 + 550 - 512


@pytest.mark.parametrize("room", [0, 1, 3])
def test_snapshots_stay_under_their_cap(watched, monkeypatch, room):
    watched.run(random_tokens(100))
    cap = int(watched.scheduler.context.sequences.slots.snapshots.nbytes * (room + 0.5))
    monkeypatch.setattr("dunnock.core.snapshots.MOST_BYTES", cap)
    watched = Watched(watched.model)
    prompts = [random_tokens(100, seed) for seed in range(5)]
    watched.run(*prompts)
    assert watched.scheduler.context.sequences.slots.snapshots.nbytes <= cap
    hits = [watched.run(prompt)[0][0].cached_tokens for prompt in reversed(prompts)]
    assert hits == [96] * room + [0] * (5 - room)


def test_truncating_replays_from_the_nearest_snapshot_and_only_when_needed(watched):
    context, tokens = watched.scheduler.context, random_tokens(1300)
    expected = feed(new_context(watched.model, 2048), [*tokens[:1100], 9])
    feed(context, tokens)
    for replayed in (1100 - 1024, 0):
        watched.steps.clear()
        context.truncate(0, 1100)
        assert not watched.steps
        np.testing.assert_array_equal(feed(context, [9]), expected)
        assert sum(len(step.tokens) for step in watched.steps) == replayed + 1


def test_a_restored_state_reaches_no_other_sequence(watched):
    context, tokens = watched.scheduler.context, random_tokens(96)
    other = new_context(watched.model)
    feed(other, random_tokens(96, 1))
    context.sequences.restore(7, tokens, memoryview(other.sequences.dump(0)))
    for _ in range(2):
        watched.run([*tokens, 5, 6])


def test_inference_on_a_bare_context_computes_a_repeated_prompt_once(watched):
    context, prompt = watched.scheduler.context, random_tokens(400)
    text = context.inference(prompt, max_tokens=4)
    watched.steps.clear()
    assert context.inference(prompt, max_tokens=4) == text
    assert len(watched.steps[0].tokens) == 400 - 384
