"""Qwen3.5's head: one more attention layer, between the target's embeddings and its logits."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from dunnock.errors import BadModel
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.models.blocks import Stack
from dunnock.models.draft_heads.head import DraftHead, GivenStates, LazyHead, head_input
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.weights import picked
from dunnock.models.network import Network
from dunnock.models.registry import open_reader, recognize

WINDOW = 2048  # the published head has none, but one bounds its memory and the time of a draft
# BPE numbers its tokens roughly by how common they are. This fifth of the vocabulary has 96% of the
# tokens of English and of Python, and logits for all of it would be nine tenths of a draft's time.
COMMON_TOKENS = 49_152
_STEMS = {
    "blk.{}.nextn.eh_proj": "mtp.fc",
    "blk.{}.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.{}.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.{}.nextn.shared_head_norm": "mtp.norm",
}


def open_head(checkpoint: Checkpoint, precision: str) -> tuple[Reader, int] | None:
    """If the checkpoint has a head: a reader of just its tensors, and their layer's number."""
    if isinstance(checkpoint, GgufCheckpoint):
        pattern = re.compile(r"(blk\.(\d{1,8})\.)nextn\.eh_proj\.weight")
    else:
        pattern = re.compile(r"((?:.*\.)?mtp\.)()fc\.weight")
    if not (found := next(filter(None, map(pattern.fullmatch, checkpoint.tensors)), None)):
        return None
    family, settings = recognize(checkpoint)
    if not family.name.startswith("qwen35"):
        return None
    own = {name: each for name, each in checkpoint.tensors.items() if name.startswith(found[1])}
    stems = {k: v.replace("model.layers.", "mtp.layers.") for k, v in family.tensors.stems.items()}
    family = replace(family, tensors=family.tensors.with_stems(stems | _STEMS))
    reader = open_reader(replace(checkpoint, tensors=own), family, settings, precision)
    return reader, int(found[2] or 0)


def own_head(checkpoint: Checkpoint, target: Network, precision: str) -> LazyHead | None:
    """Unlike the checkpoint, the result does not keep a GGUF's vocabulary in memory."""
    opened = open_head(checkpoint, precision)
    return opened and partial(read, *opened, target)


def read(reader: Reader, index: int, target: Network) -> DraftHead:
    name, weights, width = f"blk.{index}.nextn.", reader.weights, reader.width
    is_alike = (reader.family, width) == (target.family, target.width)
    if not (is_alike and target.caches and target.head and isinstance(target.body, Stack)):
        raise BadModel(f"{weights.source} has the draft head of another model")

    # A file may have its own version of what is otherwise the target's.
    embedding, norm, output = target.body.embedding, target.body.norm, target.head
    if f"{name}embed_tokens.weight" in weights:
        tokens = weights.matrix(f"{name}embed_tokens.weight", target.vocabulary, width)
        embedding = replace(embedding, tokens=tokens)
    if f"{name}shared_head_norm.weight" in weights:
        norm = reader.norm(f"{name}shared_head_norm")
    if f"{name}shared_head_head.weight" in weights:
        output = weights.linear(f"{name}shared_head_head", target.vocabulary, width)

    inputs = replace(
        head_input(embedding, weights.linear(f"{name}eh_proj", width, 2 * width)),
        norm=reader.norm(f"{name}enorm"),
        hidden_norm=reader.norm(f"{name}hnorm"),
    )
    heads = replace(target.caches[-1], window=WINDOW)
    layer = reader.layer(index, reader.attention(index, heads, gated=True))
    body, borrowed = Stack(inputs, (layer,), norm), frozenset(target.tensors)
    network = replace(target, body=body, head=output, borrowed=borrowed)
    if target.vocabulary < 2 * COMMON_TOKENS:
        return DraftHead(network, width)
    common = picked(output, np.arange(COMMON_TOKENS))
    return DraftHead(
        replace(network, head=common, vocabulary=COMMON_TOKENS),
        width,
        all_logits=replace(network, body=GivenStates(width)),
    )
