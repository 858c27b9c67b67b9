"""Published encoders, against sentence-transformers and transformers."""

import numpy as np
import pytest

from dunnock import LLM
from dunnock.errors import ContextLengthExceeded

pytestmark = pytest.mark.heavy

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The dunnock is a small brown bird that creeps along under hedges.",
    "Angela Merkel met Emmanuel Macron in Strasbourg, at the European Parliament.",
    "What a dull, lifeless film. I want those two hours back!",
    "  Café crème\tet crêpes, s'il vous plaît\r\n",
    "篱雀是一种小型鸣禽 🐦",
    "x",
    "",
    "A literal [SEP] and </s> in the text",
    "def f(x): return x ** 2  # 1234567890",
    " ".join(f"Line {n} of a long report on hedge birds." for n in range(70)),
]
CUT = {"truncate_prompt_tokens": -1}


def cosines(ours, theirs):
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours * theirs).sum(axis=1) / norms


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        (MINILM, 256),
        ("sentence-transformers/all-mpnet-base-v2", 384),
        ("intfloat/e5-small-v2", 512),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128),
    ],
)
def test_embeddings(name, limit):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1)
    with LLM(name) as llm:
        assert llm.max_model_len == limit
        ours = llm.embed(TEXTS, **CUT)
        alone = np.concatenate([llm.embed(text, **CUT) for text in TEXTS[:-1]])
    print(name, "worst cosine", cosines(ours, theirs).min())
    assert cosines(ours, theirs).min() >= 0.9995
    lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    np.testing.assert_allclose(*lengths, rtol=0.01)
    np.testing.assert_array_equal(alone, ours[:-1])


def test_minilm_takes_the_limit_that_sentence_transformers_does():
    with LLM(MINILM) as llm:
        assert llm.embed("bird " * 200).shape == (1, 384)
        with pytest.raises(ContextLengthExceeded, match="402 tokens, but the limit is 256"):
            llm.embed("bird " * 400)


def test_cross_encoder():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Which bird lives in hedges?"
    pairs = [(query, text) for text in TEXTS if text] + [(TEXTS[-1], TEXTS[-1][:2000])]
    theirs = CrossEncoder(name, device="cpu").predict(pairs, batch_size=1)
    with LLM(name, precision="f32") as llm:
        ours = llm.score(*zip(*pairs, strict=True), **CUT)
    print(name, "worst difference", np.abs(ours - theirs).max())
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "task", "loader"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify", "Sequence"),
        ("dslim/bert-base-NER", "token_classify", "Token"),
    ],
)
def test_classifiers(name, task, loader):
    import torch
    import transformers

    model = getattr(transformers, f"AutoModelFor{loader}Classification").from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with LLM(name, precision="f32") as llm, torch.no_grad():
        assert llm.tasks == (task,)
        worst = 0
        for text in TEXTS[:-1]:
            logits = model(**tokenizer(text, return_tensors="pt")).logits[0]
            [raw], [probs] = llm.encode(text, use_activation=False), llm.encode(text)
            np.testing.assert_allclose(raw, logits, atol=1e-3, rtol=0)
            np.testing.assert_allclose(probs, logits.softmax(-1), atol=1e-3, rtol=0)
            worst = max(worst, np.abs(raw - logits.numpy()).max())
        if task == "classify":
            assert llm.classify(TEXTS[2])[0].label == "NEGATIVE"
    print(name, "worst difference", worst)
