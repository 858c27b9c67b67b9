import dataclasses
import json
import math
import pickle

import numpy as np
import pytest

from dunnock.errors import BadModel, InvalidRequest
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.sampling.params import SamplingParams, read_defaults, resolve
from tests.text.vocabularies import gguf_with

BAD = {
    "max_tokens": [-1, 1.5, "3", True, 10**5000],
    "min_tokens": [-1, 2.0],
    "temperature": [-0.1, math.nan, math.inf, "hot", True, np.True_, 10**400],
    "top_k": [-2, 0.5],
    "top_p": [1.1, -0.1, np.float32("nan")],
    "min_p": [1.1],
    "seed": [2**64, -(2**63) - 1, 1.0],
    "n": [0, 129],
    "stop": ["", [""], [1], b"x", 5, ["x"] * 65, "x" * 1025, "\ud800"],
    "stop_token_ids": [[-1], "1", 1, [True], [1] * 1025],
    "ignore_eos": [1, "false"],
    "repetition_penalty": [0, -1],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "logit_bias": [[1], {"x": 1}, {"-1": 1}, {1: 101}, {1: math.nan}, {1: 1, "1": 2}],
    "logprobs": [-1, 101, True],
    "prompt_logprobs": [101],
    "json_schema": ["{", [], 5, False, {"a": {1}}, {"const": "x" * 2**18}, {"const": "\ud800"}],
    "regex": [5, b"a", "a" * (2**18 + 1), "\ud800"],
    "choices": ["ab", [], [1], ["a"] * 10_001, ["a" * 2**17] * 3],
    "grammar": [5],
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(InvalidRequest, match=name) as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name


def test_min_tokens_cannot_pass_max_tokens():
    with pytest.raises(InvalidRequest, match="max_tokens"):
        SamplingParams(min_tokens=3, max_tokens=2)


def test_values_as_users_give_them_become_plain_ones():
    given = SamplingParams(
        temperature=np.float32(0.5),
        top_k=np.int64(3),
        stop="end",
        stop_token_ids=np.array([1, 2]),
        logit_bias={"7": 1},
        ignore_eos=np.True_,
    )
    assert given == SamplingParams(
        temperature=0.5,
        top_k=3,
        stop=["end"],
        stop_token_ids=[1, 2],
        logit_bias={7: 1.0},
        ignore_eos=True,
    )
    assert json.loads(json.dumps(dataclasses.asdict(given)))["stop"] == ["end"]
    assert {pickle.loads(pickle.dumps(given))} == {given}
    assert SamplingParams(**dict.fromkeys(BAD)) == SamplingParams()


def test_the_request_wins_over_the_model_and_the_model_over_the_fallback():
    params = resolve(SamplingParams(temperature=0), SamplingParams(temperature=1, top_k=0), 10)
    assert (params.temperature, params.top_k, params.top_p) == (0, 0, 0.9)
    first, second = (resolve(SamplingParams(), SamplingParams(), 10) for _ in range(2))
    assert (first.temperature, first.top_k, first.max_tokens) == (0.7, 40, None)
    assert first.seed != second.seed
    assert resolve(SamplingParams(seed=0), SamplingParams(), 10).seed == 0


@pytest.mark.parametrize("options", [{"stop_token_ids": [10]}, {"logit_bias": {10: 1}}])
def test_token_ids_must_be_in_the_vocabulary(options):
    with pytest.raises(InvalidRequest, match="token 10"):
        resolve(SamplingParams(**options), SamplingParams(), 10)


def folder_defaults(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return read_defaults(open_checkpoint(folder, weights=False))


def test_defaults_from_a_folder(tmp_path, caplog):
    settings = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert folder_defaults(tmp_path, **settings, max_new_tokens=5) == SamplingParams(**settings)
    assert folder_defaults(tmp_path, **settings, do_sample=False, num_beams=1).temperature == 0
    assert folder_defaults(tmp_path, top_k=20.0).top_k == 20
    assert not caplog.text
    folder_defaults(tmp_path, no_repeat_ngram_size=3, bad_words_ids=[[1], [2, 3]])
    assert "no_repeat_ngram_size" in caplog.text and "bad_words_ids" in caplog.text
    with pytest.raises(BadModel, match="top_p"):
        folder_defaults(tmp_path, top_p=7)


def test_defaults_from_a_gguf():
    checkpoint = gguf_with(
        {"general.sampling.temp": float(np.float32(0.6)), "general.sampling.top_k": 20}
    )
    assert read_defaults(checkpoint) == SamplingParams(temperature=0.6, top_k=20)
