import json

import numpy as np
import pytest

from dunnock import LLM
from tests.cli.commands import dunnock
from tests.contexts import tiny_folder
from tests.pooling.folders import close

TEXTS = ["Hello world", "", "the bird"]
FILES = {
    "a.txt": "Hello world\n\nthe bird\n",
    "a.CSV": "id;text\n1;Hello world\n2;\n3;the bird\n",
    "a.jsonl": '{"text": "Hello world"}\n""\n\n{"text": "the bird"}',
}


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_folder(), backend="reference", precision="f32") as llm:
        yield llm


def embed(tmp_path, name, data, output, *flags):
    (tmp_path / name).write_text(data)
    return dunnock("embed", tmp_path / name, "-o", tmp_path / output, "--precision", "f32", *flags)


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file(tmp_path, llm, name):
    line = 3 if name == "a.CSV" else 2
    notice = f"dunnock: empty texts count as rows: there are 1, the first on line {line}\n"
    assert embed(tmp_path, name, FILES[name], "out.npy") == (0, "", notice)
    close(np.load(tmp_path / "out.npy"), llm.embed(TEXTS))
    assert embed(tmp_path, name, "", "out.npy").code == 0
    assert np.load(tmp_path / "out.npy").shape == (0, 64)


def test_bad_rows_keep_their_places(tmp_path, llm):
    data = "\n".join(['"a"', "", "{", json.dumps("x" * 600), r'"\ud800"', '"b"'])
    for output in ("out.npy", "out.jsonl"):
        result = embed(tmp_path, "a.jsonl", data, output)
        assert result.code == 1
        for why in ("line 3: the row is not valid JSON", "line 4: the input has 600", "line 5:"):
            assert why in result.err
        assert "3 of 5 rows" in result.err
    vectors = np.load(tmp_path / "out.npy")
    close(vectors[[0, 4]], llm.embed(["a", "b"]))
    assert np.isnan(vectors[1:4]).all()
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["index"], row["line"]) for row in rows] == list(enumerate([1, 3, 4, 5, 6]))
    assert [row["embedding"] is None and "error" in row for row in rows] == [0, 1, 1, 1, 0]
    close(rows[4]["embedding"], vectors[4])


def test_tsv_as_a_format(tmp_path, llm):
    data = "a,b,text\ttext\n1\tHello, world\n"
    assert embed(tmp_path, "a.txt", data, "out.npy", "--format", "tsv").code == 0
    close(np.load(tmp_path / "out.npy"), llm.embed(["Hello, world"]))
    refused = embed(tmp_path, "a.txt", data, "out.npy", "--format", "tsv", "--separator", ";")
    assert "--separator is for CSV" in refused.err


def test_options(tmp_path, llm):
    flags = ("--truncate", "--no-normalize", "--prompt", "q:", "--dimensions", 8)
    config = ("--pooler-config", '{"max_embed_len": 20}')
    result = embed(tmp_path, "a.txt", "x" * 600, "out.npy", *flags, *config)
    assert result.code == 0
    assert "no training for shortened vectors" in result.err
    close(np.load(tmp_path / "out.npy"), llm.embed("q:" + "x" * 18, use_activation=False)[:, :8])


@pytest.mark.parametrize(
    ("name", "output", "why"),
    [
        ("a.jsonl", "a.jsonl", "the input too"),
        ("a.txt", "out.csv", ".npy or .jsonl"),
        ("a.txt", "no/out.npy", "a folder that exists"),
        ("a.xlsx", "out.npy", "--format"),
    ],
)
def test_mistakes(tmp_path, name, output, why):
    result = embed(tmp_path, name, '"a"', output)
    assert result.code == 1
    assert why in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ['"a"']
