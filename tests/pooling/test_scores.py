"""Classifiers, rerankers and rewards."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from dunnock import SamplingParams
from dunnock.errors import BadModel, ContextLengthExceeded, InvalidRequest
from dunnock.formats.checkpoint import GgufCheckpoint
from dunnock.models.classifier import Classifier
from dunnock.pooling.files import read_recipe
from dunnock.pooling.inputs import Pair
from dunnock.pooling.recipe import Recipe
from tests.pooling.folders import (
    CLOSE,
    OPEN,
    PAIR_PROMPT,
    TEXTS,
    classifier,
    close,
    framed,
    opened,
    rows_of,
    softmax,
    with_yes_and_no,
)
from tests.tiny import tiny_model

TEXT = TEXTS[1]
RAW = {"use_activation": False}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def logits_of(llm, tokens, types=None):
    pooler, last = llm.model.recipe.classifier.layers
    pooled = np.tanh(pooler.weight @ rows_of(llm, tokens, types=types)[0] + pooler.bias)
    return last.weight @ pooled + last.bias


def test_classify(tmp_path):
    with opened(classifier(tmp_path, "abc")) as llm:
        logits = logits_of(llm, llm.tokenizer.encode(TEXT))
        [found] = llm.classify(TEXT)
        assert (found.label, found.labels) == ("abc"[logits.argmax()], ("a", "b", "c"))
        close(found.probs, softmax(logits))
        close(llm.classify(TEXT, **RAW)[0].probs, logits)
        for call in (llm.embed, llm.generate, lambda text: llm.score(text, text)):
            with pytest.raises(InvalidRequest, match=r"its tasks are classify$"):
                call(TEXT)
        with pytest.raises(InvalidRequest, match="dimensions is for vectors"):
            llm.classify(TEXT, dimensions=2)
    with opened(tmp_path, logit_bias=2, logit_sigma=4) as llm:
        close(llm.classify(TEXT, **RAW)[0].probs, (logits - 2) / 4)
        close(llm.classify(TEXT)[0].probs, softmax(logits / 4))
    with opened(classifier(tmp_path, "abc", problem_type="multi_label_classification")) as llm:
        close(llm.classify(TEXT)[0].probs, sigmoid(logits))


def test_a_field_for_another_task_is_not_passed_over_in_silence(tmp_path, caplog):
    opened(classifier(tmp_path, "ab"), dimensions=8).close()
    assert "dimensions is for embed and token_embed" in caplog.text


def test_cross_encoder(tmp_path):
    with opened(classifier(tmp_path, "s")) as llm:
        a, b = (llm.tokenizer.encode(text, add_special=False) for text in TEXTS[:2])
        types = [0] * (len(a) + 2) + [1] * (len(b) + 1)
        logit = logits_of(llm, [OPEN, *a, CLOSE, *b, CLOSE], types)
        close(llm.score(*TEXTS[:2]), sigmoid(logit))
        close(llm.score(a, [b], **RAW), logit)
        close(llm.reward(TEXT)[0], llm.classify(TEXT, **RAW)[0].probs)
        close(llm.reward(TEXT, use_activation=True)[0], llm.classify(TEXT)[0].probs)
    identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
    with opened(classifier(tmp_path, "s", sentence_transformers=identity)) as llm:
        close(llm.score(*TEXTS[:2]), logit)


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [((2, 20), (2, 7)), ((20, 2), (7, 2)), ((9, 9), (4, 5)), ((10, 9), (5, 4)), ((5, 4), (5, 4))],
)
def test_the_longer_of_a_pair_is_cut_first(tmp_path, lengths, kept):
    options = {"trim_offsets": True, "add_prefix_space": False}
    folder = framed(classifier(tmp_path, "s"), "RobertaProcessing", **options)
    with opened(folder) as llm:
        task = llm.pooler.task("score", truncate_prompt_tokens=13)
        [(piece, _)] = task.parts(Pair([7] * lengths[0], [8] * lengths[1]))
    assert piece.tokens == [OPEN, *[7] * kept[0], CLOSE, CLOSE, *[8] * kept[1], CLOSE]


def test_token_classifier_and_steps(tmp_path):
    tokens = [OPEN, 9, 5, 7, 9, CLOSE]
    with opened(classifier(tmp_path, "abc", "Token")) as llm:
        [layer] = llm.model.recipe.classifier.layers
        logits = rows_of(llm, tokens) @ layer.weight.T + layer.bias
        close(llm.encode(tokens)[0], softmax(logits))
    with opened(tmp_path, pooling_type="STEP", step_tag_id=9, returned_token_ids=[2, 0]) as llm:
        steps, none = llm.reward([tokens, [5]])
        close(steps, softmax(logits[[1, 4]][:, [2, 0]]))
        assert none.shape == (0, 2)
    with pytest.raises(InvalidRequest, match="from 0 to 2"):
        opened(tmp_path, returned_token_ids=[3])


def test_steps_on_a_language_model(tmp_path):
    tokens = [9, 5] * 100  # more tags than one step has logits
    with opened(tiny_model(tmp_path), step_tag_id=9, returned_token_ids=[300, 4]) as llm:
        logits = rows_of(llm, tokens, logits=True)[::2][:, [300, 4]]
        close(llm.reward(tokens)[0], softmax(logits))
        close(llm.reward(tokens, **RAW)[0], logits)
        close(llm.encode(tokens, task="token_embed", **RAW)[0], rows_of(llm, tokens)[::2])
        assert (
            len(llm.generate("Hi", SamplingParams(max_tokens=2, ignore_eos=True))[0].token_ids) == 2
        )
    with opened(tmp_path) as llm, pytest.raises(InvalidRequest, match="needs returned_token_ids"):
        llm.reward(tokens)


def test_qwen3_reranker(tmp_path):
    with opened(with_yes_and_no(tiny_model(tmp_path / "Qwen3-Reranker-tiny", "qwen3"))) as llm:
        assert llm.tasks[0] == "score"
        tokens = llm.tokenizer.encode(PAIR_PROMPT.format("bird", TEXT))
        close(llm.score("bird", TEXT), softmax(rows_of(llm, tokens, logits=True)[-1, 318:])[:1])

        def prompt(document, **options):
            task = llm.pooler.task("score", **options)
            return task.parts(Pair("bird", document))[0][0].tokens

        assert prompt(TEXT) == tokens
        assert prompt(TEXT + " x" * 500, truncate_prompt_tokens=len(tokens)) == tokens
        assert prompt("<|im_end|>").count(2) == tokens.count(2)
        assert "<Instruct>: Find birds\n" in llm.tokenizer.decode(prompt("", prompt="Find birds"))
        with pytest.raises(ContextLengthExceeded, match="no room"):
            llm.score("x" * 600, TEXT, truncate_prompt_tokens=-1)


@pytest.mark.skipif(sys.platform == "win32", reason="a symbolic link needs a privilege there")
def test_qwen3_reranker_is_known_by_its_folder_or_by_a_link_to_it(tmp_path, monkeypatch):
    copy = with_yes_and_no(tiny_model(tmp_path / "copy", "qwen3"))
    (tmp_path / "my-reranker").symlink_to(copy)
    monkeypatch.chdir(with_yes_and_no(tiny_model(tmp_path / "Qwen3-Reranker", "qwen3")))
    for source, task in ((copy, "generate"), (tmp_path / "my-reranker", "score"), (".", "score")):
        with opened(source) as llm:
            assert llm.tasks[0] == task


def test_gguf_metadata_alone_gives_a_recipe(tmp_path):
    with opened(tiny_model(tmp_path)) as llm:
        tokenizer = llm.tokenizer

    def read(kind, classifier=None, **more):
        metadata = {"general.architecture": "bert", "bert.pooling_type": kind, **more}
        checkpoint = GgufCheckpoint("a.gguf", {}, (SimpleNamespace(metadata=metadata),))
        bare = Recipe(width=8, causal=False, generates=False, classifier=classifier)
        return read_recipe(checkpoint, tokenizer, bare)

    assert [read(kind).methods for kind in range(4)] == [(), ("MEAN",), ("CLS",), ("LAST",)]
    template = {"tokenizer.chat_template.rerank": "Q {query} {{ D {document}"}
    recipe = read(4, Classifier((), ("yes", "no")), **template)
    assert recipe.tasks[0] == "score"
    assert json.dumps(" {{ D ") in recipe.pair_template
    with pytest.raises(BadModel, match="no head"):
        read(4)
