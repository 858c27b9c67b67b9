"""Gemma 4's head, its "assistant": a narrow Gemma 4 whose layers all read the target's cache."""

from dataclasses import replace
from functools import cache

from dunnock.errors import BadModel
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.models.blocks import PerLayerStack, Stack
from dunnock.models.draft_heads.head import DraftHead, head_input
from dunnock.models.families.gemma4 import per_layer_stack
from dunnock.models.loading.reader import Reader
from dunnock.models.network import Network
from dunnock.models.ops import Heads
from dunnock.models.registry import open_reader, recognize

# Its names in GGUF and in config.json, each with the family whose settings it has.
_READ_AS = {
    "gemma4-assistant": "gemma4",
    "gemma4_assistant": "gemma4_text",
    "gemma4_unified_assistant": "gemma4_unified_text",
}
_STEMS = {f"nextn.{part}_projection": f"{part}_projection" for part in ("pre", "post")}


def is_assistant(checkpoint: Checkpoint) -> bool:
    if isinstance(checkpoint, GgufCheckpoint):
        return str(checkpoint.metadata.get("general.architecture")) in _READ_AS
    return str((checkpoint.json("config.json") or {}).get("model_type")) in _READ_AS


def read(checkpoint: Checkpoint, target: Network, precision: str) -> DraftHead:
    family, settings = recognize(checkpoint, _READ_AS)
    # The smaller ones can score only some clusters of tokens. As in llama.cpp, all are scored.
    names = family.tensors.with_stems(_STEMS, unused=r"masked_embedding\.")
    reader = open_reader(checkpoint, replace(family, tensors=names), settings, precision)
    reader.require_layers()
    weights, width = reader.weights, reader.width
    if settings.from_gguf:
        weights.skip("masked_embd_")
    sizes = weights.stored("nextn.post_projection.weight").rows, reader.embedding().tokens.rows
    if not isinstance(target.body, PerLayerStack) or sizes != (target.width, target.vocabulary):
        raise BadModel(f"{checkpoint.name} is the draft head of another model")

    layers = [
        reader.layer(index, reader.attention(index, heads), reader.stored_mlp(index))
        for index, heads in enumerate(_heads(reader, target))
    ]
    network = reader.network(layers)
    assert isinstance(network.body, Stack)
    projection = weights.linear("nextn.pre_projection", width, 2 * target.width)
    inputs = replace(
        head_input(target.body.stack.embedding, projection),
        feedback=weights.linear("nextn.post_projection", target.width, width),
    )
    body = per_layer_stack(reader, replace(network.body, embedding=inputs))
    weights.refuse_unread()
    borrowed = frozenset(target.tensors)
    network = replace(network, body=body, max_length=target.max_length, borrowed=borrowed)
    return DraftHead(network, target.width + width)


def _heads(reader: Reader, target: Network) -> list[Heads]:
    """Each reads the target's last layer of its own type that has keys and values.

    Its token is the first that the cache lacks. So it runs in the place of the token before,
    which sees all of the cache, and is rotated as if it stood one place later.
    """
    reader.sliding[-1] &= reader.settings.from_gguf  # as in the family itself
    # Only Gemma 4's sliding layers look ahead. Their `window` is None if it hides nothing.
    sources = {heads.looks_ahead: heads for heads in target.parts(Heads) if heads.source is None}
    if not sources.keys() >= set(reader.sliding):
        raise BadModel(f"{reader.weights.source} has a type of layer that its target lacks")
    count = reader.settings.count("attention.head_count")
    shapes = {k: reader.shape(count, v.kv_count, v.size) for k, v in sources.items()}
    own = zip(reader.heads(shapes), map(sources.__getitem__, reader.sliding), strict=True)
    shifted = cache(lambda rope: replace(rope, shift=1))
    return [
        replace(heads, scale=1.0, rope=shifted(heads.rope), window=source.window, source=source)
        for heads, source in own
    ]
