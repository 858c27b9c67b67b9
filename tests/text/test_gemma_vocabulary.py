import numpy as np
import pytest

from dunnock.text.tokenizer import read_tokenizer
from tests.text.vocabularies import gguf_with

CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<turn|>"]
PIECES = ["<|tool_response>", *(f"<0x{byte:02X}>" for byte in range(256))]
TOKENS = [*CONTROL, *PIECES, "▁", "a", "b", "\n", "\n\n", "ab", "▁a", "▁ab"]


@pytest.mark.parametrize("names", [{"model": "gemma4"}, {"model": "gpt2", "pre": "gemma4"}])
def test_gemma4_merges_by_rank_and_falls_back_on_bytes(names):
    keys = names | {
        "tokens": TOKENS,
        "token_type": np.array([3] * 5 + [4] + [6] * 256 + [1] * 8, np.int32),
        "merges": ["\n \n", "a b", "▁ a", "▁ ab"],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "unknown_token_id": 3,
    }
    tokenizer = read_tokenizer(gguf_with({f"tokenizer.ggml.{k}": v for k, v in keys.items()}))
    ids = tokenizer.encode(text := "ab ab\n\né a")
    expected = ["<bos>", "ab", "▁ab", "\n\n", "<0xC3>", "<0xA9>", "▁a"]
    assert ([TOKENS[token] for token in ids], tokenizer.decode(ids)) == (expected, text)
    assert {TOKENS[t] for t in tokenizer.end_tokens} == {"<eos>", "<turn|>", "<|tool_response>"}
