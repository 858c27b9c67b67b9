import pytest

from examples.retrieval import NOTES, answer
from tests.server.serving import serving


@pytest.mark.heavy
def test_the_example_finds_its_note_and_answers(smollm, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    sources = {
        "embedder": "sentence-transformers/all-MiniLM-L6-v2",
        "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
        "chat": smollm,
    }
    with serving(sources, {"backend": "cpu"}) as served:
        note, text = answer("What colour are a dunnock's eggs?", served.server.url)
    assert note == NOTES[0]
    assert "blue" in text
