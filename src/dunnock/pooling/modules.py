"""The modules in modules.json, as older and current sentence-transformers save them."""

import json
from dataclasses import replace

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import safetensors_file
from dunnock.formats.checkpoint import FolderCheckpoint
from dunnock.formats.tensor import Floats
from dunnock.models.classifier import Classifier, Dense
from dunnock.models.loading.values import Values
from dunnock.models.ops import Norm
from dunnock.pooling.heads import Activation, Layer, output_width
from dunnock.pooling.methods import MEAN_SQRT
from dunnock.pooling.recipe import Recipe

MAX_MODULES = 64
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
# Each pooling mode, with our name for it and its flag in older files. Vectors join in this order.
_METHODS = {
    "cls": ("CLS", "cls_token"),
    "max": ("MAX", "max_tokens"),
    "mean": ("MEAN", "mean_tokens"),
    "mean_sqrt_len_tokens": (MEAN_SQRT, "mean_sqrt_len_tokens"),
    "weightedmean": ("WEIGHTED_MEAN", "weightedmean_tokens"),
    "lasttoken": ("LAST", "lasttoken"),
}
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
_TOKENS, _SENTENCE, _SCORES = "token_embeddings", "sentence_embedding", "scores"


def values_of(checkpoint: FolderCheckpoint, name: str) -> Values:
    """A JSON file's settings; none if there is no such file."""
    return Values(f"{checkpoint.name}: {name}", checkpoint.json(name) or {})


def read_activation(checkpoint: FolderCheckpoint, path: object) -> Activation:
    """The activation that a PyTorch class stands for."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in _ACTIVATIONS:
        raise UnsupportedModel(f"{checkpoint.name}: the activation {path!r:.200} is not supported")
    return _ACTIVATIONS[name]


def read_modules(checkpoint: FolderCheckpoint, text: str, recipe: Recipe) -> Recipe:
    """`recipe` with the modules in `text`, which is modules.json."""
    modules = _listed(checkpoint, text)
    recipe = replace(recipe, normalizes=False)
    for index, (kind, folder) in enumerate(modules):
        is_late = kind == "Pooling" and (recipe.methods or recipe.token_layers)
        if (kind == "Transformer") != (index == 0) or is_late:
            order = ", ".join(kind for kind, _ in modules)
            raise UnsupportedModel(f"{checkpoint.name}: the modules {order} are not supported")
        if kind in ("Transformer", "Dropout"):
            continue
        name = f"{folder}/config.json"
        if kind != "Normalize" and checkpoint.json(name) is None:
            raise BadModel(f"{checkpoint.name}: {name} is missing")
        settings = values_of(checkpoint, name)
        if kind == "Pooling":
            include_prompt = settings.flag("include_prompt", True)
            recipe = replace(recipe, methods=_methods(settings), include_prompt=include_prompt)
            recipe = replace(recipe, classifier=None)  # it pools the backbone, whatever the head
        elif kind == "LogitScore":
            if not recipe.generates:
                raise BadModel(f"{checkpoint.name} has a LogitScore module, but no head for logits")
            keys = ["true_token_id", *(["false_token_id"] if "false_token_id" in settings else [])]
            recipe = replace(recipe, verdict=tuple(settings.count(key, least=0) for key in keys))
        else:
            recipe = _with_layer(checkpoint, kind, folder, settings, recipe)
    # A final Normalize module counts as the activation, which a caller can turn off.
    if recipe.layers[-1:] == ("normalize",):
        return replace(recipe, layers=recipe.layers[:-1], normalizes=True)
    if not recipe.methods and recipe.token_layers[-1:] == ("normalize",):
        return replace(recipe, token_layers=recipe.token_layers[:-1], normalizes=True)
    return recipe


def _listed(checkpoint: FolderCheckpoint, text: str) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    where = f"{checkpoint.name}: modules.json"
    try:
        modules = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(text)]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BadModel(f"{where} must list modules, each with a type and a path") from error
    if not 0 < len(modules) <= MAX_MODULES:
        raise BadModel(f"{where} must list 1 to {MAX_MODULES} modules")
    for kind, _ in modules:
        if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in _KINDS:
            only = ", ".join(_KINDS)
            raise UnsupportedModel(f"{where}: {kind!r:.200} is not supported (only {only})")
    return [(kind.rpartition(".")[2], folder) for kind, folder in modules]


def _methods(settings: Values) -> tuple[str, ...]:
    modes = settings.get("pooling_mode")
    if modes is None:
        flagged = [name for name, key in _METHODS.values() if settings.flag(f"pooling_mode_{key}")]
        return tuple(flagged or ["MEAN"])
    modes = modes if isinstance(modes, list) else [modes]
    if not 0 < len(modes) <= len(_METHODS) or not all(str(mode) in _METHODS for mode in modes):
        raise settings.unsupported("pooling_mode")
    return tuple(_METHODS[mode][0] for mode in modes)


def _with_layer(
    checkpoint: FolderCheckpoint, kind: str, folder: str, settings: Values, recipe: Recipe
) -> Recipe:
    """A module after pooling works on the text's vector, and one without it on each token's."""
    source = _SENTENCE if recipe.methods else _TOKENS
    settings.choice("module_input_name", [source], _SENTENCE)
    outputs = [source, _SCORES] if recipe.methods else [source]
    target = settings.choice("module_output_name", outputs, source)
    width = recipe.width * max(len(recipe.methods), 1)
    width = output_width((*recipe.token_layers, *recipe.layers), width)
    added = _layers(checkpoint, kind, folder, settings, width)
    if source == _TOKENS:
        return replace(recipe, token_layers=(*recipe.token_layers, *added))
    recipe = replace(recipe, layers=(*recipe.layers, *added))
    if target == _SENTENCE:
        return recipe
    labels = tuple(f"LABEL_{index}" for index in range(output_width(added, width)))
    return replace(recipe, classifier=Classifier((), labels))


def _layers(
    checkpoint: FolderCheckpoint, kind: str, folder: str, settings: Values, width: int
) -> tuple[Layer, ...]:
    if kind == "Normalize":
        return ("normalize",)
    if kind == "LayerNorm":
        shapes: dict[str, tuple[int, ...]] = {"norm.weight": (width,), "norm.bias": (width,)}
        weight, bias = _weights(checkpoint, folder, shapes)
        return (Norm(weight, 1e-5, bias, centered=True),)
    settings.refuse_unread(["use_residual"], use_residual=False)
    size = settings.count("out_features")
    shapes = {"linear.weight": (size, width)}
    if settings.flag("bias", True):
        shapes["linear.bias"] = (size,)
    weight, *biases = _weights(checkpoint, folder, shapes)
    activation = read_activation(checkpoint, settings.get("activation_function", "torch.nn.Tanh"))
    return Dense(weight, biases[0] if biases else None), activation


def _weights(
    checkpoint: FolderCheckpoint, folder: str, shapes: dict[str, tuple[int, ...]]
) -> list[Floats]:
    tensors = safetensors_file.read_folder(checkpoint.place(folder))
    found = {name: tensor.shape for name, tensor in tensors.items()}
    if found != shapes:
        raise BadModel(f"{checkpoint.name}: {folder} has the tensors {found!r:.300}, not {shapes}")
    return [tensors[name].floats() for name in shapes]
