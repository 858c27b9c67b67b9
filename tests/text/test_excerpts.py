"""A model's first texts are encoded with excerpts of its vocabulary, and must get the same ids."""

import itertools
import random

import numpy as np
import pytest

from dunnock.errors import BadModel
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.text.tokenizer.framing import read_frame
from dunnock.text.tokenizer.tokenizer import (
    build_tables,
    encode_within,
    prepare_tokenizer,
    read_tokenizer,
)
from tests.text.vocabularies import TEXTS, byte_level, gguf_with, sentencepiece, write_folder

LONG = "abcd" * 8


@pytest.fixture(autouse=True)
def receipts(tmp_path, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "vocabularies"


def grown(document, **model):
    """With every word of up to six of four letters, each made by a merge of random rank."""
    table, chance = document["model"]["vocab"], random.Random(0)
    words = ["".join(x) for n in range(2, 7) for x in itertools.product("abcd", repeat=n)]
    merges = [[word[: (cut := chance.randrange(1, len(word)))], word[cut:]] for word in words]
    chance.shuffle(merges)
    merges = [["a", "b"], ["c", "d"], ["ab", "cd"], *(["abcd" * n] * 2 for n in (1, 2, 4)), *merges]
    merges = [list(pair) for pair in dict.fromkeys(map(tuple, merges))]
    for word in (*map("".join, merges), "unmerged"):
        table.setdefault(word, len(table))
    document["model"]["merges"] += merges
    document["model"] |= model
    return document


def without_byte(document):
    document["model"]["vocab"]["unused"] = document["model"]["vocab"].pop("~")
    return document


def with_loose_token(document):
    """One that matches only after the normalizer has run."""
    entry = {"id": len(document["model"]["vocab"]), "content": "cab!", "normalized": True}
    document["added_tokens"].append(entry)
    return document | {"normalizer": {"type": "Lowercase"}}


def with_one_character_added(document):
    table = document["model"]["vocab"]
    document["added_tokens"].append({"id": table["▁"], "content": "▁"})
    return document


def prepared(checkpoint):
    tokenizer = read_tokenizer(checkpoint, wait=False)
    prepare_tokenizer(checkpoint, tokenizer)
    return tokenizer


def is_partial(tokenizer):
    return tokenizer._encoder._whole is None


def assert_excerpts_agree(checkpoint, texts):
    whole, partial = prepared(checkpoint), prepared(checkpoint)
    partial._encoder._credit = 10**9
    for text in texts:
        for parse in (True, False):
            assert partial.encode(text, parse, parse) == whole.encode(text, parse, parse), text
        assert encode_within(partial, text) == encode_within(whole, text), text
    assert read_frame(partial, 2) == read_frame(whole, 2)
    for piece in ("ab", "</s>", "no such piece"):
        assert partial._encoder.token_of(piece) == whole._encoder.token_of(piece)
    assert is_partial(partial) and not is_partial(whole)


def texts():
    chance, parts = random.Random(1), [*"aabbccdd ~é", "</s>", "CAB!", " unmerged", LONG]
    return [
        *TEXTS,
        "unmerged",
        "▁ the",
        LONG,
        *("".join(chance.choices(parts, k=30)) for _ in range(8)),
    ]


@pytest.mark.parametrize(
    "document",
    [
        lambda: grown(byte_level()),
        lambda: grown(byte_level(), ignore_merges=True),
        lambda: grown(without_byte(byte_level())),
        lambda: with_loose_token(grown(byte_level())),
        lambda: grown(sentencepiece()),
        lambda: grown(sentencepiece("first")),
        lambda: grown(sentencepiece(), byte_fallback=False),
        lambda: with_one_character_added(grown(sentencepiece())),
    ],
    ids=["bytes", "whole words", "lacking", "normalized", "llama", "mistral", "unknown", "added"],
)
def test_a_folders_excerpts_give_the_whole_tables_ids(tmp_path, document):
    folder = write_folder(tmp_path / "model", document())
    assert_excerpts_agree(open_checkpoint(folder, weights=False), texts())


@pytest.mark.parametrize("kind", ["llama", "gemma4"])
def test_a_ggufs_excerpts_give_the_whole_tables_ids(kind):
    model = grown(sentencepiece())["model"]
    keys = {"model": kind, "tokens": list(model["vocab"]), "bos_token_id": 1}
    keys["scores"] = np.random.default_rng(0).integers(-99, 0, len(model["vocab"])).astype(float)
    keys["merges"] = list(map(" ".join, model["merges"]))
    assert_excerpts_agree(gguf_with({f"tokenizer.ggml.{k}": v for k, v in keys.items()}), texts())


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["deepseek-coder", "gpt-2", "llama-spm"])
def test_published_vocabularies(shared_data, name):
    path = shared_data / "vocab" / f"{name}.gguf"
    samples = path.with_suffix(".gguf.inp").read_text("utf-8").split("\n__ggml_vocab_test__\n")
    assert_excerpts_agree(open_checkpoint(path, weights=False), [*TEXTS, *samples])


def test_the_whole_tables_are_built_for_much_text_or_on_request(tmp_path):
    checkpoint = open_checkpoint(write_folder(tmp_path, grown(byte_level())), weights=False)
    whole, long, many, asked = (prepared(checkpoint) for _ in range(4))
    assert all(map(is_partial, (long, many, asked)))
    assert long.encode("dab " * 1000) == whole.encode("dab " * 1000)
    assert [many.encode("dab") for _ in range(9)] == [whole.encode("dab")] * 9
    build_tables(asked)
    assert not any(map(is_partial, (long, many, asked)))


def test_damage_is_found_at_load_although_the_sound_vocabulary_was_approved(tmp_path, receipts):
    def load(document):
        return prepared(open_checkpoint(write_folder(tmp_path, document), weights=False))

    sound, spoiled = grown(byte_level()), grown(byte_level())
    spoiled["model"]["merges"][-1] = ["no", "such"]
    assert [is_partial(load(sound)) for _ in range(2)] == [False, True]
    for document in (spoiled, spoiled, sound | {"normalizer": {"type": "Nonsense"}}):
        with pytest.raises(BadModel, match="cannot be built"):
            load(document)
    [receipt] = receipts.iterdir()
    receipt.write_bytes(receipt.read_bytes()[:-1])
    assert [is_partial(load(sound)) for _ in range(2)] == [False, True]
