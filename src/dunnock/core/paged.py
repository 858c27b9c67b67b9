"""The model of every backend that implements `Ops`."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from dunnock.core.config import ModelConfig, Source
from dunnock.core.executor import Program
from dunnock.core.model import Model
from dunnock.core.paged_sequences import PagedSequences, token_bytes
from dunnock.core.sequences import Limits, Sequences
from dunnock.core.whole_sequences import WholeSequences
from dunnock.errors import InvalidRequest
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.models.families import build_network
from dunnock.models.network import Network
from dunnock.models.ops import Heads
from dunnock.sampling.params import read_defaults
from dunnock.text.chat import read_chat_template
from dunnock.text.tokenizer import read_tokenizer


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PagedModel(Model):
    network: Network
    program: Program

    def kv_bytes_per_token(self, kv_type: str) -> int:
        return token_bytes(self.network, kv_type)

    def open_sequences(self, limits: Limits) -> Sequences:
        kind = PagedSequences if self.is_causal else WholeSequences
        return kind(self.network, self.program, limits)


def load_paged(source: Source, config: ModelConfig, compile: Callable[[Network], Program]) -> Model:
    """Load a model for a backend on the CPU, which `compile` stands for."""
    if config.device not in (None, "cpu"):
        raise InvalidRequest(
            f"the {config.backend} backend runs on the device 'cpu', not {config.device!r}",
            param="device",
        )
    checkpoint = open_checkpoint(source)
    network = build_network(
        checkpoint, precision=config.precision, max_model_len=config.max_model_len
    )
    tokenizer = read_tokenizer(checkpoint, network.vocabulary)
    is_causal = all(heads.causal for heads in network.parts(Heads))
    return PagedModel(
        name=checkpoint.name,
        config=config,
        tokenizer=tokenizer,
        chat_template=read_chat_template(checkpoint, tokenizer),
        sampling_defaults=read_defaults(checkpoint),
        vocabulary=network.vocabulary,
        max_model_len=network.max_length,
        # Stored dumps carry this, so what goes into it must never change.
        identity=hashlib.sha256(f"{checkpoint.identity()} {config.precision}".encode()).digest(),
        generates=is_causal and network.head is not None,
        is_causal=is_causal,
        network=network,
        program=compile(network),
    )
