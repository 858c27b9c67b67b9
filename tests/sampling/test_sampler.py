import numpy as np
import pytest

from dunnock.errors import SamplingError
from dunnock.sampling.params import SamplingParams, resolve
from dunnock.sampling.sampler import Sampler

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PLAIN = SamplingParams(temperature=1, top_k=0, top_p=1)
FILTERS = [
    {},
    {"temperature": 0.5, "top_k": 5},
    {"temperature": 2, "top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 1.5},
]


def sampler(prompt=(), ends=(), choice=0, **options):
    params = resolve(SamplingParams(**{"seed": 1, **options}), PLAIN, 10**6)
    return Sampler(params, prompt=prompt, end_tokens=frozenset(ends), choice=choice)


def answer(chooser, logits, count):
    tokens = []
    for _ in range(count):
        tokens.append(chooser.sample(np.asarray(logits, np.float32)))
        chooser.accept(tokens[-1])
    return tokens


def peaked(size):
    """Logits whose mass is on 12 scattered tokens, and those tokens."""
    rng = np.random.default_rng(size)
    logits = rng.normal(-40, 1, size).astype(np.float32)
    likely = rng.choice(size, 12, replace=False)
    logits[likely] = rng.normal(0, 1, 12)
    return logits, likely.tolist()


def assert_draws_follow(probabilities, logits, prompt, options):
    draws = 2000
    tokens = [sampler(prompt, choice=i, **options).sample(logits) for i in range(draws)]
    counts, wanted = np.bincount(tokens, minlength=len(logits)), draws * probabilities
    assert not counts[wanted < 1e-3].any()
    assert (abs(counts - wanted) <= 4 * np.sqrt(wanted)).all()


@pytest.mark.parametrize("size", [16, 5000])
@pytest.mark.parametrize("options", FILTERS)
def test_draws_follow_a_sorting_oracle(size, options):
    logits, likely = peaked(size)
    scores = logits.astype(np.float64)
    for token in likely[:4]:
        scores[token] *= options.get("repetition_penalty", 1) ** -np.sign(scores[token])
    order = np.argsort(-scores)[: options.get("top_k")]
    weights = np.exp(scores[order] / options.get("temperature", 1))
    weights[np.cumsum(weights) - weights >= options.get("top_p", 1) * weights.sum()] = 0
    weights[weights < options.get("min_p", 0) * weights[0]] = 0
    probabilities = np.bincount(order, weights / weights.sum(), size)
    assert_draws_follow(probabilities, logits, likely[:4], options)


@pytest.mark.heavy
@pytest.mark.parametrize("options", FILTERS)
def test_draws_follow_transformers(options):
    import torch
    import transformers

    logits, likely = peaked(5000)
    scores = torch.tensor(logits)[None]
    for name, processor in {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": lambda value: transformers.TemperatureLogitsWarper(float(value)),
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([likely[:4]]), scores)
    assert_draws_follow(scores.softmax(-1)[0].numpy(), logits, likely[:4], options)


def test_a_draw_depends_on_seed_choice_and_position_alone():
    flat = np.zeros(1000, np.float32)
    tokens = answer(sampler(), flat, 6)
    assert tokens == [337, 571, 347, 870, 729, 292]  # the same in every release
    resumed = sampler(prompt=tokens[:3])
    assert [resumed.sample(flat), resumed.sample(flat)] == [tokens[3]] * 2
    assert answer(sampler(choice=1), flat, 6) != tokens != answer(sampler(seed=-1), flat, 6)


def test_draws_along_an_answer_are_uniform():
    counts = np.bincount(np.array(answer(sampler(), np.zeros(3000), 3000)) // 300)
    assert abs(counts - 300).max() < 60


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_the_lowest_id_wins_a_tie(options):
    assert answer(sampler(**options), [0, 2, 2, 1], 9) == [1] * 9


def test_presence_and_frequency_count_the_answer_but_not_the_prompt():
    logits, options = [3, 2.2, 0], {"temperature": 0, "prompt": [0] * 9}
    assert answer(sampler(presence_penalty=1, **options), logits, 5) == [0, 1, 0, 0, 0]
    assert answer(sampler(frequency_penalty=0.5, **options), logits, 5) == [0, 0, 1, 0, 1]
    both = sampler(presence_penalty=1, repetition_penalty=1.1, **options)
    assert answer(both, logits, 3) == [0, 1, 0]


def test_bias_leaves_the_callers_logits_alone():
    logits = np.array([9, 0, 0], np.float32)
    assert answer(sampler(logit_bias={2: 100}), logits, 3) == [2] * 3
    assert logits.tolist() == [9, 0, 0]


def test_min_tokens_masks_whatever_ends_the_answer():
    chooser = sampler(prompt=[2], ends=[0, 99], stop_token_ids=[1], min_tokens=2, temperature=0)
    assert answer(chooser, [3, 2, 1], 3) == [2, 2, 0]
    assert [chooser.ends(token) for token in range(3)] == [True, True, False]
    ignoring = sampler(ends=[0], stop_token_ids=[1], ignore_eos=True)
    assert [ignoring.ends(token) for token in range(3)] == [False, True, False]
    with pytest.raises(SamplingError, match="min_tokens"):
        answer(sampler(ends=[0, 1], min_tokens=1), [0, 0], 1)


@pytest.mark.parametrize("options", [*FILTERS, {"temperature": 0}, {"min_tokens": 1}])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_must_be_finite(options, bad):
    for token in (0, 8999):
        logits = np.zeros(9000, np.float32)
        logits[token] = bad
        with pytest.raises(SamplingError, match="finite"):
            sampler(ends=[token], **options).sample(logits)


@pytest.mark.parametrize("name", ["temperature", "repetition_penalty"])
@pytest.mark.parametrize("value", [1e-300, 1e300])
def test_extreme_settings_still_give_a_token(name, value):
    chooser = sampler(prompt=[0, 1, 2], ends=[3], min_tokens=9, **{name: value})
    assert set(answer(chooser, [3e38, -3e38, 1, 5], 9)) <= {0, 1, 2}


@pytest.mark.parametrize("top_p", [0, 0.5, 0.9, 1])
@pytest.mark.parametrize("temperature", [0, 0.002, 0.7, 900])
def test_a_short_row_gives_the_token_that_a_long_one_does(temperature, top_p):
    """The first is estimated in float64. Ties and near ties are where the two could differ."""
    rng, row = np.random.default_rng(0), np.full(100, -1e30, np.float32)
    for choice in range(300):
        row[:64] = np.round(rng.normal(0, 2, 64), choice % 3) + rng.normal(0, 1e-6, 64)
        top_k = (1, 4, 40, 64)[choice % 4]
        chooser = sampler(choice=choice, temperature=temperature, top_k=top_k, top_p=top_p)
        assert chooser.sample(row[:64]) == chooser.sample(row)
