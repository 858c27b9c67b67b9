"""The figures that `dunnock info` shows of a model."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from dunnock.formats import quants
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.models.ops import Experts, Heads
from dunnock.models.registry import read_model


@dataclass(frozen=True)
class Summary:
    """`dunnock info --json` prints these fields, so their names are public."""

    source: str
    format: str
    family: str
    parameters: int
    weight_bytes: int
    tensor_types: dict[str, int]  # the bytes in each type, largest first
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    sliding_window: int | None
    vocabulary: int
    max_model_len: int
    tied_embeddings: bool
    kv_bytes_per_token: int  # at 16 bits
    experts: int | None  # in a layer; this and the next two are None for a dense model
    active_experts: int | None
    active_parameters: int | None  # in the matrices that one token uses


def storage_type(checkpoint: Checkpoint) -> str:
    """The mix that a GGUF names, such as Q4_K_M, or else the type that holds most weights."""
    if isinstance(checkpoint, GgufCheckpoint):
        from gguf import LlamaFileType

        with suppress(ValueError):
            name = LlamaFileType(checkpoint.metadata.get("general.file_type", -1)).name
            return name.removeprefix("MOSTLY_").removeprefix("ALL_")
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.kind] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default="")


def summarize(checkpoint: Checkpoint) -> Summary:
    network, reader = read_model(checkpoint)
    tensors = reader.weights.taken
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        kind = tensor.file_kind or tensor.kind
        sizes[kind] += tensor.rows * quants.row_bytes(kind, tensor.columns)
    heads = network.parts(Heads) or (Heads(0, 0, 0, 1.0),)
    experts = next(iter(network.parts(Experts)), None)
    return Summary(
        source=checkpoint.name,
        format="gguf" if isinstance(checkpoint, GgufCheckpoint) else "safetensors",
        family=network.family,
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        weight_bytes=sizes.total(),
        tensor_types=dict(sizes.most_common()),
        layers=reader.settings.count("block_count"),
        hidden_size=network.width,
        heads=heads[0].count,
        kv_heads=heads[0].kv_count,
        head_size=heads[0].size,
        sliding_window=next((layer.window for layer in heads if layer.window), None),
        vocabulary=network.vocabulary,
        max_model_len=network.max_length,
        tied_embeddings=network.head is not None and "output.weight" not in tensors,
        kv_bytes_per_token=sum(2 * 2 * layer.kv_count * layer.size for layer in network.caches),
        experts=experts.count if experts else None,
        active_experts=experts.routing.active if experts else None,
        active_parameters=network.active_parameters if experts else None,
    )
