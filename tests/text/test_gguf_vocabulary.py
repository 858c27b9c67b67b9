import pytest

from dunnock.errors import UnsupportedModel
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.text.tokenizer import specs
from dunnock.text.tokenizer.framing import read_frame
from dunnock.text.tokenizer.from_gguf import DETAILS
from dunnock.text.tokenizer.splitters import SPLITTERS
from dunnock.text.tokenizer.tokenizer import Tokenizer, read_tokenizer
from tests.text.vocabularies import (
    PLAIN_TEXTS,
    TEXTS,
    byte_level,
    gguf_with,
    open_chat,
    sentencepiece,
    unigram,
    write_folder,
    write_gguf,
)

DOCUMENTS = {
    "bytes": byte_level(),
    "llama": sentencepiece(),
    "mistral": sentencepiece("first"),
    "unigram": unigram(),
}
HUB = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-cased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "dslim/bert-base-NER",
    "google-t5/t5-small",
]


def without_details(path):
    """The tokenizer that the standard keys alone describe."""
    metadata = dict(open_checkpoint(path, weights=False).metadata)
    del metadata[DETAILS]
    return read_tokenizer(gguf_with(metadata))


def llama_cpp_ids(path, texts):
    import llama_cpp

    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts]


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_written_vocabulary_reads_back_the_same(tmp_path, name):
    files = {"generation_config.json": {"eos_token_id": [7, 8, 9, 10]}}
    template = "{{ bos_token }}é{{ messages[0].content }}"
    folder = write_folder(tmp_path / "hf", DOCUMENTS[name], files, chat_template=template)
    source = Tokenizer.load(folder)
    path = write_gguf(folder, tmp_path / "a.gguf", 400)
    copy, chat = open_chat(path)
    assert (len(copy), copy.end_tokens) == (400, source.end_tokens)
    assert copy.token_to_bytes(399, special=True) == b""
    assert chat.render([{"role": "user", "content": "x"}]) == "<s>éx"
    for text in TEXTS:
        ids = source.encode(text)
        assert copy.encode(text) == without_details(path).encode(text) == ids
        assert copy.decode(ids) == source.decode(ids)


@pytest.mark.parametrize(
    ("changes", "size", "cause"),
    [
        ({"normalizer": {"type": "Lowercase"}}, 400, "Lowercase"),
        ({"pre_tokenizer": byte_level()["decoder"] | {"add_prefix_space": True}}, 400, "prefix"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, 400, "Whitespace"),
        ({}, 100, "267 tokens"),
    ],
)
def test_what_gguf_cannot_express_is_refused(tmp_path, changes, size, cause):
    folder = write_folder(tmp_path, byte_level() | changes)
    with pytest.raises(UnsupportedModel, match=cause):
        write_gguf(folder, tmp_path / "a.gguf", size)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["bytes", "llama", "mistral"])
def test_llama_cpp_reads_small_vocabularies_alike(tmp_path, name):
    folder = write_folder(tmp_path / "hf", DOCUMENTS[name])
    path = write_gguf(folder, tmp_path / "a.gguf", 400)
    texts = PLAIN_TEXTS if name == "mistral" else TEXTS
    assert llama_cpp_ids(path, texts) == list(map(Tokenizer.load(folder).encode, texts))


@pytest.mark.heavy
@pytest.mark.parametrize("source", HUB)
def test_real_tokenizers_agree_with_transformers_in_both_formats(tmp_path, source):
    import transformers

    folder = open_checkpoint(source, weights=False).folder
    oracle, ours = transformers.AutoTokenizer.from_pretrained(folder), Tokenizer.load(folder)
    path = write_gguf(folder, tmp_path / "a.gguf", len(ours) + 3)
    wanted = [oracle.encode(text) for text in TEXTS]
    for tokenizer in (ours, Tokenizer.load(path), without_details(path)):
        assert list(map(tokenizer.encode, TEXTS)) == wanted
    assert list(map(ours.decode, wanted)) == list(map(oracle.backend_tokenizer.decode, wanted))
    assert llama_cpp_ids(path, PLAIN_TEXTS) == wanted[: len(PLAIN_TEXTS)]


def wordpiece_gguf(tmp_path):
    """Its special tokens are not at BERT's usual ids."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{index}" for index in range(120))]
    document = specs.wordpiece({word: i for i, word in enumerate(words)}, "[UNK]", True, None)
    document["post_processor"] = specs.framing(words, [2], [3], [], 1)
    roles = {"tokenizer_class": "BertTokenizer", "unk_token": "[UNK]"}
    return write_gguf(write_folder(tmp_path, document, **roles), tmp_path / "a.gguf", len(words))


def test_wordpiece_with_its_first_token_named_only_as_bos(tmp_path):
    metadata = dict(open_checkpoint(wordpiece_gguf(tmp_path)).metadata)
    del metadata[DETAILS], metadata["tokenizer.ggml.cls_token_id"]  # the converter writes neither
    assert read_tokenizer(gguf_with(metadata)).encode("w0") == [2, 4, 3]


def test_the_standard_keys_say_how_a_pair_is_joined(tmp_path):
    """The flags are those that llama.cpp's converter writes for MiniLM and for RoBERTa."""
    doubled = {"type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]}
    doubled |= {"trim_offsets": True, "add_prefix_space": False}
    folder = write_folder(tmp_path / "hf", byte_level() | {"post_processor": doubled})
    for path, flags, parts in [
        (wordpiece_gguf(tmp_path), [True, True, False], [[2], [3], [3]]),
        (write_gguf(folder, tmp_path / "b.gguf", 400), [True, True, True], [[1], [2, 2], [2]]),
    ]:
        keys = open_checkpoint(path).metadata
        assert [keys[f"tokenizer.ggml.add_{role}_token"] for role in ("bos", "eos", "sep")] == flags
        assert read_frame(without_details(path), 2).parts == parts


@pytest.mark.heavy
@pytest.mark.parametrize("name", SPLITTERS)
def test_each_pre_tokenizer_splits_as_in_llama_cpp(tmp_path, shared_data, name):
    import gguf

    # Every pair of bytes can merge, so almost any misplaced word boundary changes the ids.
    alphabet = list(byte_level([])["model"]["vocab"])[:256]
    pairs = [(a, b) for a in alphabet[:94] + alphabet[188:221] for b in alphabet]
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    unmerged = ["world"]  # only a splitter that takes whole words reaches it
    writer.add_token_list(alphabet + [a + b for a, b in pairs] + unmerged)
    writer.add_token_merges([f"{a} {b}" for a, b in pairs])
    writer.add_add_bos_token(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    text = (shared_data / "vocab" / "gpt-2.gguf.inp").read_bytes().decode()
    texts = [*text.split("\n__ggml_vocab_test__\n"), "camelCase HTTPServer a/b.\n/c 1234567"]
    texts += unmerged
    assert list(map(Tokenizer.load(path).encode, texts)) == llama_cpp_ids(path, texts)
