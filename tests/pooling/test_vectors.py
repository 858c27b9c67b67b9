"""Embeddings, against arithmetic on the hidden states of one plain pass."""

import json
import warnings

import numpy as np
import pytest

from dunnock import PoolerConfig
from dunnock.errors import BadModel, ContextLengthExceeded, InvalidRequest, UnsupportedModel
from dunnock.pooling.inputs import MAX_CHARACTERS
from dunnock.pooling.methods import MEAN_SQRT, Pool
from tests.pooling.folders import (
    CLOSE,
    OPEN,
    TEXTS,
    close,
    embedder,
    opened,
    rows_of,
    unit,
    write,
)
from tests.tiny import tiny_model

METHODS = {
    "CLS": lambda rows: rows[0],
    "LAST": lambda rows: rows[-1],
    "MEAN": lambda rows: rows.mean(axis=0),
    "MAX": lambda rows: rows.max(axis=0),
    "WEIGHTED_MEAN": lambda rows: np.average(rows, axis=0, weights=range(1, len(rows) + 1)),
}
WEIGHT = np.random.default_rng(0).standard_normal((24, 64), np.float32) / 8
TEXT = TEXTS[1]


def hidden(llm, text):
    return rows_of(llm, llm.tokenizer.encode(text))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_methods(tmp_path, family, method):
    with opened(embedder(tmp_path, family), pooling_type=method) as llm:
        assert llm.tokenizer.encode(TEXT)[-1] == CLOSE  # LAST follows this, and not the EOS
        expected = METHODS[method](hidden(llm, TEXT))
        close(llm.embed(TEXT), [unit(expected)])
        close(llm.embed(TEXT, use_activation=False), [expected])


@pytest.mark.parametrize("sizes", [[1] * 60, [7, 53], [32, 1, 27]])
def test_pooling_does_not_depend_on_chunks(sizes):
    rows = np.random.default_rng(0).standard_normal((60, 33), np.float32) ** 9
    whole, chunked = (Pool([*METHODS, MEAN_SQRT], 3, 63) for _ in range(2))
    whole.add(rows)
    for chunk in np.split(rows, np.cumsum(sizes)[:-1]):
        chunked.add(chunk)
    assert whole.result().tobytes() == chunked.result().tobytes()


def test_defaults_and_their_order(tmp_path):
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    folder = embedder(tmp_path / "files", pooling=pooling, dense=WEIGHT, normalize=False)
    with opened(folder) as llm:
        expected = np.tanh(WEIGHT @ hidden(llm, TEXT)[0])
        close(llm.embed(TEXT), [expected])
        assert llm.pooler_config == PoolerConfig(
            seq_pooling_type="CLS", tok_pooling_type="ALL", use_activation=False
        )
        assert llm.embed([]).shape == (0, 24)
    with opened(folder, normalize=True) as llm:
        close(llm.embed(TEXT), [unit(expected)])
        close(llm.embed(TEXT, use_activation=False), [expected])
    for family, method in {"bert": "MEAN", "llama": "LAST"}.items():
        with opened(tiny_model(tmp_path / family, family)) as llm:
            close(llm.embed(TEXT), [unit(METHODS[method](hidden(llm, TEXT)))])
            assert not llm.embed("").any()  # this tokenizer adds nothing


def test_dimensions(tmp_path):
    with opened(embedder(tmp_path / "a", dense=WEIGHT)) as llm:
        full = llm.embed(TEXT, use_activation=False)
        with pytest.warns(UserWarning, match="no training"):
            close(llm.embed(TEXT, dimensions=8), unit(full[:, :8]))
        with pytest.raises(InvalidRequest, match="from 1 to 24"):
            llm.embed(TEXT, dimensions=25)
    folder = embedder(tmp_path / "b", matryoshka_dimensions=[16, 32])
    with warnings.catch_warnings(action="error"), opened(folder, dimensions=16) as llm:
        assert llm.embed(TEXT).shape == (1, 16)
        assert llm.encode(TEXT, task="token_embed", dimensions=32)[0].shape[1] == 32
    with pytest.raises(InvalidRequest, match=r"\[16, 32\], not 8"):
        opened(folder, dimensions=8)


