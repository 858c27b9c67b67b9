"""The model of every backend that implements `Ops`."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock import machine
from dunnock.core.adapters import compile_adapter
from dunnock.core.encoder_sequences import EncoderSequences
from dunnock.core.executor import Capacity, InPlace, Program
from dunnock.core.fingerprint import files_digest, source_digest
from dunnock.core.image_encoder import ImageEncoder
from dunnock.core.layout import Layout
from dunnock.core.model import Model, ModelConfig, Source
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.sequences import Adapter, Chunk, Limits, Rows, Sequences
from dunnock.core.steps import Bounds, build_step, split_result, with_adapter
from dunnock.core.vision import LazyVision
from dunnock.errors import InvalidRequest, ModelLoaderError, UnsupportedModel
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint, open_checkpoint
from dunnock.formats.files import File
from dunnock.models.adapters.fitting import fit_adapter
from dunnock.models.draft_heads.head import LazyHead
from dunnock.models.draft_heads.qwen35 import own_head
from dunnock.models.network import Network
from dunnock.models.ops import Rope
from dunnock.models.registry import build_network
from dunnock.pooling.files import read_recipe
from dunnock.pooling.recipe import Recipe
from dunnock.sampling.params import read_defaults
from dunnock.text.chat.template import read_chat_template
from dunnock.text.tokenizer.tokenizer import Tokenizer, prepare_tokenizer, read_tokenizer


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PagedModel(Model):
    network: Network
    program: Program
    files: Sequence[File] = ()  # that hold the weights
    images: ImageEncoder | None = None
    own_head: LazyHead | None = None  # the draft head in its own files, of which nothing is read
    adapter: Adapter | None = None  # if its source is one; sequences that name no other use it

    def fingerprint(self, executor: InPlace) -> bytes:
        """Unlike `identity`, it covers every weight, and differs wherever a last bit could."""
        ropes = b"".join(rope.frequencies.tobytes() for rope in self.network.parts(Rope))
        versions = f"{executor.fingerprint()} {np.__version__}".encode()
        digests = self.identity + files_digest(self.files) + source_digest()
        return hashlib.sha256(digests + ropes + versions).digest()

    def kv_bytes_per_token(self, kv_type: str) -> int:
        return Layout(self.network, kv_type).token_bytes

    def state_bytes(self, kv_type: str, n_batch: int, longest: int) -> int:
        return Layout(self.network, kv_type).slot_bytes(n_batch, longest)

    def open_sequences(self, limits: Limits) -> Sequences:
        if self.is_causal:
            own = self.identity, self.images, self.adapter
            return PagedSequences(self.network, self.program, limits, *own)
        if self.network.caches:
            raise UnsupportedModel("the model mixes causal and bidirectional attention")
        capacity = Capacity(limits.n_batch, limits.n_seq_max, 0, limits.kv_type)
        executor, no_pages = (
            self.program.executor(capacity),
            np.zeros((limits.n_seq_max, 0), np.int32),
        )

        def compute(chunks: Sequence[Chunk]) -> list[Rows]:
            step = build_step(with_adapter(chunks, self.adapter), no_pages)
            return split_result(chunks, executor.forward(step))

        return EncoderSequences(Bounds.of(self.network, limits), compute)


def read_network(checkpoint: Checkpoint, config: ModelConfig) -> tuple[Network, Tokenizer, Recipe]:
    """Refuses what no backend on `Ops` can run. The tokenizer's tables are not built."""
    try:
        network = build_network(
            checkpoint, precision=config.precision, max_model_len=config.max_model_len
        )
        tokenizer = read_tokenizer(checkpoint, network.vocabulary, wait=False)
    except UnsupportedModel as error:
        if not isinstance(checkpoint, GgufCheckpoint):
            raise
        hint = 'llama.cpp may run it: choose backend="llamacpp" (--backend llamacpp)'
        raise UnsupportedModel(f"{error}. {hint}") from None
    return network, tokenizer, read_recipe(checkpoint, tokenizer, Recipe.of(network))


def require_memory(weight_bytes: int) -> None:
    """Memory is taken only as it is touched, so the system would kill a load halfway instead."""
    if weight_bytes <= machine.available_memory():
        return
    if weight_bytes > (free := machine.memory_with_swap()):
        raise ModelLoaderError(
            f"the weights take {weight_bytes / 1e9:.2f} GB, and {free / 1e9:.2f} GB of memory is "
            "available: close other programs, or use a smaller model, --precision q4_0, or a GGUF "
            "with fewer bits"
        )


def load_paged(
    source: Source,
    config: ModelConfig,
    compile: Callable[[Network], Program],
    check: Callable[[Network], None] = lambda network: None,
) -> Model:
    """Load a model for a backend on the CPU, which `compile` stands for.

    `check` may refuse a network from its shapes, and does so before any weights are downloaded.
    """
    if config.device not in (None, "cpu"):
        raise InvalidRequest(
            f"the {config.backend} backend runs on the device 'cpu', not {config.device!r}",
            param="device",
        )
    checkpoint = open_checkpoint(
        source, preflight=lambda early: check(read_network(early, config)[0])
    )
    network, tokenizer, recipe = read_network(checkpoint, config)
    check(network)
    name = checkpoint.adapter.name if checkpoint.adapter else checkpoint.name
    updates = checkpoint.adapter and fit_adapter(checkpoint.adapter, network, checkpoint.name)
    prepare_tokenizer(checkpoint, tokenizer)
    if config.max_model_len is None and recipe.max_length is not None:
        network = replace(network, max_length=min(network.max_length, recipe.max_length))
    vision = LazyVision(checkpoint, network, config, check)
    model = PagedModel(
        name=name,
        config=config,
        tokenizer=tokenizer,
        chat_template=read_chat_template(checkpoint, tokenizer, vision),
        sampling_defaults=read_defaults(checkpoint),
        recipe=recipe,
        vocabulary=network.vocabulary,
        max_model_len=network.max_length,
        identity=_identity(checkpoint, network, config.precision),
        generates=recipe.generates,
        is_causal=recipe.causal,
        has_states=recipe.causal and bool(network.states),
        network=network,
        program=compile(network),
        files=checkpoint.files,
        images=ImageEncoder(vision, compile),
        own_head=own_head(checkpoint, network, config.precision),
    )
    if updates:
        adapter = compile_adapter(name, updates, model.program, config.backend)
        identity = hashlib.sha256(model.identity + adapter.digest).digest()
        model = replace(model, adapter=adapter, identity=identity)
    for file in checkpoint.files:  # or Windows would let nobody replace or delete them
        file.close()
    return model


def _identity(checkpoint: Checkpoint, network: Network, precision: str) -> bytes:
    """Stored dumps carry this, so what goes into it must never change.

    LongRoPE's frequencies depend on `max_model_len`. They count by their upper 16 bits, since
    machines disagree on the last bit of a power.
    """
    bits = (rope.frequencies.astype(np.float32).view(np.uint32) for rope in network.parts(Rope))
    ropes = sorted({((each + 0x8000) >> 16).astype("<u2").tobytes() for each in bits})
    return hashlib.sha256(
        f"{checkpoint.identity()} {precision}".encode() + b"".join(ropes)
    ).digest()
