import asyncio
import base64

import numpy as np
import pytest

from dunnock import PoolerConfig
from dunnock.library.config import config_tables, model_entries
from dunnock.library.entries import ModelEntry
from dunnock.server.models import load_models
from dunnock.server.pooling import vectors as pooling
from tests.pooling.folders import TEXTS, classifier, close, embedder, opened
from tests.server.serving import HELLO, Steps, error_of, serving, until

EMBED = "/v1/embeddings"
SHORT = TEXTS[:3]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("pooling")
    return {
        "chat": folder,
        "embedder": embedder(root / "embedder", limit=32, is_matryoshka=True),
        "reranker": classifier(root / "reranker", "s"),
        "labeller": classifier(root / "labeller", "abc"),
    }


@pytest.fixture(scope="module")
def served(folders):
    with serving(folders, {"precision": "f32"}) as served:
        yield served


def post(served, path, **body):
    reply = served.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_embeddings(served, folders):
    with opened(folders["embedder"]) as llm:
        expected, short = llm.embed(SHORT), llm.embed(SHORT, dimensions=8)
        ids = [llm.tokenizer.encode(text) for text in SHORT]
    for given in (SHORT, ids):
        reply = served.client.embeddings.create(model="embedder", input=given)  # as base64
        close([entry.embedding for entry in reply.data], expected)
        assert [entry.index for entry in reply.data] == [0, 1, 2]
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    reply = post(served, EMBED, input=SHORT, dimensions=8)
    assert reply["model"] == "embedder"
    close([entry["embedding"] for entry in reply["data"]], short)
    [entry] = post(served, EMBED, input=ids[0], encoding_format="base64")["data"]
    close(np.frombuffer(base64.b64decode(entry["embedding"]), "<f4"), expected[0])
    assert len(post(served, EMBED, input=["x"] * 300)["data"]) == 300


def test_pooling_gives_a_layer_of_any_model(served, folders):
    for name in ("chat", "labeller"):
        with opened(folders[name]) as llm:
            [expected] = llm.encode("Hello", layer=1)
        for task in ({}, {"task": "token_embed"}):
            [entry] = post(served, "/pooling", model=name, input="Hello", layer=1, **task)["data"]
            close(entry["data"], expected)
    reply = served.http.post("/pooling", json={"model": "chat", "input": "x", "layer": 99})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "layer")


def test_entities(served, tmp_path):
    folder, texts = classifier(tmp_path, ["O", "B-PER", "I-PER"], "Token"), ["Zoë 🐦 sings", ""]
    with opened(folder) as llm:
        expected = llm.entities(texts)
    with serving(folder, {"precision": "f32"}) as tagger:
        first, second = post(tagger, "/entities", input=texts)["data"]
        long = tagger.http.post("/entities", json={"inputs": "Q" * 600})
        assert long.status_code == 400 and "--truncate" in long.text
        post(tagger, "/entities", input="Q" * 600, truncate=True)
    assert first["entities"] == [pytest.approx(vars(each), abs=1e-4) for each in expected[0]] != []
    assert second == {"index": 1, "entities": []}
    for name in ("chat", "embedder"):
        reply = served.http.post("/entities", json={"model": name, "input": "x"})
        assert reply.status_code == 400 and "not a token classifier" in reply.text


def test_embeddings_follow_the_specification(served, conforms):
    conforms(post(served, EMBED, input="x"), "CreateEmbeddingResponse")


def test_pooling_and_classify(served, folders):
    with opened(folders["embedder"]) as llm:
        rows = llm.encode(SHORT, task="token_embed", use_activation=False)
    reply = post(served, "/pooling", input=SHORT, task="token_embed", normalize=False)
    for entry, expected in zip(reply["data"], rows, strict=True):
        close(entry["data"], expected)
    assert post(served, "/pooling", input="x")["model"] == "embedder"
    with opened(folders["labeller"]) as llm:
        [found] = llm.classify("x")
    [entry] = post(served, "/classify", input="x")["data"]
    close(entry.pop("probs"), found.probs)
    assert entry == {"index": 0, "label": found.label, "num_classes": 3}


@pytest.mark.parametrize("name", [None, "embedder"])
def test_score_and_rerank(served, folders, name):
    with opened(folders[name or "reranker"]) as llm:
        scores = llm.score("x", SHORT)
    for path, first in (("/score", "x"), ("/v1/score", ["x"] * 3)):
        reply = post(served, path, model=name, text_1=first, text_2=SHORT)
        close([entry["score"] for entry in reply["data"]], scores)
    best = np.argsort(-scores)[:2].tolist()
    documents = [{"text": SHORT[0]}, *SHORT[1:]]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = post(served, path, model=name, query="x", documents=documents, top_n=2)
        assert [result["index"] for result in reply["results"]] == best
        assert [result["document"]["text"] for result in reply["results"]] == [
            SHORT[i] for i in best
        ]
        close([result["relevance_score"] for result in reply["results"]], scores[best])
        assert reply["usage"]["total_tokens"] > 0


