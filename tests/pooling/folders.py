"""sentence-transformers' files for small random models, in its older layout."""

import json

import numpy as np
from safetensors.numpy import save_file

from dunnock import LLM, PoolerConfig
from dunnock.core.sequences import Chunk
from tests.tiny import tiny_model

OPEN, CLOSE = 1, 0
TEXTS = [
    "Hello world",
    "the bird sings and the bird sings every morning",
    "x",
    "Once upon a time, " * 8,
]
PAIR_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def embedder(
    folder, family="bert", *, pooling=None, dense=None, normalize=True, limit=48, **config
):
    """`dense` is a weight, [outputs, 64], for a Dense module with tanh."""
    folder = framed(tiny_model(folder, family, **config))
    kinds = ["Transformer", "Pooling", *["Dense"] * (dense is not None), *["Normalize"] * normalize]
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    write(folder, "modules.json", modules)
    write(folder, "sentence_bert_config.json", {"max_seq_length": limit, "do_lower_case": False})
    write(folder, "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    if dense is not None:
        write(folder, "2_Dense/config.json", {"out_features": len(dense), "bias": False})
        save_file({"linear.weight": dense}, folder / "2_Dense/model.safetensors")
    return folder


def classifier(folder, labels, kind="Sequence", **config):
    architectures = [f"BertFor{kind}Classification"]
    labels = dict(enumerate(labels))
    return framed(
        tiny_model(folder, "bert", architectures=architectures, id2label=labels, **config)
    )


def framed(folder, kind="BertProcessing", **options):
    """Makes the tokenizer put OPEN before a text and CLOSE, which is not its EOS, after it."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    marks = {"cls": ["<|im_start|>", OPEN], "sep": ["<|endoftext|>", CLOSE]}
    write(folder, "tokenizer.json", spec | {"post_processor": {"type": kind, **marks, **options}})
    return folder


def with_yes_and_no(folder):
    """Gives the tokenizer's last three ids to `ye`, `yes` and `no`."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    model = spec["model"]
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < 317}
    model["vocab"] |= {"ye": 317, "yes": 318, "no": 319}
    model["merges"][-3:] = [["y", "e"], ["ye", "s"], ["n", "o"]]
    write(folder, "tokenizer.json", spec)
    return folder


def rows_of(llm, tokens, *, logits=False, types=None):
    """Each token's final hidden state or logits, from one pass on a context of its own."""
    sequences = llm.model.context().build().sequences
    chunk = Chunk(0, 0, tokens, range(len(tokens)), logits=logits, token_types=types)
    return sequences.forward([chunk])[0].values.astype(np.float64)


def opened(folder, **config):
    """On the reference backend, with these fields of `PoolerConfig`."""
    return LLM(folder, backend="reference", precision="f32", pooler_config=PoolerConfig(**config))


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-4)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)
