"""What a backend cannot do for a model. Asking for it is a typed error."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The defaults hold nothing back. This is provisional, like `Sequences`."""

    kv_types: tuple[str, ...] = ("f16", "f32", "q8_0")
    max_sequences: int = 4096  # in a context
    default_kv_tokens: int = 2**31 - 1  # the largest KV cache that is made without being asked for
    dumps_state: bool = True  # if not, a dump holds only ids, and no other backend's is restored
