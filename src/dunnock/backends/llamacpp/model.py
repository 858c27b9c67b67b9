"""A GGUF as llama.cpp runs it, with dunnock's templates, sampling and pooling around it."""

import hashlib
import math
import os
from dataclasses import dataclass
from typing import get_args

import llama_cpp as lib

from dunnock import machine
from dunnock.backends.llamacpp.encoders import open_encoder
from dunnock.backends.llamacpp.native import Weights
from dunnock.backends.llamacpp.probe import Facts, probe
from dunnock.backends.llamacpp.sequences import MOST_SEQUENCES, DecoderSequences
from dunnock.backends.llamacpp.tokenizer import read_any_tokenizer
from dunnock.core.adapters import no_adapters
from dunnock.core.loaded import Capabilities
from dunnock.core.model import Model, ModelConfig, Source
from dunnock.core.sequences import KvType, Limits, Sequences
from dunnock.core.steps import Bounds
from dunnock.errors import BadModel, InvalidRequest, UnsupportedModel
from dunnock.formats import gguf_file, quants
from dunnock.formats.adapters import has_peft_adapter, is_gguf_adapter
from dunnock.formats.checkpoint import GgufCheckpoint, gguf_checkpoint, locate
from dunnock.models.classifier import Classifier
from dunnock.pooling.files import read_recipe
from dunnock.pooling.recipe import Recipe
from dunnock.sampling.params import read_defaults
from dunnock.text.chat.template import read_chat_template

_DEFAULT_KV_TOKENS = 16384


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LlamaModel(Model):
    weights: Weights
    facts: Facts
    threads: int

    def kv_bytes_per_token(self, kv_type: str) -> int:
        return math.ceil(self.facts.token_bytes * quants.bits_per_value(kv_type.upper()) / 16)

    def state_bytes(self, kv_type: str, n_batch: int, longest: int) -> int:
        return self.facts.state_bytes if self.has_states else 0

    def open_sequences(self, limits: Limits) -> Sequences:
        bounds = Bounds(limits, self.vocabulary, self.max_model_len, self.generates)
        if self.is_causal:
            return DecoderSequences(self.weights, bounds, self.threads, self.has_states)
        ranks = self.recipe.classifier is not None
        return open_encoder(self.weights, bounds, self.threads, ranks)


def load_model(source: Source, config: ModelConfig) -> LlamaModel:
    _check(config)
    if (checkpoint := _open(os.fspath(source))).adapter:  # as a model of Ollama's may have
        raise no_adapters("llamacpp")
    paths = [header.file.path for header in checkpoint.headers]
    names = [entry.name for header in checkpoint.headers for entry in header.entries]
    has_head = any(name.startswith("cls.") for name in names)
    threads = config.threads or machine.default_threads()
    facts = probe(paths, threads, has_head)
    weights = Weights(paths, offload=config.device is None)
    length = _length(checkpoint, weights, config.max_model_len)
    tokenizer = read_any_tokenizer(checkpoint, weights)
    ranks = has_head and not facts.is_causal
    bare = Recipe(
        width=facts.width,
        causal=facts.is_causal,
        generates=facts.is_causal,
        classifier=_classifier(checkpoint, weights, facts.width) if ranks else None,
    )
    is_recurrent = facts.is_causal and (
        lib.llama_model_is_recurrent(weights.pointer) or lib.llama_model_is_hybrid(weights.pointer)
    )
    # llama.cpp writes to its whole cache at once, so a default of half the memory would take it.
    default_tokens = max(_DEFAULT_KV_TOKENS, config.max_model_len or 0)
    return LlamaModel(
        name=checkpoint.name,
        config=config,
        tokenizer=tokenizer,
        chat_template=read_chat_template(checkpoint, tokenizer),
        sampling_defaults=read_defaults(checkpoint),
        recipe=read_recipe(checkpoint, tokenizer, bare),
        vocabulary=weights.vocabulary,
        max_model_len=length,
        # Stored dumps carry this, so what goes into it must never change.
        identity=hashlib.sha256(f"{checkpoint.identity()} llamacpp".encode()).digest(),
        generates=facts.is_causal,
        is_causal=facts.is_causal,
        has_states=is_recurrent,
        capabilities=Capabilities(
            kv_types=get_args(KvType),
            max_sequences=MOST_SEQUENCES,
            default_kv_tokens=default_tokens,
            dumps_state=False,
            takes_back_drafts=not is_recurrent,
        )
        if facts.is_causal
        else Capabilities(),
        weights=weights,
        facts=facts,
        threads=threads,
    )


def _check(config: ModelConfig) -> None:
    if config.mmproj is not None:
        raise InvalidRequest("mmproj needs the cpu or torch backend", param="mmproj")
    if config.precision != "auto":
        raise InvalidRequest(
            "the llamacpp backend runs weights as they are stored, so precision must be 'auto', "
            f"not {config.precision!r}",
            param="precision",
        )
    if config.device not in (None, "cpu"):
        raise InvalidRequest(
            f"the llamacpp backend takes the device 'cpu', not {config.device!r}; with none, it "
            "uses any GPU that llama.cpp was built for",
            param="device",
        )


def _open(source: str) -> GgufCheckpoint:
    path = locate(source, weights=False)  # so that a folder is refused before it is downloaded
    if has_peft_adapter(path):
        raise no_adapters("llamacpp")
    if path.is_dir():
        raise UnsupportedModel(
            f"the llamacpp backend runs GGUF files, and {source} is a Hugging Face folder: "
            "name a GGUF, as in org/repo:Q4_K_M"
        )
    headers = tuple(gguf_file.read_headers(locate(source)))
    if is_gguf_adapter(headers[0]):
        raise no_adapters("llamacpp")
    # Tensors count in the identity that stored files carry only if release 0.1.0 knew their types.
    types = quants.GGUF_KINDS.keys() - {quants.type_id("F8_E4M3")}
    known = all(entry.type_id in types for header in headers for entry in header.entries)
    return gguf_checkpoint(source, gguf_file.read_tensors(headers) if known else {}, headers)


def _length(checkpoint: GgufCheckpoint, weights: Weights, wanted: int | None) -> int:
    length: int = lib.llama_model_n_ctx_train(weights.pointer)
    if length < 1:
        raise BadModel(f"{checkpoint.name} gives no context length")
    if wanted is not None and wanted > length:
        raise InvalidRequest(
            f"max_model_len is {wanted}, but {checkpoint.name} takes from 1 to {length} tokens",
            param="max_model_len",
        )
    return wanted or length


def _classifier(checkpoint: GgufCheckpoint, weights: Weights, count: int) -> Classifier:
    """llama.cpp applies the head itself, so this one has no layers."""
    if count == 1 and checkpoint.metadata.get("tokenizer.ggml.token_type_count", 1) > 1:
        raise UnsupportedModel(
            f"{checkpoint.name} tells a query from a document by token types, which llama.cpp "
            "ignores, so its scores would be wrong: use another backend"
        )
    labels = (lib.llama_model_cls_label(weights.pointer, index) for index in range(count))
    named = (label.decode(errors="replace") if label else "" for label in labels)
    return Classifier((), tuple(name or f"LABEL_{index}" for index, name in enumerate(named)))
