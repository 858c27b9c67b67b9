"""What contexts and the engine know of a loaded model, whichever backend runs it."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from dunnock import machine
from dunnock.checks import must_be, one_of, whole
from dunnock.core.sequences import Limits, Sequences
from dunnock.errors import InvalidRequest
from dunnock.formats.quants import PRECISIONS
from dunnock.pooling.recipe import Recipe
from dunnock.sampling.params import SamplingParams
from dunnock.text.chat.template import ChatTemplate
from dunnock.text.tokenizer.tokenizer import Tokenizer

MOST_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    backend: str = "cpu"
    device: str | None = None
    precision: str = "auto"
    threads: int | None = None  # by default, every core that the process may use
    max_model_len: int | None = None  # by default, the model's own limit
    mmproj: Any = None  # the source of a vision tower; by default, the one beside the model
    max_image_tokens: int | None = None  # of one image

    def __post_init__(self) -> None:
        one_of("precision", self.precision, PRECISIONS, InvalidRequest)
        if self.mmproj is not None:
            if not (isinstance(self.mmproj, str | os.PathLike) and self.mmproj):
                raise must_be("mmproj", "a file's path", self.mmproj)
            object.__setattr__(self, "mmproj", os.fspath(self.mmproj))
        highs = dict.fromkeys(("max_model_len", "max_image_tokens"), 2**31 - 1)
        for name, high in (highs | {"threads": MOST_THREADS}).items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole(name, value, 1, high, InvalidRequest))


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend can do for a model."""

    kv_types: tuple[str, ...] = ("f16", "f32", "q8_0")  # it may add "q4_0"
    rotates_kv: bool = False  # before it quantizes them, as `kv_blocks` describes
    max_sequences: int = 4096  # in a context
    default_kv_tokens: int = 2**31 - 1  # the largest KV cache that is made without being asked for
    dumps_state: bool = True  # if not, a dump holds only ids, and no other backend's is restored
    takes_back_drafts: bool = True  # if not, a wrong draft would cost the whole sequence again


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoadedModel(ABC):
    """`Model` adds the one call that needs to know of contexts."""

    name: str  # the source, as it was given
    config: LoadOptions
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    sampling_defaults: SamplingParams
    recipe: Recipe  # its tasks, and how it pools
    vocabulary: int  # token ids are below this
    max_model_len: int  # the most tokens in one sequence
    identity: bytes  # 32 bytes that differ between models whose keys and values differ
    generates: bool = True  # it gives the logits of a next token
    is_causal: bool = True  # if not, it keeps no cache and takes each sequence in one pass
    has_states: bool = False  # some layers keep a ring or a recurrent state for each sequence
    capabilities: Capabilities = field(default_factory=Capabilities)

    def available_memory(self) -> int:
        """Bytes that are free where a context of this model would keep its cache."""
        return machine.available_memory()

    @abstractmethod
    def kv_bytes_per_token(self, kv_type: str) -> int:
        """The memory that each token in a context takes."""

    def state_bytes(self, kv_type: str, n_batch: int, longest: int) -> int:
        """The memory that a sequence of up to `longest` tokens takes beside its tokens'."""
        return 0

    @abstractmethod
    def open_sequences(self, limits: Limits) -> Sequences:
        """The state of a new context."""

    def __repr__(self) -> str:
        return f"<Model {self.name!r} on {self.config.backend}>"
