import json

import numpy as np
import pytest

from tests.cli.commands import dunnock
from tests.contexts import feed, load, new_context, tiny_folder

TEXT = "Once upon a time\nthe bird sings <|im_end|> every morning, é 12.\n" * 20


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


def figures(file, *flags):
    result = dunnock("perplexity", file, "--json", *flags)
    assert (result.code, result.err) == (0, "")
    return json.loads(result.out)


def log_probabilities(model, chunks):
    rows = []
    for chunk in chunks:
        context = new_context(model, n_batch=512)
        feed(context, chunk.tolist())
        rows += [context.logits(i) for i in range(len(chunk) // 2, len(chunk) - 1)]
    rows = np.array(rows, np.float64)
    return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("size", [9, 200])
def test_the_second_half_of_each_chunk_is_scored(file, size):
    tokens = load().tokenizer.encode(TEXT, parse_special=False)
    chunks = np.reshape(tokens[: 3 * size], (3, size))
    own, base = (log_probabilities(load(seed=seed), chunks) for seed in (0, 1))
    following = chunks[:, size // 2 + 1 :].ravel()
    got = figures(file, "--chunk-size", size, "--chunks", 3, "--base", tiny_folder(1))
    expected = {
        "scored_tokens": len(following),
        "perplexity": np.exp(-own[range(len(own)), following].mean()),
        "base_perplexity": np.exp(-base[range(len(own)), following].mean()),
        "kl_divergence": (np.exp(base) * (base - own)).sum(axis=1).mean(),
        "same_top_token": (own.argmax(axis=1) == base.argmax(axis=1)).mean(),
    }
    assert {key: got[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_the_base_keeps_its_precision(file):
    flags = ["--chunk-size", 64, "--base", tiny_folder()]
    assert figures(file, *flags)["kl_divergence"] == 0
    assert figures(file, *flags, "--precision", "q4_0")["kl_divergence"] > 1e-4
    assert "same top token   100.00%" in dunnock("perplexity", file, *flags).out


def test_a_byte_order_mark_and_line_endings_change_nothing(file):
    clean = figures(file, "--chunk-size", 64)
    file.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert figures(file, "--chunk-size", 64) == clean and clean["kl_divergence"] is None


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", [], "has 0 tokens"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (b"a" * (2**24 + 1), [], "more than"),
        (TEXT.encode(), ["--chunk-size", 513], "takes 512"),
        (TEXT.encode(), ["--base", tiny_folder(kind="encoder")], "does not predict"),
    ],
    ids=["empty", "utf-16", "huge", "long chunk", "encoder"],
)
def test_mistakes_get_a_message(file, content, flags, message):
    file.write_bytes(content)
    result = dunnock("perplexity", file, *flags)
    assert result.code == 1 and message in result.err and not result.out
