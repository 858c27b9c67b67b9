"""From a checkpoint to a network."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module

from dunnock.checks import one_of
from dunnock.errors import BadModel, InvalidRequest
from dunnock.formats import quants
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.formats.tensor import Tensor
from dunnock.models import families
from dunnock.models.loading.family import SETTING_NAMES, Family
from dunnock.models.loading.quantization import read_quantization
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.values import Values
from dunnock.models.loading.weights import ModelWeights
from dunnock.models.network import Network

# Every family in every file of `families/`. Each comes after the one that it is derived from.
FAMILIES = [
    value
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    for value in vars(import_module(module.name)).values()
    if isinstance(value, Family)
]
GGUF_FAMILIES = {family.name: family for family in reversed(FAMILIES) if family.in_gguf}
_FOLDER_FAMILIES = {name: family for family in FAMILIES for name in family.model_types}
# Each multimodal `model_type`, with its language model's in case `text_config` names none.
_MULTIMODAL = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "gemma4_unified": "gemma4_unified_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
}
# A GGUF's keys for its vision and audio towers, which text does not pass through.
_OTHER_MODALITIES = ("vision.", "mm.", "audio.", "vision_start_", "vision_end_", "image_token_id")


def build_network(
    checkpoint: Checkpoint, *, precision: str = "auto", max_model_len: int | None = None
) -> Network:
    """The checkpoint's network, with every shape checked. Its matrices stay in their files."""
    one_of("precision", precision, quants.PRECISIONS, partial(InvalidRequest, param="precision"))
    network, _ = read_model(checkpoint, precision, max_model_len)
    if max_model_len is None:
        return network
    if not 1 <= max_model_len <= network.max_length:
        raise InvalidRequest(
            f"max_model_len is {max_model_len}, but {checkpoint.name} "
            f"takes from 1 to {network.max_length} tokens",
            param="max_model_len",
        )
    return replace(network, max_length=max_model_len)


def read_model(
    checkpoint: Checkpoint, precision: str = "f32", max_model_len: int | None = None
) -> tuple[Network, Reader]:
    """The network, and the reader that holds the settings and tensors behind it."""
    family, settings = recognize(checkpoint)
    reader = open_reader(checkpoint, family, settings, precision, max_model_len)
    reader.require_layers()
    network = family.build(reader)
    settings.refuse_unhandled()
    reader.weights.refuse_unread()
    return network, reader


def open_reader(
    checkpoint: Checkpoint,
    family: Family,
    settings: ModelSettings,
    precision: str,
    max_model_len: int | None = None,
) -> Reader:
    scale_block = read_quantization(checkpoint.name, settings)
    if not checkpoint.tensors:
        raise BadModel(f"{checkpoint.name} holds no weights")
    weights = ModelWeights(checkpoint, family.tensors, partial(shrunk, precision), scale_block)
    variant = family.variant(settings) if callable(family.variant) else family.variant
    settings.expect(family.expects)
    return Reader(family.name, variant, settings, weights, max_model_len)


def recognize(
    checkpoint: Checkpoint, aliases: Mapping[str, str] | None = None
) -> tuple[Family, ModelSettings]:
    """`aliases` are further architectures and model types, each with the one it is read as."""
    aliases = aliases or {}
    if isinstance(checkpoint, GgufCheckpoint):
        key, metadata = "general.architecture", checkpoint.metadata
        known = sorted([*GGUF_FAMILIES, *aliases])
        name = Values(checkpoint.name, {key: metadata.get(key)}).choice(key, known)
        family, prefix = GGUF_FAMILIES[aliases.get(name, name)], f"{name}."
        own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
        own = {k: v for k, v in family.complete(own).items() if not k.startswith(_OTHER_MODALITIES)}
        return family, ModelSettings(checkpoint.name, own, {}, prefix)
    config = checkpoint.json("config.json")
    if config is None:
        raise BadModel(f"{checkpoint.name} has no config.json")
    where, wrappers = f"{checkpoint.name}: config.json", {**_MULTIMODAL, **aliases}
    name = Values(where, config).choice("model_type", sorted([*_FOLDER_FAMILIES, *wrappers]))
    if name in wrappers:
        text = Values(where, config).table("text_config")
        tie = "tie_word_embeddings"
        tied = {tie: True} if config.get(tie, True) else {}  # either level can ask for it
        own = {key: value for key, value in text.items() if key != "architectures"}
        config = config | {"model_type": wrappers[name]} | own | tied
        name = Values(where, config).choice("model_type", sorted(_FOLDER_FAMILIES))
    # A null switches some things off, such as a window. For RoPE it means the family's default.
    given = {key: value for key, value in config.items() if value is not None or "rope" not in key}
    family = _FOLDER_FAMILIES[name]
    names = {**SETTING_NAMES, **family.settings}
    defaults = dict(family.model_types[name])
    if given.get("rope_scaling"):  # it replaces the family's usual RoPE, and does not add to it
        defaults.pop("rope_parameters", None)
    return family, ModelSettings(where, defaults | given, names)


def shrunk(precision: str, matrix: Tensor) -> Tensor:
    """`matrix` at `precision`, unless that saves no memory or its rows are not whole blocks."""
    kind = precision.upper()
    if precision == "auto":  # no backend multiplies FP8, and Q8_0 is nearly as small
        kind = "Q8_0" if matrix.file_kind else matrix.kind
    if quants.bits_per_value(matrix.kind) <= quants.bits_per_value(kind):
        return matrix
    return matrix if matrix.columns % quants.block_size(kind)[0] else matrix.converted(kind)