@pytest.mark.parametrize(
    ("path", "body", "param", "why"),
    [
        (EMBED, {"input": []}, "input", "1 to 2048"),
        (EMBED, {"input": ["x"] * 2049}, "input", "1 to 2048"),
        (EMBED, {"input": [[320]]}, "input", "token id"),
        (EMBED, {"input": ["x", None]}, "input", "text 1"),
        (EMBED, {"input": {"text": "x"}}, "input", "a text or a list"),
        (EMBED, {"input": "x" * 31}, "input", "33 tokens, but the limit is 32"),
        (EMBED, {"input": "x", "dimensions": 65}, "dimensions", "from 1 to 64"),
        (EMBED, {"input": "x", "prompt_name": "query"}, "prompt_name", "no prompt"),
        (EMBED, {"input": "x", "normalize": True, "softmax": False}, "normalize", "disagree"),
        (EMBED, {"input": "x", "model": "reranker"}, "model", "its tasks are score, classify"),
        ("/pooling", {"input": "x", "task": "generate"}, "task", "token_embed"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, None, "one query"),
        ("/rerank", {"query": "x", "documents": [1]}, "documents", "strings"),
        ("/v1/chat/completions", {"messages": HELLO, "model": "embedder"}, "model", "are embed"),
    ],
)
def test_refusals(served, path, body, param, why):
    error = error_of(served.http.post(path, json=body), 400)
    assert error["param"] == param
    assert why in error["message"]


def test_a_reply_has_a_limit(served, monkeypatch):
    monkeypatch.setattr(pooling, "MAX_REPLY_VALUES", 64 * 10)
    post(served, "/pooling", input="x" * 8, task="token_embed")
    reply = served.http.post("/pooling", json={"input": "x" * 9, "task": "token_embed"})
    assert "over 640 numbers" in error_of(reply, 400)["message"]


def test_truncation_and_hanging_up(served, folders):
    expected = post(served, EMBED, input="x" * 99, truncate_prompt_tokens=-1)
    assert expected["usage"]["prompt_tokens"] == 32
    with serving(folders["embedder"], {"truncate": True, "precision": "f32"}) as cutting:
        assert post(cutting, EMBED, input="x" * 99)["data"] == expected["data"]
        with Steps(cutting.llm) as steps:
            with cutting.send(EMBED, {"input": ["x" * 30] * 2000}):
                until(lambda: steps.begun and cutting.llm.stats().queue_depth)
            until(lambda: cutting.metric("dunnock_http_requests_total", status="499"))
        until(lambda: cutting.llm.stats().total_cancelled and not cutting.llm.stats().queue_depth)
        assert cutting.llm.stats().total_requests < 300


def test_the_shared_config_is_for_pooling_models_without_their_own(folders, tmp_path):
    (config := tmp_path / "models.toml").write_text('[own.pooler_config]\npooling_type = "CLS"')
    [own] = model_entries(
        [f"own={folders['embedder']}"],
        {"backend": "reference"},
        config_tables(config),
        all_tables=True,
    )
    shared = PoolerConfig(pooling_type="MAX")

    def types(**sources):
        models = load_models(
            [
                ModelEntry(
                    name,
                    str(at),
                    own.options if name == "own" else {"backend": "reference"},
                    shared,
                )
                for name, at in sources.items()
            ]
        )
        asyncio.run(models.close())
        return [model.llm.pooler_config.seq_pooling_type for model in models]

    assert types(chat=folders["chat"], a=folders["embedder"], own=own.source) == [
        "LAST",
        "MAX",
        "CLS",
    ]
    assert types(chat=folders["chat"]) == ["MAX"]


def test_an_empty_text_has_a_vector(served, folders):
    with opened(folders["embedder"]) as llm:
        expected = llm.embed(["a", ""])
    close([each["embedding"] for each in post(served, EMBED, input=["a", ""])["data"]], expected)


def test_ids_with_no_frame_get_a_warning_about_langchain(served):
    ids = post(served, "/tokenize", model="embedder", prompt="a bird")["tokens"]
    assert "dunnock-warning" not in served.http.post(EMBED, json={"input": [ids]}).headers
    reply = served.http.post(EMBED, json={"input": [ids[1:-1]]})
    assert "check_embedding_ctx_length" in reply.headers["dunnock-warning"]


def test_a_vector_that_is_cut_with_no_training_for_it_gets_a_warning(served):
    trained, other = (
        served.http.post(EMBED, json={"model": name, "input": "a", "dimensions": 8}).headers
        for name in ("embedder", "chat")
    )
    assert "dunnock-warning" not in trained and "shortened" in other["dunnock-warning"]


def test_an_over_long_input_names_the_field_and_the_flag(served):
    message = error_of(served.http.post(EMBED, json={"input": "a " * 99}), 400)["message"]
    assert "truncate_prompt_tokens" in message and "--truncate" in message


def test_the_forms_of_text_embeddings_inference(served):
    vectors = [each["embedding"] for each in post(served, EMBED, input=SHORT)["data"]]
    assert post(served, "/embed", inputs=SHORT) == vectors
    assert len(post(served, "/embed", inputs="a " * 99, truncate=True)) == 1
    logits = post(served, "/score", queries="a", documents=SHORT, use_activation=False)["data"]
    best = sorted(logits, key=lambda each: -each["score"])
    raw = post(served, "/rerank", query="a", texts=SHORT, raw_scores=True, return_text=True)
    assert raw == [
        {"index": e["index"], "score": e["score"], "text": SHORT[e["index"]]} for e in best
    ]
    sigmoids = [1 / (1 + np.exp(-each["score"])) for each in best]
    close([each["score"] for each in post(served, "/rerank", query="a", texts=SHORT)], sigmoids)
    results = post(served, "/v2/rerank", query="a", documents=SHORT, top_k=2)["results"]
    close([each["relevance_score"] for each in results], sigmoids[:2])


def test_max_tokens_per_doc(served):
    def scored(document, **more):
        [result] = post(served, "/v2/rerank", query="a", documents=[document], **more)["results"]
        assert result["document"]["text"] == document
        return result["relevance_score"]

    assert scored("a a a a a", max_tokens_per_doc=2) == scored("a a") != scored("a a a a a")
    assert scored("a " * 999, max_tokens_per_doc=4096) > 0
