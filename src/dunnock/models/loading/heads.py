"""Reading what follows the final hidden states: logits, labels or a projection."""

import logging
from collections.abc import Callable
from typing import cast, get_args

from dunnock.formats.tensor import Tensor
from dunnock.models.classifier import Classifier, Dense, DenseActivation, Pooling
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import Weights
from dunnock.models.ops import Linear, Norm

# Endings of transformers' class names, each with whether it classifies every token.
_CLASSIFIERS = {
    "ForSequenceClassification": False,
    "ForRewardModel": False,
    "ForTokenClassification": True,
    "ForProcessRewardModel": True,
}
_GGUF_POOLINGS: dict[int, Pooling] = {1: "MEAN", 2: "CLS", 3: "LAST"}
_GGUF_ACTIVATIONS = ("gelu", "silu", "tanh")
_MAX_LABELS = 1 << 16


def read_head(settings: Settings, weights: Weights, embedding: Tensor) -> Linear | None:
    """The language-model head. Like transformers, it unties a stored head that differs."""
    tied = settings.switch("tie_word_embeddings")
    name = _class_name(settings)
    if "output.weight" in weights:
        if tied and weights.drop_if_copy("output.weight", "token_embd.weight"):
            return Linear(embedding)
    elif weights.bare and (not tied or (name.endswith("Model") and "LMHead" not in name)):
        return None
    elif tied is not False:
        return Linear(embedding)
    bias = None if settings.from_gguf else False
    return weights.linear("output", embedding.rows, embedding.columns, bias)


def read_classifier(
    settings: Settings, weights: Weights, variant: Variant, width: int, norm: Callable[[str], Norm]
) -> Classifier | None:
    """`cls`, its activation and `cls.norm` where the model has them, then `cls.output`."""
    name = _class_name(settings)
    per_token = next((each for end, each in _CLASSIFIERS.items() if name.endswith(end)), None)
    if per_token is None:
        stored = "cls.output.weight" in weights
        if name or not stored or (settings.from_gguf and not variant.gguf_classifier):
            if not (stored or settings.from_gguf):  # a pooler, or part of a pretraining head
                weights.skip("cls.", "cls.norm.")
            return None
    layers: list[Dense | Norm] = []
    if per_token and variant.norms == "after":
        weights.skip("cls.")  # BERT's pooler, which older releases of transformers saved anyway
    elif "cls.weight" in weights or (variant.centered and not variant.causal and name):
        layers.append(_dense(weights, "cls", width, _activation(settings, variant), width))
        if "cls.norm.weight" in weights:
            layers.append(norm("cls.norm"))
    elif variant.norms == "after":
        logging.getLogger(__name__).warning(
            "%s has no pooler layer before its classifier. llama.cpp's converter drops BERT's, "
            "and then scores are not those of the original model",
            settings.source,
        )
    layers.append(output := _dense(weights, "cls.output", width))
    multi_label = settings.stored.get("problem_type") == "multi_label_classification"
    if per_token or multi_label or not variant.gguf_classifier or (variant.causal and layers[1:]):
        settings.inexpressible.append("this model's classifier")
    padding = settings.stored.get("pad_token_id") if variant.causal else None
    return Classifier(
        tuple(layers),
        _labels(settings, len(output.weight)),
        bool(per_token),
        "LAST" if variant.causal else _pooling(settings),
        multi_label,
        padding if type(padding) is int else None,
    )


def read_projection(settings: Settings, weights: Weights, width: int) -> tuple[Dense, ...]:
    """sentence-transformers' Dense modules, as GGUF holds them."""
    layers = []
    for stem in ("dense_2", "dense_3"):
        if settings.from_gguf and f"{stem}.weight" in weights:
            layers.append(_dense(weights, stem, width))
            width = len(layers[-1].weight)
            settings.pass_over(f"{stem}_feat_in", f"{stem}_feat_out", "embedding_length_out")
    return tuple(layers)


def _class_name(settings: Settings) -> str:
    names = settings.stored.get("architectures") or [""]
    if not isinstance(names, list) or not isinstance(names[0], str):
        raise settings.stored.bad("architectures", "a list of names")
    return names[0]


def _dense(
    weights: Weights,
    stem: str,
    inputs: int,
    activation: DenseActivation = "identity",
    outputs: int | None = None,
) -> Dense:
    name = f"{stem}.weight"
    outputs = outputs or min(weights.stored(name).rows, _MAX_LABELS) or 1
    return Dense(
        weights.array(name, outputs, inputs), weights.bias(stem, outputs, None), activation
    )


def _activation(settings: Settings, variant: Variant) -> DenseActivation:
    key = "classifier.activation"
    name = settings.stored.choice(
        settings.name(key), get_args(DenseActivation), variant.classifier_activation
    )
    settings.exported[key] = name
    if name not in _GGUF_ACTIVATIONS:
        settings.inexpressible.append(f"a classifier with the activation {name}")
    return cast(DenseActivation, name)


def _pooling(settings: Settings) -> Pooling:
    key, stored = "classifier.pooling_type", settings.stored
    if not settings.from_gguf:
        mean = stored.choice(settings.name(key), ("cls", "mean"), "cls") == "mean"
        number = 1 if mean else 2
    elif (number := stored.count(key, settings.exported.get(key, 2))) not in _GGUF_POOLINGS:
        raise stored.unsupported(key)
    settings.exported[key] = number
    return _GGUF_POOLINGS[number]


def _labels(settings: Settings, count: int) -> tuple[str, ...]:
    key, usual = "classifier.output_labels", [f"LABEL_{index}" for index in range(count)]
    if settings.from_gguf:
        labels = settings.stored.get(key, usual)
    else:
        key, names = "id2label", settings.stored.table("id2label")
        labels = [names.get(str(index), label) for index, label in enumerate(usual)]
    if not isinstance(labels, list) or len(labels) != count:
        raise settings.stored.bad(key, f"the names of {count} labels")
    settings.exported["classifier.output_labels"] = labels = list(map(str, labels))
    return tuple(labels)
