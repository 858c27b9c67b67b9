from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dunnock.errors import (
    BadModel,
    InvalidLstrip,
    StringToTokenError,
    UnknownTokenType,
    UnsupportedModel,
)
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.text.tokenizer.tokenizer import (
    Tokenizer,
    encode_prompt,
    prepare_tokenizer,
    read_tokenizer,
)
from tests.text.vocabularies import (
    MARKERS,
    TEXTS,
    byte_level,
    gguf_with,
    sentencepiece,
    unigram,
    write_folder,
)


@pytest.fixture(params=[byte_level, sentencepiece])
def tokenizer(request, tmp_path):
    return Tokenizer.load(write_folder(tmp_path, request.param()))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["bert-bge", "deepseek-coder", "gpt-2", "llama-spm"])
def test_published_vocabularies_give_their_expected_ids(shared_data, name):
    path = shared_data / "vocab" / f"{name}.gguf"
    tokenizer = Tokenizer.load(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts[:-1], lines, strict=True):
        ids = tokenizer.encode(text, add_special=False)
        assert ids == [int(token) for token in line.split()]
        assert name == "bert-bge" or tokenizer.decode(ids) == text
    # Quadratic time would not finish.
    for letter in "a .":
        assert len(tokenizer.encode(letter * 100_000 + "b")) <= 100_003


def test_text_survives_the_round_trip(tokenizer):
    for text in TEXTS:
        ids = tokenizer.encode(text, parse_special=False)
        assert tokenizer.decode(np.array(ids)) == text
        assert [token for token in ids if token < len(MARKERS)] == [1]


def test_special_tokens(tokenizer):
    assert tokenizer.encode("</s>") == [1, 2]
    assert tokenizer.encode("</s>", add_special=False) == [2]
    assert (tokenizer.decode([1, 2]), tokenizer.decode([1, 2], special=True)) == ("", "<s></s>")
    assert (
        encode_prompt(tokenizer, "<s>a") == encode_prompt(tokenizer, "a") == tokenizer.encode("a")
    )


def test_a_special_token_that_is_also_a_piece_stays_text(tmp_path):
    tokenizer = Tokenizer.load(write_folder(tmp_path, unigram()))
    assert tokenizer.decode(tokenizer.encode("the </s>", parse_special=False)) == "the </s>"


def test_token_to_bytes(tokenizer):
    the = tokenizer.encode("a the")[-1]
    assert [tokenizer.token_to_bytes(the, lstrip=n) for n in (0, 1, 9)] == [b" the", b"the", b"the"]
    assert [tokenizer.token_to_bytes(t) for t in tokenizer.encode("é")[-2:]] == [b"\xc3", b"\xa9"]
    for token in (-1, len(tokenizer), 1.0, None):
        with pytest.raises(UnknownTokenType):
            tokenizer.token_to_bytes(token)
    with pytest.raises(InvalidLstrip):
        tokenizer.token_to_bytes(the, lstrip=-1)


@pytest.mark.parametrize("text", ["a\ud800", b"a", None])
def test_only_valid_unicode_is_encoded(tokenizer, text):
    with pytest.raises(StringToTokenError):
        tokenizer.encode(text)


def test_threads_with_different_options_share_a_tokenizer(tokenizer):
    def encode(parse_special):
        return tokenizer.encode("a</s>" * 200, parse_special=parse_special)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, [True, False] * 20)) == [encode(True), encode(False)] * 20


def test_padding_rows_have_no_text(tmp_path):
    tokenizer = read_tokenizer(
        open_checkpoint(write_folder(tmp_path, byte_level()), weights=False), 400
    )
    assert (len(tokenizer), tokenizer.token_to_bytes(399, special=True)) == (400, b"")


def test_the_files_own_truncation_is_not_applied(tmp_path):
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    tokenizer = Tokenizer.load(write_folder(tmp_path, byte_level() | {"truncation": cut}))
    assert len(tokenizer.encode("a" * 50)) == 51


def test_added_tokens_keep_their_declared_ids(tmp_path):
    added = {"300": {"content": "<é x>", "special": False}}
    tokenizer = Tokenizer.load(write_folder(tmp_path, byte_level(), added_tokens_decoder=added))
    assert tokenizer.encode("<é x>") == [1, 300]
    assert tokenizer.decode([299, 300]) == "<é x>"


def test_end_tokens_are_the_union_of_all_that_are_named(tmp_path):
    files = {
        "config.json": {"eos_token_id": 10, "text_config": {"eos_token_id": 50256}},
        "generation_config.json": {"eos_token_id": [11, 12.0]},
    }
    assert Tokenizer.load(write_folder(tmp_path, byte_level(), files)).end_tokens == {
        2,
        4,
        10,
        11,
        12,
    }


def test_an_end_token_that_is_not_an_id_is_refused_by_name(tmp_path):
    with pytest.raises(BadModel, match="eos_token_id"):
        Tokenizer.load(write_folder(tmp_path, byte_level(), {"config.json": {"eos_token_id": "2"}}))


