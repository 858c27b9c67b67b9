"""Reading what follows the final hidden states: logits, labels or a projection."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import cast, get_args

from dunnock.formats.tensor import Tensor
from dunnock.models.classifier import Classifier, Dense, DenseActivation, Pooling
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.variant import Variant
from dunnock.models.loading.weights import ModelWeights
from dunnock.models.ops import Linear, Norm

# Endings of transformers' class names, each with whether it classifies every token.
_CLASSIFIERS = {
    "ForSequenceClassification": False,
    "ForRewardModel": False,
    "ForTokenClassification": True,
    "ForProcessRewardModel": True,
}
GGUF_POOLINGS: dict[int, Pooling] = {1: "MEAN", 2: "CLS", 3: "LAST"}
_MAX_LABELS = 1 << 16


def read_head(settings: ModelSettings, weights: ModelWeights, embedding: Tensor) -> Linear | None:
    """The language-model head. As in transformers, a stored head that differs is not tied."""
    tied = settings.switch("tie_word_embeddings")
    name = _class_name(settings)
    shared = Linear(embedding, origin=weights.origin("output", embedding.rows))
    if "output.weight" in weights:
        if tied and weights.drop_if_copy("output.weight", "token_embd.weight"):
            return shared
    elif weights.bare and (not tied or (name.endswith("Model") and "LMHead" not in name)):
        return None
    elif tied is not False:
        return replace(shared, rotation=weights.rotations.of_tied_head(embedding.columns))
    bias = None if settings.from_gguf else False
    return weights.linear("output", embedding.rows, embedding.columns, bias)


def read_classifier(
    settings: ModelSettings,
    weights: ModelWeights,
    variant: Variant,
    width: int,
    norm: Callable[[str], Norm],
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
        usual = variant.classifier_activation
        activation = settings.choice("classifier.activation", get_args(DenseActivation), usual)
        layers.append(_dense(weights, "cls", width, cast(DenseActivation, activation), width))
        if "cls.norm.weight" in weights:
            layers.append(norm("cls.norm"))
    elif variant.norms == "after":
        logging.getLogger(__name__).warning(
            "%s has no pooler layer before its classifier. llama.cpp's converter drops BERT's, "
            "and then scores are not those of the original model",
            weights.source,
        )
    layers.append(output := _dense(weights, "cls.output", width))
    padding = settings.get("pad_token_id") if variant.causal else None
    return Classifier(
        tuple(layers),
        _labels(settings, len(output.weight)),
        bool(per_token),
        "LAST" if variant.causal else _pooling(settings),
        settings.get("problem_type") == "multi_label_classification",
        padding if type(padding) is int else None,
    )


def read_projection(
    settings: ModelSettings, weights: ModelWeights, width: int
) -> tuple[Dense, ...]:
    """sentence-transformers' Dense modules, as GGUF holds them."""
    layers = []
    for stem in ("dense_2", "dense_3"):
        if settings.from_gguf and f"{stem}.weight" in weights:
            layers.append(_dense(weights, stem, width))
            width = len(layers[-1].weight)
            settings.ignore(f"{stem}_feat_in", f"{stem}_feat_out", "embedding_length_out")
    return tuple(layers)


def _class_name(settings: ModelSettings) -> str:
    names = settings.get("architectures") or [""]
    if not isinstance(names, list) or not isinstance(names[0], str):
        raise settings.bad("architectures", "a list of names")
    return names[0]


def _dense(
    weights: ModelWeights,
    stem: str,
    inputs: int,
    activation: DenseActivation = "identity",
    outputs: int | None = None,
) -> Dense:
    name = f"{stem}.weight"
    outputs = outputs or min(weights.stored(name).rows, _MAX_LABELS) or 1
    weight = weights.array(name, outputs, inputs)
    return Dense(weight, weights.bias(stem, outputs, None), activation)


def _pooling(settings: ModelSettings) -> Pooling:
    key = "classifier.pooling_type"
    if not settings.from_gguf:
        return "MEAN" if settings.choice(key, ("cls", "mean"), "cls") == "mean" else "CLS"
    if (number := settings.count(key, 2)) not in GGUF_POOLINGS:
        raise settings.unsupported(key)
    return GGUF_POOLINGS[number]


def _labels(settings: ModelSettings, count: int) -> tuple[str, ...]:
    key, usual = "classifier.output_labels", [f"LABEL_{index}" for index in range(count)]
    if settings.from_gguf:
        labels = settings.get(key, usual)
    else:
        key, names = "id2label", settings.table("id2label")
        labels = [names.get(str(index), label) for index, label in enumerate(usual)]
    if not isinstance(labels, list) or len(labels) != count:
        raise settings.bad(key, f"the names of {count} labels")
    return tuple(map(str, labels))
