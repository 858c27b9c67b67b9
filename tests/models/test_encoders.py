"""Encoders and classification heads against transformers, and as GGUF against llama.cpp."""

import numpy as np
import pytest

from dunnock.errors import UnsupportedModel
from dunnock.export.quantize import write_gguf
from tests import logits
from tests.models import states
from tests.models.made import SIZES, made

pytestmark = pytest.mark.heavy

LONG = np.random.default_rng(1).integers(3, 320, 150).tolist()  # past MPNet's farthest bucket
TEXTS = [[5, 6, 1, 7, 1, 1, 8], LONG, [9]]  # 1 is the padding id
_KV = {"num_key_value_heads": 2, "head_dim": 16}
_MODERN = {"num_hidden_layers": 4, "local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "Bert": {},
    "Roberta": {"type_vocab_size": 1},
    "XLMRoberta": {"type_vocab_size": 1},
    "DistilBert": {"hidden_dim": 96},
    "MPNet": {},
    "ModernBert": _MODERN,
    "NomicBert": {},
}
HEADS = ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]
MODELS = {family + head: (family + head, own) for family, own in FAMILIES.items() for head in HEADS}
MODELS |= {
    "BertForPreTraining": ("BertForPreTraining", {}),
    "modern-mean": (
        "ModernBertForSequenceClassification",
        _MODERN | {"classifier_pooling": "mean"},
    ),
    "modern-biases": (
        "ModernBertForSequenceClassification",
        _MODERN | {f"{part}_bias": True for part in ("attention", "mlp", "norm", "classifier")},
    ),
    "EmbeddingGemma": (
        "Gemma3TextModel",
        _KV | _SLIDING | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 16},
    ),
    "Qwen3Model": ("Qwen3Model", _KV),
    "Qwen3Model-tied": ("Qwen3Model", _KV | {"tie_word_embeddings": True}),
}
MODELS |= {
    family + head: (family + head, _KV if family != "GPT2" else {})
    for family in ("Qwen3", "Llama", "GPT2")
    for head in HEADS[2:]
}
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": "",
    "sentence-transformers/all-mpnet-base-v2": "",
    "FacebookAI/roberta-base": "",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "ForSequenceClassification",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "ForSequenceClassification",
    "dslim/bert-base-NER": "ForTokenClassification",
}
PORTABLE = [f"{family}Model" for family in FAMILIES if family != "MPNet"] + ["EmbeddingGemma"]
RANKERS = [f"{family}ForSequenceClassification" for family in ("Bert", "Roberta", "ModernBert")]
RANKERS += ["modern-mean", "Qwen3ForSequenceClassification"]


def make(folder, name):
    class_name, own = MODELS[name]
    return made(folder, class_name, **SIZES | own, id2label=dict(enumerate("abc")))


def assert_close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("name", MODELS)
def test_against_transformers(tmp_path, name):
    import torch

    model = make(tmp_path, name)
    typed = getattr(model.config, "type_vocab_size", 1) > 1
    types = [[int(typed and i > 3) for i in range(len(text))] for text in TEXTS]
    for backend in logits.BACKENDS:
        network, results = states.from_dunnock(tmp_path, TEXTS, types, backend)
        assert (network.head, network.token_types) == (None, 1 + typed)
        assert bool(network.classifier) == ("Classification" in MODELS[name][0])
        for text, kinds, hidden in zip(TEXTS, types, results, strict=True):
            inputs = {"input_ids": torch.tensor([text])}
            inputs |= {"token_type_ids": torch.tensor([kinds])} if typed else {}
            assert_close(hidden, model.base_model(**inputs).last_hidden_state[0])
            if network.classifier:
                assert network.classifier.labels == ("a", "b", "c")
                assert_close(
                    states.classified(network.classifier, hidden), model(**inputs).logits[0]
                )


@pytest.mark.parametrize("name", REAL)
def test_real_models(name):
    import torch
    import transformers

    kind = getattr(transformers, f"AutoModel{REAL[name]}")
    model = kind.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokens = logits.prose(name)
    network, [hidden] = states.from_dunnock(name, [tokens], backend="cpu")
    assert_close(hidden, model.base_model(torch.tensor([tokens])).last_hidden_state[0])
    if REAL[name]:
        assert network.classifier.labels == tuple(model.config.id2label.values())
        expected = model(torch.tensor([tokens])).logits[0]
        assert_close(states.classified(network.classifier, hidden), expected)


@pytest.mark.parametrize("name", PORTABLE + RANKERS)
def test_as_gguf(tmp_path, name):
    make(tmp_path, name)
    write_gguf(tmp_path, path := tmp_path / "model.gguf", "F32")
    original, [expected] = states.from_dunnock(tmp_path, [LONG])
    network, [hidden] = states.from_dunnock(path, [LONG])
    assert_close(hidden, expected)
    assert (network.max_length, network.token_types) == (original.max_length, original.token_types)
    # llama.cpp has GELU from a float16 table, and by tanh.
    assert_close(states.from_llama_cpp(path, LONG), expected, 1e-2)
    if name in RANKERS:
        scores = states.classified(network.classifier, hidden)
        assert_close(scores, states.classified(original.classifier, expected))
        assert network.classifier.labels == ("a", "b", "c")
        if network.family == "qwen3":
            scores = np.exp(scores) / np.exp(scores).sum()
        assert_close(states.from_llama_cpp(path, LONG, 3, "RANK"), scores, 1e-2)


@pytest.mark.parametrize(
    "name",
    [
        "MPNetModel",
        "BertForTokenClassification",
        "DistilBertForSequenceClassification",
        "LlamaForSequenceClassification",
        "modern-biases",
    ],
)
def test_what_gguf_cannot_describe(tmp_path, name):
    make(tmp_path, name)
    with pytest.raises(UnsupportedModel, match="no way to describe"):
        write_gguf(tmp_path, tmp_path / "model.gguf", "F32")
