"""How much of the server's memory budget a model is given, worked out from its files' headers.

A model's caches have a fixed capacity, and all of it counts from the start. So no request can take
the server past its budget, or wait for memory that another model holds.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dunnock.core.draft_heads import STEP_TOKENS as HEAD_STEP_TOKENS
from dunnock.core.image_encoder import EMBEDDING_CACHE_BYTES
from dunnock.core.layout import Layout
from dunnock.core.model import ModelConfig, Source
from dunnock.core.paged import read_network
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.snapshots import MOST_BYTES
from dunnock.core.vision import usable_tower
from dunnock.engine.speculation import MOST_STREAMS
from dunnock.formats import quants
from dunnock.formats.adapters import AdapterFiles
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint, open_adapter, open_checkpoint
from dunnock.library.descriptions import OWN_BACKENDS, describe
from dunnock.library.entries import ModelEntry
from dunnock.llm.drafting import head_prompt_tokens
from dunnock.llm.finding_heads import Target, find_head
from dunnock.llm.options import LlmOptions
from dunnock.llm.sizing import ENCODER_STEP_TOKENS, step_tokens
from dunnock.models.draft_heads.head import DraftHead
from dunnock.models.draft_heads.qwen35 import own_head
from dunnock.models.network import Network
from dunnock.models.registry import build_network
from dunnock.server.models import ServedModel, load_model

AGENT_TOKENS = 32_768  # a coding agent's first prompt takes half of this
_FOREIGN_TOKENS = 16_384  # llama.cpp writes to all of its cache at once
_SHORT_TOKENS = 4096
_FEWEST_TOKENS = 256
_VOCABULARY_BYTES = 1000  # for each token: the tokenizer's tables, and rows of logits
_STEP_BUFFERS = 16  # float32 rows of the model's width, for each token of a step
_TILE_ROWS = 1024  # a vision tower's step; a larger picture takes more while it runs


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model takes, whatever the budget. The defaults are for one that keeps no cache."""

    fixed: int  # its weights, its tokenizer and the buffers of a step
    token_bytes: int = 0
    slot_bytes: int = 0  # the states of one sequence
    snapshot_bytes: int = 0  # one copy of them
    slots: int = 1
    length: int = 0  # the most tokens in one sequence
    least_tokens: int = 0  # with fewer, it is not loaded
    usual_tokens: int = 0  # other models are unloaded to make room for this many
    most_tokens: int = 0

    @property
    def least(self) -> int:
        return self.fixed + self.slot_bytes + self.least_tokens * self.token_bytes


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    needs: Needs
    slots: int
    snapshot_bytes: int
    tokens: int  # in its KV cache
    most_tokens: int

    @property
    def size(self) -> int:
        needs = self.needs
        states = self.slots * needs.slot_bytes + self.snapshot_bytes
        return needs.fixed + states + self.tokens * needs.token_bytes

    def grown(self, free: int) -> "MemoryPlan":
        """With a larger KV cache, as far as `free` bytes hold it."""
        each = self.needs.token_bytes
        more = max(0, free - self.size) // each if each else self.most_tokens
        return replace(self, tokens=min(self.most_tokens, self.tokens + more))


def measure(entry: ModelEntry) -> Needs:
    """This downloads a model that a config file names and the cache lacks."""
    options = entry.checked()
    config, slots = options.config, options.max_concurrent
    step, usual_type = step_tokens(slots), "f32" if config.precision == "f32" else "f16"
    kv_type = usual_type if options.kv_type == "auto" else options.kv_type
    if config.backend not in OWN_BACKENDS:
        return _with_cache(_estimated(entry, kv_type), options, _FOREIGN_TOKENS, grows=False)
    checkpoint, network = _read(entry.source, config)
    length = min(network.max_length, config.max_model_len or network.max_length)
    adapters = sum(
        map(_adapter, [checkpoint.adapter, *map(open_adapter, options.adapters.values())])
    )
    if not network.is_causal:
        return Needs(fixed=adapters + _fixed(network, config, max(ENCODER_STEP_TOKENS, length)))
    networks = [network]
    own = own_head(checkpoint, network, config.precision)
    target = Target(checkpoint.name, config, network, checkpoint.files, own)
    found = network.head and find_head(target, options.speculate, options.draft_model)
    if options.draft_model is not None and not found:
        networks.append(_read(options.draft_model, config)[1])
    layouts = [Layout(each, kv_type) for each in networks]
    fixed = adapters + sum(_fixed(each, config, step) for each in networks)
    if tower := usable_tower(checkpoint, network, config):
        fixed += EMBEDDING_CACHE_BYTES + sum(_fixed(n, config, _TILE_ROWS) for n in tower.networks)
    needs = Needs(
        fixed=fixed,
        token_bytes=sum(layout.token_bytes for layout in layouts),
        slot_bytes=sum(layout.slot_bytes(step, length) for layout in layouts),
        snapshot_bytes=layouts[0].snapshot_bytes(length),
        length=length,
    )
    if found:
        needs = _with_head(needs, found[0], options, kv_type)
    ollama = checkpoint.ollama if isinstance(checkpoint, GgufCheckpoint) else None
    asked = ollama and ollama.parameters.get("num_ctx")
    return _with_cache(
        needs, options, max(AGENT_TOKENS, asked if type(asked) is int else 0), grows=True
    )


