"""A loaded model, whichever backend runs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from dunnock import machine
from dunnock.core.builder import ContextBuilder
from dunnock.core.capabilities import Capabilities
from dunnock.core.config import ModelConfig
from dunnock.core.sequences import Limits, Sequences
from dunnock.pooling.recipe import Recipe
from dunnock.sampling.params import SamplingParams
from dunnock.text.chat.template import ChatTemplate
from dunnock.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(ABC):
    """Weights and tokenizer. It is immutable, and any number of contexts share it.

    A backend subclasses it. What only backends and the engine use is provisional, like `Sequences`.
    """

    name: str  # the source, as it was given
    config: ModelConfig
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    sampling_defaults: SamplingParams
    recipe: Recipe  # its tasks, and how it pools
    vocabulary: int  # token ids are below this
    max_model_len: int  # the most tokens in one sequence
    identity: bytes  # 32 bytes that differ between models whose keys and values differ
    generates: bool = True  # it gives the logits of a next token
    is_causal: bool = True  # if not, it keeps no cache and takes each sequence in one pass
    has_states: bool = False  # if so, a cached prefix can end only where a chunk took a snapshot
    capabilities: Capabilities = field(default_factory=Capabilities)

    def context(self) -> ContextBuilder:
        return ContextBuilder(self)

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
