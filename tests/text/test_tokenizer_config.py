"""Where tokenizer_config.json and the older files say something else than tokenizer.json."""

import pytest

from dunnock.errors import BadModel
from dunnock.text.tokenizer import specs
from dunnock.text.tokenizer.tokenizer import Tokenizer
from tests.text.vocabularies import byte_level, write_folder

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "the", "The", "e", "é", "É", "中", "##中"]
TEXTS = ["the ll", "The É 中中", "a <x> <X> b"]
BERT = {"unk_token": "[UNK]", "bos_token": None, "eos_token": None}
OLDER_IDS = {"added_tokens.json": {"<X>": len(WORDS)}}


def bert(lowercase):
    table = {word: token for token, word in enumerate(WORDS)}
    framing = {"post_processor": specs.framing(WORDS, [1], [2], [], 1), "added_tokens": []}
    return specs.wordpiece(table, "[UNK]", lowercase, None) | framing


def prefixed():
    stage = byte_level()["pre_tokenizer"] | {"add_prefix_space": True}
    return byte_level() | {"pre_tokenizer": stage}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "document", "files", "settings"),
    [
        ("BertTokenizer", bert(True), {}, BERT | {"do_lower_case": False}),
        ("BertTokenizer", bert(False), {}, BERT),
        ("BertTokenizer", bert(True), {}, BERT | {"strip_accents": False}),
        ("BertTokenizerFast", bert(True), {}, BERT | {"tokenize_chinese_chars": False}),
        ("DistilBertTokenizer", bert(True), {}, BERT | {"do_lower_case": False}),
        ("PreTrainedTokenizerFast", bert(False), {}, BERT | {"do_lower_case": True}),
        ("BertTokenizer", bert(True), OLDER_IDS, BERT),
        ("BertTokenizer", bert(True), OLDER_IDS, BERT | {"additional_special_tokens": ["<X>"]}),
        ("BertTokenizer", None, OLDER_IDS | {"vocab.txt": "\n".join(WORDS)}, BERT),
        ("GPT2Tokenizer", byte_level(), {}, {"add_prefix_space": True}),
        ("GPT2Tokenizer", prefixed(), {}, {}),
        ("PreTrainedTokenizerFast", prefixed(), {}, {}),
        ("PreTrainedTokenizerFast", byte_level(), {}, {"extra_special_tokens": ["ll"]}),
    ],
)
def test_the_same_file_wins_as_in_transformers(tmp_path, name, document, files, settings):
    import transformers

    folder = write_folder(tmp_path, document, files, tokenizer_class=name, **settings)
    oracle, ours = transformers.AutoTokenizer.from_pretrained(folder), Tokenizer.load(folder)
    wanted = [oracle.encode(text) for text in TEXTS]
    assert list(map(ours.encode, TEXTS)) == wanted
    for token in {token for ids in wanted for token in ids}:
        assert (ours.token_to_bytes(token) == b"") == (token in oracle.all_special_ids)


def test_a_switch_that_is_no_boolean_is_refused_by_name(tmp_path):
    settings = BERT | {"tokenizer_class": "BertTokenizer", "do_lower_case": "false"}
    with pytest.raises(BadModel, match="do_lower_case"):
        Tokenizer.load(write_folder(tmp_path, bert(True), **settings))
