"""A model's settings, under one set of names for both formats."""

from collections.abc import Mapping
from typing import Any

from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.models.values import Values

# Every GGUF key of the architecture must be read or be listed here, with the value that changes
# nothing. `...` stands for any value.
_GGUF_NEUTRAL = {
    "vocab_size": ...,
    "pooling_type": ...,
    "tensor_data_layout": ...,
    "rope.scaling.finetuned": ...,
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_count": 0,
    "expert_used_count": 0,
}
# A config.json holds all sorts of notes, so here the list is of the keys that change the result.
_CONFIG_NEUTRAL = {
    "quantization_config": None,
    "quantization": None,
    "compression_config": None,
    "per_layer_config": None,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "no_rope_layers": None,
    "attention_multiplier": None,
    "query_pre_attn_scalar": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "partial_rotary_factor": 1,
    "num_experts": 0,
    "num_local_experts": 0,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
    "add_cross_attention": False,
}


class Settings:
    """Keys have GGUF's names, less the architecture. `names` gives each one's key in config.json.

    What is read is also kept in `exported`, so writing a GGUF needs no code for each family.
    """

    def __init__(self, checkpoint: Checkpoint, values: Values, names: Mapping[str, str]) -> None:
        self.source = checkpoint.name
        self.from_gguf = isinstance(checkpoint, GgufCheckpoint)
        self.stored = values  # under the file's own names, for what only one format has
        self.exported: dict[str, Any] = {}
        self.inexpressible: list[str] = []  # what the model has and GGUF has no words for
        self._names = names

    def name(self, key: str) -> str:
        """What this file calls `key`."""
        return key if self.from_gguf else self._names[key]

    def count(self, key: str, default: int | None = None) -> int:
        self.exported[key] = value = self.stored.count(self.name(key), default)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        self.exported[key] = value = self.stored.number(self.name(key), default)
        return value

    def switch(self, config_key: str) -> bool | None:
        """A flag of config.json. In GGUF it is None: there the tensors show what a model has."""
        return None if self.from_gguf else self.stored.flag(config_key)

    def refuse_unread(self) -> None:
        if self.from_gguf:
            self.stored.refuse_unread(None, **_GGUF_NEUTRAL)
        else:
            self.stored.refuse_unread(_CONFIG_NEUTRAL, **_CONFIG_NEUTRAL)