def _with_head(needs: Needs, head: DraftHead, options: LlmOptions, kv_type: str) -> Needs:
    rows, ring = HEAD_STEP_TOKENS * _STEP_BUFFERS, 0
    if not head.network.borrows_cache:  # each job also keeps the states that it has yet to read
        rows += min(options.max_concurrent, MOST_STREAMS) * head_prompt_tokens(options.speculate)
        ring = Layout(head.network, kv_type).slot_bytes(HEAD_STEP_TOKENS, needs.length)
    size = 4 * rows * head.input_width + sum(_weights(n, options.config) for n in head.networks)
    return replace(needs, fixed=needs.fixed + size, slot_bytes=needs.slot_bytes + ring)


def _with_cache(needs: Needs, options: LlmOptions, usual: int, *, grows: bool) -> Needs:
    given, slots = options.config.max_model_len, options.max_concurrent
    length = min(needs.length, given or needs.length)
    least = length if given else min(length, _FEWEST_TOKENS)
    usual = max(least, min(length, usual))
    most = max(length, min(slots * length, AGENT_TOKENS)) if grows else usual
    if options.kv_cache_tokens is not None:
        least = usual = most = options.kv_cache_tokens
    return replace(
        needs, slots=slots, length=length, least_tokens=least, usual_tokens=usual, most_tokens=most
    )


def _estimated(entry: ModelEntry, kv_type: str) -> Needs:
    """For a backend that reads the files itself, as if every layer attended to every token."""
    checkpoint = open_checkpoint(entry.source, weights=False)
    keys = checkpoint.metadata if isinstance(checkpoint, GgufCheckpoint) else {}

    def size(name: str) -> int:
        value = np.asarray(keys.get(f"{keys.get('general.architecture')}.{name}", 0))
        return int(value.max(initial=0)) if value.dtype.kind in "iu" else 0

    heads = size("attention.head_count")
    head_size = size("attention.key_length") or size("embedding_length") // max(1, heads)
    values = 2 * size("block_count") * (size("attention.head_count_kv") or heads) * head_size
    return Needs(
        fixed=describe(entry).size * 5 // 4,
        token_bytes=math.ceil(values * quants.bits_per_value(kv_type.upper()) / 8),
        length=size("context_length"),
    )


def plan_within(needs: Needs, budget: int) -> MemoryPlan:
    """The least that the model should have, of a budget that it could have to itself.

    States and their snapshots get up to an eighth each of what its weights leave, or more if two
    snapshots need it. The KV cache leaves a quarter of the rest for small models. It may grow to a
    quarter of the whole budget.
    """
    spare, slots, snapshots = max(0, budget - needs.least), needs.slots, 0
    if needs.slot_bytes:
        slots = min(slots, 1 + spare // 8 // needs.slot_bytes)
        snapshots = min(MOST_BYTES, max(spare // 8, min(2 * needs.snapshot_bytes, spare // 2)))
    least, most = needs.least_tokens, needs.most_tokens
    plan = MemoryPlan(
        needs=needs, slots=slots, snapshot_bytes=snapshots, tokens=least, most_tokens=most
    )
    if not needs.token_bytes:
        return plan
    fitting = least + max(0, budget - plan.size) // needs.token_bytes
    tokens = max(least, min(needs.usual_tokens, max(fitting * 3 // 4, min(fitting, _SHORT_TOKENS))))
    most = max(tokens, min(most, fitting * 3 // 4, budget // 4 // needs.token_bytes))
    return replace(plan, tokens=tokens, most_tokens=most)


def load_as_planned(entry: ModelEntry, plan: MemoryPlan) -> ServedModel:
    sizes = {"kv_cache_tokens": plan.tokens, "max_concurrent": plan.slots} if plan.tokens else {}
    model = replace(load_model(replace(entry, options={**entry.options, **sizes})), entry=entry)
    sequences = model.llm.engine.context.sequences
    if isinstance(sequences, PagedSequences) and sequences.slots:
        sequences.slots.snapshots.most_bytes = plan.snapshot_bytes
        if plan.snapshot_bytes < plan.needs.snapshot_bytes:
            why = "%s computes every prompt afresh, as the budget has no room for its snapshots"
            logging.getLogger(__name__).warning(why, entry.name)
    return model


def _read(source: Source, config: ModelConfig) -> tuple[Checkpoint, Network]:
    checkpoint = open_checkpoint(source, preflight=partial(read_network, config=ModelConfig()))
    network = build_network(checkpoint, precision=config.precision)
    for file in checkpoint.files:
        file.close()
    return checkpoint, network


def _adapter(adapter: AdapterFiles | None) -> int:
    """At most, since a backend may hold it in fewer bits than float32 has."""
    if adapter is None:
        return 0
    adapter.close()
    return sum(4 * t.rows * t.columns for t in adapter.tensors.values() if "lora_" in t.name)


def _fixed(network: Network, config: ModelConfig, step: int) -> int:
    buffers = step * network.width * 4 * _STEP_BUFFERS
    return _weights(network, config) + buffers + network.vocabulary * _VOCABULARY_BYTES


def _weights(network: Network, config: ModelConfig) -> int:
    is_widened = config.backend == "reference"
    return sum(4 * t.rows * t.columns if is_widened else t.nbytes for t in network.tensors)