def test_an_unknown_end_of_turn_marker_is_found_in_the_template(tmp_path):
    template = "{% for m in messages %}{{ m.content }} <over>{% endfor %}"
    folder = write_folder(tmp_path, byte_level([*MARKERS, "<over>"]), chat_template=template)
    assert Tokenizer.load(folder).end_tokens == {2, 5}


@pytest.mark.parametrize("lowercase", [True, False])
def test_vocab_txt_as_windows_saves_it(tmp_path, lowercase):
    words = "\ufeff[UNK]\r\n[CLS]\r\n[SEP]\r\ncafe\r\nCafé\r\n##s\r\n.\r\n"
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": lowercase}
    folder = write_folder(tmp_path, None, {"vocab.txt": words}, unk_token="[UNK]", **settings)
    tokenizer = Tokenizer.load(folder)
    assert tokenizer.encode("Cafés. x") == [1, 3 if lowercase else 4, 5, 6, 0, 2]
    assert tokenizer.decode([3, 5, 3, 6]) == "cafes cafe."


def test_vocab_json_with_merges(tmp_path):
    model = byte_level()["model"]
    merges = "#version: 0.2\r\n" + "".join(f"{a} {b}\r\n" for a, b in model["merges"]) + "\r\n"
    files = {"vocab.json": model["vocab"], "merges.txt": merges}
    older = Tokenizer.load(
        write_folder(tmp_path / "a", None, files, tokenizer_class="GPT2Tokenizer")
    )
    newer = Tokenizer.load(write_folder(tmp_path / "b", byte_level()))
    assert older.encode("a the 123</s>") == newer.encode("a the 123</s>", add_special=False)


@pytest.mark.parametrize(
    ("document", "error", "cause"),
    [
        (None, UnsupportedModel, "tokenizer.json"),
        ({}, BadModel, "model"),
        (byte_level() | {"model": {"vocab": {"a": 2**40}}}, BadModel, "ids"),
        (byte_level() | {"normalizer": {"type": "Nonsense"}}, BadModel, "cannot be built"),
        (byte_level([*MARKERS, "\ud800"]), BadModel, "cannot be built"),
        (byte_level() | {"added_tokens": [1]}, BadModel, "damaged"),
        (
            byte_level() | {"decoder": {"type": "BPEDecoder", "suffix": "w"}},
            UnsupportedModel,
            "BPED",
        ),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, document, error, cause):
    with pytest.raises(error, match=cause):
        Tokenizer.load(write_folder(tmp_path, document))


def test_a_tokenizer_that_is_not_built_yet_works_or_is_refused_when_it_is_prepared(tmp_path):
    checkpoint = open_checkpoint(write_folder(tmp_path, byte_level()), weights=False)
    tokenizer = read_tokenizer(checkpoint, wait=False)
    assert tokenizer.encode("</s>") == [1, 2]
    prepare_tokenizer(checkpoint, tokenizer)
    write_folder(tmp_path, byte_level() | {"normalizer": {"type": "Nonsense"}})
    tokenizer = read_tokenizer(checkpoint, wait=False)
    with pytest.raises(BadModel, match=f"{tmp_path.name}: the tokenizer cannot be built"):
        prepare_tokenizer(checkpoint, tokenizer)


def from_keys(**changes):
    model = byte_level()["model"]
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": list(model["vocab"]),
        "merges": [" ".join(merge) for merge in model["merges"]],
        **changes,
    }
    return read_tokenizer(gguf_with({f"tokenizer.ggml.{key}": keys[key] for key in keys}))


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"pre": "klingon"}, UnsupportedModel, "klingon"),
        ({"model": "rwkv"}, UnsupportedModel, "rwkv"),
        ({"tokens": None}, BadModel, "tokens is missing"),
        ({"tokens": np.arange(3)}, BadModel, "tokens"),
        ({"token_type": np.ones(3)}, BadModel, "3 entries"),
        ({"eos_token_id": 9999}, BadModel, "9999"),
        ({"merges": ["no such"]}, BadModel, "cannot be built"),
    ],
)
def test_bad_gguf_keys_are_refused(changes, error, cause):
    with pytest.raises(error, match=cause):
        from_keys(**changes)


def test_a_gguf_may_list_a_text_twice_or_mark_ids_unused():
    tokens = [*byte_level()["model"]["vocab"], "a", "[PAD]", "<é 1>"]
    types = np.array([1] * (len(tokens) - 2) + [5, 4])
    tokenizer = from_keys(tokens=tokens, token_type=types)
    assert tokenizer.encode("a<é 1>") == [267, 269]
    assert tokenizer.decode([tokens.index("a"), 267, 268, 269]) == "aa<é 1>"


def test_gguf_keys_name_end_tokens_and_normalization():
    ends = from_keys(eos_token_id=7, eot_token_id=8, eom_token_id=9, fim_sep_token_id=10).end_tokens
    assert ends == {MARKERS.index("<|im_end|>"), 7, 8, 9, 10}
    for pre, text in (("qwen2", "é"), ("gpt-2", "e\u0301")):
        tokenizer = from_keys(pre=pre)
        assert tokenizer.decode(tokenizer.encode("e\u0301")) == text