def test_the_limit_and_truncation(tmp_path):
    with opened(embedder(tmp_path, limit=10)) as llm:
        assert llm.embed(["x" * 7, "x" * 8]).shape == (2, 64)
        with pytest.raises(ContextLengthExceeded, match=r"text 1: .* 11 tokens, .* limit is 10"):
            llm.embed(["x", "x" * 9])
        long = "abcdefghijkl"
        for text in (long, llm.tokenizer.encode(long)):
            close(llm.embed([text], truncate_prompt_tokens=-1), llm.embed(long[:8]))
            close(llm.embed([text], truncate_prompt_tokens=5), llm.embed(long[:3]))
        for cut in (0, 2, 11, -2, "3"):
            with pytest.raises(InvalidRequest):
                llm.embed(long, truncate_prompt_tokens=cut)
        with pytest.raises(ContextLengthExceeded, match="characters"):
            llm.embed("x" * (MAX_CHARACTERS + 1), truncate_prompt_tokens=-1)
    with opened(tmp_path, max_embed_len=6) as llm, pytest.raises(InvalidRequest, match="is 6"):
        llm.embed("x" * 5)


def test_chunked_processing(tmp_path):
    folder = embedder(tmp_path, limit=10)
    with opened(folder, enable_chunked_processing=True, max_embed_len=30) as llm:
        pieces = llm.embed(["abcdefgh", "ijklmnop", "q"], use_activation=False)
        close(llm.embed("abcdefghijklmnopq"), [unit(np.average(pieces, 0, [10, 10, 3]))])
        pieces = llm.embed(["#abcdefg", "#h"], use_activation=False)
        close(llm.embed("abcdefgh", prompt="#"), [unit(np.average(pieces, 0, [10, 4]))])
        with pytest.raises(ContextLengthExceeded, match="31 tokens, but the limit is 30"):
            llm.embed("x" * 29)


def test_prompts_and_lower_case(tmp_path):
    folder = embedder(tmp_path, pooling={"pooling_mode": "mean", "include_prompt": False})
    prompts = {"prompts": {"query": "q:", "document": "d:"}, "default_prompt_name": "document"}
    write(folder, "config_sentence_transformers.json", prompts)
    write(folder, "sentence_bert_config.json", {"do_lower_case": True})
    with opened(folder) as llm:
        close(llm.embed("XY"), [unit(hidden(llm, "d:xy")[3:].mean(axis=0))])
        close(llm.embed("xy", prompt_name="query"), [unit(hidden(llm, "q:xy")[3:].mean(axis=0))])
        close(llm.embed("xy", prompt=""), [unit(hidden(llm, "xy").mean(axis=0))])
        with pytest.raises(InvalidRequest, match="it has query, document"):
            llm.embed("xy", prompt_name="passage")
        with pytest.raises(InvalidRequest, match="token ids"):
            llm.embed([OPEN, 5, CLOSE], prompt_name="query")


def test_similarities(tmp_path):
    with opened(embedder(tmp_path, normalize=False)) as llm:
        texts = TEXTS[:3]
        vectors = unit(llm.embed(texts))
        close(llm.score(texts[0], texts), vectors @ vectors[0])
        close(llm.score(texts[::-1], texts), (vectors * vectors[::-1]).sum(axis=1))
        rows = [unit(hidden(llm, text)) for text in texts]
        close(llm.encode(TEXT, task="token_embed", use_activation=True)[0], rows[1])
        expected = [(rows[0] @ each.T).max(axis=1).sum() for each in rows]
        close(llm.score(texts[0], texts, similarity="maxsim"), expected)
        ranking = llm.rerank("x", [TEXT, "x", "x"], top_n=2)
        assert [(each.index, each.document) for each in ranking] == [(1, "x"), (2, "x")]
        with pytest.raises(InvalidRequest, match="one query"):
            llm.score(texts[:2], texts)


@pytest.mark.parametrize(
    ("name", "change", "kind", "why"),
    [
        ("modules.json", ("models.Dense", "models.CNN"), UnsupportedModel, "models.CNN"),
        (
            "modules.json",
            ("sentence_transformers.models.D", "own.D"),
            UnsupportedModel,
            "own.Dense",
        ),
        ("modules.json", ("1_Pooling", "../1_Pooling"), BadModel, "outside"),
        ("modules.json", ("1_Pooling", "9_Pooling"), BadModel, "missing"),
        ("modules.json", ("type", "kind"), BadModel, "must list"),
        ("1_Pooling/config.json", ("_mean_tokens", ""), UnsupportedModel, "pooling_mode"),
        ("2_Dense/config.json", ("24", "25"), BadModel, "linear.weight"),
        ("2_Dense/config.json", ("{", '{"use_residual": true,'), UnsupportedModel, "use_residual"),
        ("2_Dense/config.json", ("{", '{"activation_function": "a.B",'), UnsupportedModel, "a.B"),
        ("sentence_bert_config.json", ("48", '"many"'), BadModel, "max_seq_length"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, name, change, kind, why):
    path = embedder(tmp_path, dense=WEIGHT) / name
    path.write_text(path.read_text().replace(*change))
    assert json.loads(path.read_text())
    with pytest.raises(kind, match=why):
        opened(tmp_path)
