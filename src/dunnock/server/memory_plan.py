"""How much of the server's memory budget a model is given, worked out from its files' headers.

A model's caches have a fixed capacity, and all of it counts from the start. So no request can take
the server past its budget, or wait for memory that another model holds.
"""

from dataclasses import dataclass, replace
from functools import partial

from dunnock.core.layout import Layout
from dunnock.core.model import ModelConfig, Source
from dunnock.core.paged import read_network
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.snapshots import MOST_BYTES
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint, open_checkpoint
from dunnock.library.entries import ModelEntry
from dunnock.llm.sizing import ENCODER_STEP_TOKENS, step_tokens
from dunnock.models.network import Network
from dunnock.models.registry import build_network
from dunnock.server.models import ServedModel, load_model

AGENT_TOKENS = 32_768  # a coding agent's first prompt takes half of this
_SHORT_TOKENS = 4096
_FEWEST_TOKENS = 256
_VOCABULARY_BYTES = 1000  # for each token: the tokenizer's tables, and rows of logits
_STEP_BUFFERS = 16  # float32 rows of the model's width, for each token of a step


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model takes, whatever the budget. The defaults are for one that keeps no cache."""

    fixed: int  # its weights, its tokenizer and the buffers of a step
    token_bytes: int = 0
    slot_bytes: int = 0  # the states of one sequence
    slots: int = 1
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
    if config.backend not in ("cpu", "reference", "torch"):  # it sizes its own cache
        files = open_checkpoint(entry.source, weights=False).files
        return Needs(fixed=sum(file.size for file in files) * 5 // 4)
    checkpoint, network = _read(entry.source, config)
    length = min(network.max_length, config.max_model_len or network.max_length)
    if not network.is_causal:
        return Needs(fixed=_fixed(network, config, max(ENCODER_STEP_TOKENS, length)))
    networks = [network]
    if options.draft_model is not None:
        networks.append(_read(options.draft_model, config)[1])
    usual_type = "f32" if config.precision == "f32" else "f16"
    kv_type = usual_type if options.kv_type == "auto" else options.kv_type
    layouts, step = [Layout(each, kv_type) for each in networks], step_tokens(slots)
    ollama = checkpoint.ollama if isinstance(checkpoint, GgufCheckpoint) else None
    asked = ollama and ollama.parameters.get("num_ctx")
    least = length if config.max_model_len else min(length, _FEWEST_TOKENS)
    usual = max(least, min(length, max(AGENT_TOKENS, asked if type(asked) is int else 0)))
    most = max(length, min(slots * length, AGENT_TOKENS))
    if options.kv_cache_tokens is not None:
        least = usual = most = options.kv_cache_tokens
    return Needs(
        fixed=sum(_fixed(each, config, step) for each in networks),
        token_bytes=sum(layout.token_bytes for layout in layouts),
        slot_bytes=sum(layout.slot_bytes(step, length) for layout in layouts),
        slots=slots,
        least_tokens=least,
        usual_tokens=usual,
        most_tokens=most,
    )


def plan_within(needs: Needs, budget: int) -> MemoryPlan:
    """The least that the model should have, of a budget that it could have to itself.

    States and their snapshots get up to an eighth each of what its weights leave. The KV cache
    leaves a quarter of the rest for small models. It may grow to a quarter of the whole budget.
    """
    spare, slots, snapshots = max(0, budget - needs.least), needs.slots, 0
    if needs.slot_bytes:
        slots = min(slots, 1 + spare // 8 // needs.slot_bytes)
        snapshots = min(MOST_BYTES, spare // 8)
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


def load_as_planned(entry: ModelEntry, plan: MemoryPlan) -> tuple[ServedModel, int]:
    """The model, and the bytes that count against the budget."""
    sizes = {"kv_cache_tokens": plan.tokens, "max_concurrent": plan.slots} if plan.tokens else {}
    model = replace(load_model(replace(entry, options={**entry.options, **sizes})), entry=entry)
    context = model.llm.engine.context
    if isinstance(context.sequences, PagedSequences) and context.sequences.slots:
        context.sequences.slots.snapshots.most_bytes = plan.snapshot_bytes
    unplanned = (
        0 if plan.tokens else context.n_ctx * context.model.kv_bytes_per_token(context.kv_type)
    )
    return model, plan.size + unplanned


def _read(source: Source, config: ModelConfig) -> tuple[Checkpoint, Network]:
    checkpoint = open_checkpoint(source, preflight=partial(read_network, config=ModelConfig()))
    network = build_network(checkpoint, precision=config.precision)
    for file in checkpoint.files:
        file.close()
    return checkpoint, network


def _fixed(network: Network, config: ModelConfig, step: int) -> int:
    is_widened = config.backend == "reference"
    weights = sum(4 * t.rows * t.columns if is_widened else t.nbytes for t in network.tensors)
    buffers = step * network.width * 4 * _STEP_BUFFERS
    return weights + buffers + network.vocabulary * _VOCABULARY_BYTES
