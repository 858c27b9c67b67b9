"""The label and probability of `dunnock batch --prompt --choices`."""

import math
from pathlib import Path

import pytest

from dunnock import LLM, SamplingParams, Tokenizer
from tests.cli import commands
from tests.cli.commands import typed
from tests.contexts import tiny_folder
from tests.jobs.batches import results
from tests.jobs.tables import cells, label
from tests.talking import HARMONY, script, talker
from tests.templates import IMITATIONS

TEXTS = ["the bird", "Hello world", "x" * 70]
TABLE = "\n".join(["Review", *TEXTS])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flags(choices):
    return [word for choice in choices for word in ("--choices", choice)]


def shares(llm, text, choices, *, before="", end=False):
    """From the log-probabilities of whole prompts, one for each choice."""
    chat = llm.chat([{"role": "user", "content": text}], SamplingParams(max_tokens=1))
    start = chat.prompt_token_ids + llm.tokenizer.encode(before, add_special=False)
    weights = {}
    for choice in choices:
        tokens = start + llm.tokenizer.encode(choice + "<|im_end|>" * end, add_special=False)
        [scored] = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
        weights[choice] = math.exp(sum(x.logprob for x in scored.prompt_logprobs[len(start) :]))
    return {choice: weight / sum(weights.values()) for choice, weight in weights.items()}


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_folder(), backend="reference", kv_type="f32") as llm:
        yield llm


@pytest.mark.parametrize(
    ("choices", "end"),
    [
        (["x", "y", "z", "x"], False),
        (["xyq", "xyz", "xzz", "qqq", "é!"], False),
        (["1", "10", "2", "3"], True),
        (["", "x"], True),
        (["only"], False),
    ],
)
def test_the_likeliest_choice_and_its_share(llm, choices, end):
    label(TABLE, *flags(choices))
    for text, answer, probability, error in cells()[1:]:
        expected = shares(llm, text, choices, end=end)
        assert (answer, error) == (max(expected, key=expected.get), "")
        assert float(probability) == pytest.approx(expected[answer], abs=1e-4)


def test_a_steered_answer_has_the_models_own_probability(llm):
    for choice in "xy":
        [token] = llm.tokenizer.encode(choice, add_special=False)
        label(TABLE, *flags("xy"), "--logit-bias", f"{token}=100", out=f"{choice}.csv")
        for text, answer, probability, _ in cells(f"{choice}.csv")[1:]:
            assert answer == choice
            assert float(probability) == pytest.approx(shares(llm, text, "xy")[choice], abs=1e-4)


@pytest.mark.parametrize(
    ("more", "why"),
    [
        (("--max-tokens", 2), "cut off at 2 tokens"),
        (("--max-tokens", 2, "--temperature", 1), "cut off at 2 tokens"),
        (("--stop", "q"), "stopped before it was a choice"),
        (("--choices", "z" * 600), "the longest choice"),
    ],
)
def test_part_of_a_choice_is_no_answer(more, why):
    label("Review\na", *flags(["xqxq", "yqyq"]), *more)
    assert cells()[1][1:3] == ["", ""]
    assert why in cells()[1][3]


@pytest.mark.parametrize("is_harmony", [False, True])
def test_choices_are_scored_after_reasoning(tmp_path, monkeypatch, is_harmony):
    if is_harmony:
        model = talker(tmp_path / "model", IMITATIONS["gpt-oss"], "special", HARMONY)
        before = (
            "<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final<|message|>"
        )
    else:
        model, before = talker(tmp_path / "model"), "<think>x</think>\n\n"
    monkeypatch.setattr(commands, "tiny_folder", lambda: model)
    script(monkeypatch, Tokenizer.load(model), f"{before}x")
    label("Review\na", *flags("xyz"))
    with LLM(model, backend="reference", kv_type="f32") as llm:
        expected = shares(llm, "a", "xyz", before=before)
    [_, answer, probability, _] = cells()[1]
    assert answer == max(expected, key=expected.get)
    assert float(probability) == pytest.approx(expected[answer], abs=1e-4)
    label("Review\na", *flags("xyz"), "--no-think", out="direct.csv")
    assert cells("direct.csv")[1][2] not in ("", probability)


@pytest.mark.heavy
def test_against_transformers(smollm):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    texts = ["Loved it, works perfectly.", "Broke after two days."]
    Path("in.csv").write_text("\n".join(["Review", *texts]))
    cases = [
        (["good", "bad"], []),
        (["very good", "very bad", "not so good", "not so bad"], []),
        (["good", "good value", "bad"], [tokenizer.eos_token_id]),
    ]
    for number, (choices, end) in enumerate(cases):
        out = Path(f"{number}.jsonl")
        exact = ("--precision", "f32", "--kv-type", "f32", *flags(choices))
        typed("batch", smollm, "in.csv", "--prompt", "Good or bad? {Review}", "-o", out, *exact)
        for text, row in zip(texts, results(out), strict=True):
            messages = [{"role": "user", "content": f"Good or bad? {text}"}]
            start = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
            totals = []
            for choice in choices:
                tokens = tokenizer.encode(choice) + end
                with torch.no_grad():
                    logits = model(torch.tensor([start + tokens])).logits[0, len(start) - 1 :]
                totals.append(logits.log_softmax(-1)[range(len(tokens)), tokens].sum())
            expected = torch.stack(totals).softmax(0)
            assert row["answer"] == choices[expected.argmax()]
            assert row["probability"] == pytest.approx(expected.max().item(), abs=1e-3)
