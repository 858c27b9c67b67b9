"""Final hidden states and a classifier's logits, from dunnock and from llama.cpp."""

import math

import numpy as np

from dunnock import ModelConfig
from dunnock.core.executor import PAGE_TOKENS, Capacity, Step
from dunnock.models.ops import Norm

_ACTIVATIONS = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": np.vectorize(lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2)))),
}


def from_dunnock(source, texts, types=None, backend="reference"):
    """The network, and [tokens, width] for each list of ids. They all run in one step."""
    model = ModelConfig(backend=backend, precision="f32").load(source)
    offsets, each = np.cumsum([0, *map(len, texts)]), -(-max(map(len, texts)) // PAGE_TOKENS)
    tokens, count = np.concatenate(texts), len(texts)
    arrays = (
        tokens,
        np.concatenate([np.arange(len(text)) for text in texts]),
        np.concatenate(types) if types else 0 * tokens,
        offsets,
        np.arange(count * each).reshape(count, each),
        np.arange(count),
        np.arange(len(tokens)),
    )
    pages = count * each if model.network.caches else 0
    executor = model.program.executor(Capacity(len(tokens), count, pages, "f32"))
    hidden = executor.forward(Step(*(array.astype(np.int32) for array in arrays), 0)).hidden
    return model.network, np.split(hidden.copy(), offsets[1:-1])


def applied(layers, x):
    for layer in layers:
        bias = 0 if layer.bias is None else layer.bias
        if isinstance(layer, Norm):
            x = x - x.mean(axis=-1, keepdims=True)
            x = x / np.sqrt(x.var(axis=-1, keepdims=True) + layer.epsilon) * layer.weight + bias
        else:
            x = _ACTIVATIONS[layer.activation](x @ layer.weight.T + bias)
    return x


def classified(classifier, hidden):
    pooled = {"CLS": hidden[0], "LAST": hidden[-1], "MEAN": hidden.mean(axis=0)}
    return applied(
        classifier.layers, hidden if classifier.per_token else pooled[classifier.pooling]
    )


def from_llama_cpp(path, tokens, outputs=None, pooling="NONE"):
    """Hidden states, or with a `pooling` such as RANK, its first `outputs` values."""
    import llama_cpp

    model = llama_cpp.Llama(
        str(path),
        embedding=True,
        pooling_type=getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{pooling}"),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        type_k=llama_cpp.GGML_TYPE_F32,
        type_v=llama_cpp.GGML_TYPE_F32,
        verbose=False,
    )
    model._batch.add_sequence(tokens, 0, True)
    model._ctx.decode(model._batch)
    if outputs:
        result = np.array(llama_cpp.llama_get_embeddings_seq(model.ctx, 0)[:outputs])
    else:
        values = llama_cpp.llama_get_embeddings(model.ctx)[: len(tokens) * model.n_embd()]
        result = np.array(values).reshape(len(tokens), -1)
    model.close()
    return result
