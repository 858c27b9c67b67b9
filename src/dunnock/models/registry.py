"""From a checkpoint to a network."""

from dataclasses import dataclass, replace
from functools import partial

from dunnock.errors import BadModel, InvalidRequest
from dunnock.formats import quants
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.formats.tensor import Tensor
from dunnock.models.families import (
    bert,
    distilbert,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    granite,
    lfm2,
    llama,
    ministral3,
    modernbert,
    mpnet,
    nomic_bert,
    phi3,
    qwen2,
    qwen3,
    qwen35,
    roberta,
    smollm3,
)
from dunnock.models.loading.family import Family
from dunnock.models.loading.quantization import read_quantization
from dunnock.models.loading.settings import Settings
from dunnock.models.loading.values import Values
from dunnock.models.loading.weights import Weights
from dunnock.models.network import Network

FAMILIES = (
    llama.LLAMA,
    qwen2.QWEN2,
    qwen3.QWEN3,
    qwen35.QWEN35,
    gemma2.GEMMA2,
    gemma3.GEMMA3,
    gemma3.GEMMA_EMBEDDING,
    gemma4.GEMMA4,
    lfm2.LFM2,
    phi3.PHI3,
    granite.GRANITE,
    granite.GRANITE4,
    granite.GRANITE_HYBRID,
    smollm3.SMOLLM3,
    ministral3.MINISTRAL3,
    gpt2.GPT2,
    bert.BERT,
    roberta.ROBERTA,
    distilbert.DISTILBERT,
    mpnet.MPNET,
    modernbert.MODERNBERT,
    nomic_bert.NOMIC_BERT,
)
# Multimodal types, each with that of its language model where `text_config` names none.
_MULTIMODAL = {
    "qwen3_5": "qwen3_5_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
}
# A GGUF's keys for towers that see and hear, which text does not pass through.
_OTHER_MODALITIES = ("vision.", "mm.", "audio.")


@dataclass(frozen=True)
class Reading:
    """A network, with the readers that know what went into it."""

    network: Network
    settings: Settings
    weights: Weights


def build_network(
    checkpoint: Checkpoint, *, precision: str = "auto", max_model_len: int | None = None
) -> Network:
    """The checkpoint's network, with every shape checked. Its matrices stay in their files."""
    if precision not in quants.PRECISIONS:
        raise InvalidRequest(
            f"precision must be one of {', '.join(quants.PRECISIONS)}, not {precision!r}",
            param="precision",
        )
    network = read_model(checkpoint, precision, max_model_len).network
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
) -> Reading:
    family, values = _recognize(checkpoint)
    settings = Settings(checkpoint, values, family.setting_names, max_model_len)
    scale_block = read_quantization(checkpoint.name, values)
    if not checkpoint.tensors:
        raise BadModel(f"{checkpoint.name} holds no weights")
    weights = Weights(checkpoint, family.tensor_names, partial(_shrunk, precision), scale_block)
    network = family.build(settings, weights)
    settings.refuse_unread()
    weights.refuse_unread()
    if not family.in_gguf:
        settings.inexpressible.insert(0, f"the family {family.name}")
    return Reading(network, settings, weights)


def _recognize(checkpoint: Checkpoint) -> tuple[Family, Values]:
    if isinstance(checkpoint, GgufCheckpoint):
        by_name = {family.name: family for family in reversed(FAMILIES) if family.in_gguf}
        key, metadata = "general.architecture", checkpoint.metadata
        name = Values(checkpoint.name, {key: metadata.get(key)}).choice(key, sorted(by_name))
        prefix = f"{name}."
        own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
        own = by_name[name].complete(own)
        own = {key: value for key, value in own.items() if not key.startswith(_OTHER_MODALITIES)}
        return by_name[name], Values(checkpoint.name, own, prefix)
    config = checkpoint.json("config.json")
    if config is None:
        raise BadModel(f"{checkpoint.name} has no config.json")
    where = f"{checkpoint.name}: config.json"
    by_type = {name: family for family in FAMILIES for name in family.model_types}
    name = Values(where, config).choice("model_type", sorted([*by_type, *_MULTIMODAL]))
    if name in _MULTIMODAL:
        text = Values(where, config).table("text_config")
        tie = "tie_word_embeddings"
        tied = {tie: True} if config.get(tie, True) else {}  # either level can ask for it
        own = {key: value for key, value in text.items() if key != "architectures"}
        config = config | {"model_type": _MULTIMODAL[name]} | own | tied
        name = Values(where, config).choice("model_type", sorted(by_type))
    # A null switches some things off, such as a window. RoPE stays on, as the family has it.
    given = {key: value for key, value in config.items() if value is not None or "rope" not in key}
    return by_type[name], Values(where, {**by_type[name].model_types[name], **given})


def _shrunk(precision: str, matrix: Tensor) -> Tensor:
    """`matrix` at `precision`, unless that saves no memory or its rows are not whole blocks."""
    kind = precision.upper()
    if precision == "auto":  # no backend multiplies FP8, and Q8_0 is nearly as small
        kind = "Q8_0" if matrix.file_kind else matrix.kind
    if quants.bits_per_value(matrix.kind) <= quants.bits_per_value(kind):
        return matrix
    return matrix if matrix.columns % quants.block_size(kind)[0] else matrix.converted(kind)
