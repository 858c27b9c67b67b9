import gguf
import numpy as np
import pytest

from dunnock.export.metadata import add_keys
from dunnock.text.tokenizer.tokenizer import Tokenizer, read_tokenizer
from tests.text.test_gguf_vocabulary import llama_cpp_ids
from tests.text.vocabularies import gguf_with

CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>"]
PIECES = ["<|tool_response>", *(f"<0x{byte:02X}>" for byte in range(256))]
TOKENS = [*CONTROL, *PIECES, "▁", "a", "b", "\n", "\n\n", "ab", "▁a", "▁ab"]
KEYS = {
    "tokens": TOKENS,
    "token_type": np.array([3] * 5 + [4] + [6] * 256 + [1] * 8, np.int32),
    "merges": ["\n \n", "a b", "▁ a", "▁ ab"],
    "bos_token_id": 2,
    "eos_token_id": 1,
    "unknown_token_id": 3,
}


@pytest.mark.parametrize("names", [{"model": "gemma4"}, {"model": "gpt2", "pre": "gemma4"}])
def test_gemma4_merges_by_rank_and_falls_back_on_bytes(names):
    keys = names | KEYS
    tokenizer = read_tokenizer(gguf_with({f"tokenizer.ggml.{k}": v for k, v in keys.items()}))
    ids = tokenizer.encode(text := "ab ab\n\né a")
    expected = ["<bos>", "ab", "▁ab", "\n\n", "<0xC3>", "<0xA9>", "▁a"]
    assert ([TOKENS[token] for token in ids], tokenizer.decode(ids)) == (expected, text)
    assert {TOKENS[t] for t in tokenizer.end_tokens} == {"<eos>", "<turn|>", "<|tool_response>"}


def test_early_gemma4_files_get_their_bos_and_their_end():
    keys = KEYS | {"model": "gemma4", "add_bos_token": False, "eos_token_id": 4}
    keys["token_type"] = np.array([3, 1, *KEYS["token_type"][2:]], np.int32)
    tokenizer = read_tokenizer(gguf_with({f"tokenizer.ggml.{k}": v for k, v in keys.items()}))
    assert tokenizer.encode("<eos>") == [2, 1] and 1 in tokenizer.end_tokens


def mmbert(path):
    """Words start at spaces, so the merge across one must never apply."""
    keys = KEYS | {"model": "gpt2", "pre": "mmbert", "add_bos_token": True}
    keys["tokens"] = [*TOKENS, "b▁", "<mask>"]
    keys["token_type"] = np.append(KEYS["token_type"], [1, 3])
    keys["merges"] = ["b ▁", *KEYS["merges"]]
    writer = gguf.GGUFWriter(path, "llama")
    add_keys(writer, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_mmbert_starts_each_word_with_a_space(tmp_path):
    ids = Tokenizer.load(mmbert(tmp_path / "a.gguf")).encode("ab  ab\n\nab", add_special=False)
    assert [TOKENS[token] for token in ids] == ["▁ab", "▁", "▁ab", "\n\n", "▁ab"]


@pytest.mark.heavy
def test_mmbert_splits_as_in_llama_cpp(tmp_path):
    texts = ["ab  ab\n\nab", " a", "b a\n b", "\n", "a <mask> b", "é a<eos>b "]
    path = mmbert(tmp_path / "a.gguf")
    assert list(map(Tokenizer.load(path).encode, texts)) == llama_cpp_ids(path, texts)
