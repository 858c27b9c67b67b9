"""A model's settings, under one set of names for both formats."""

from collections.abc import Mapping
from typing import Any

from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.models.loading.values import Values

# Every GGUF key of the architecture must be read or be listed here, with the value that changes
# nothing. `...` stands for any value.
_GGUF_NEUTRAL = {
    "vocab_size": ...,
    "pooling_type": ...,
    "tensor_data_layout": ...,
    "rope.scaling.finetuned": ...,
    "rope.scaling.yarn_ext_factor": 1,
    "attention.layer_norm_epsilon": ...,  # converters write both kinds, and a family has one
    "attention.layer_norm_rms_epsilon": ...,
    "classifier.output_labels": ...,  # they are written for models with no classifier too
    "classifier.pooling_type": ...,
    "classifier.activation": ...,
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_count": 0,
    "expert_used_count": 0,
}
# A config.json holds all sorts of notes, so here the list is of the keys that change the result.
_CONFIG_NEUTRAL = {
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
    "enable_moe_block": False,
}


class Settings:
    """Keys have GGUF's names, less the architecture.

    `names` gives each one's key in config.json, where | parts alternatives. What is read is also
    kept in `exported`, so writing a GGUF needs no code for each family.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        values: Values,
        names: Mapping[str, str],
        max_model_len: int | None = None,
    ) -> None:
        self.source = checkpoint.name
        self.from_gguf = isinstance(checkpoint, GgufCheckpoint)
        self.stored = values  # under the file's own names, for what only one format has
        self.max_model_len = max_model_len  # as asked for, and not yet checked
        self.exported: dict[str, Any] = {}
        self.ours_alone: set[str] = set()  # exported keys that llama.cpp ignores in this family
        self.inexpressible: list[str] = []  # what the model has and GGUF has no words for
        self._names = names

    def name(self, key: str) -> str:
        """What this file calls `key`."""
        choices = [key] if self.from_gguf else self._names.get(key, key).split("|")
        return next((name for name in choices if name in self.stored), choices[0])

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        self.exported[key] = value = self.stored.count(self.name(key), default, least=least)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        self.exported[key] = value = self.stored.number(self.name(key), default)
        return value

    def optional(self, key: str) -> float | None:
        """A number, or None if it is absent or 0."""
        return self.number(key) if self.stored.get(self.name(key)) else None

    def switch(self, config_key: str, default: bool = False) -> bool | None:
        """A flag of config.json. In GGUF it is None: there the tensors show what a model has."""
        return None if self.from_gguf else self.stored.flag(config_key, default)

    def shown(self, key: str, value: object) -> None:
        """Export a setting that the family or its tensors show, whatever the file says of it."""
        self.pass_over(key)
        self.exported[key] = value

    def pass_over(self, *keys: str) -> None:
        """These keys of the file change nothing."""
        for key in keys:
            self.stored.get(key)

    def expect(self, **values: object) -> None:
        """Refuse these keys of the file, unless they are absent or have these values."""
        self.stored.refuse_unread(values, **values)

    def expect_layers(self, *kinds: str) -> None:
        """Refuse other `layer_types` than these."""
        types = self.stored.get("layer_types", [])
        if not isinstance(types, list) or any(kind not in kinds for kind in types):
            raise self.stored.unsupported("layer_types", f" (only {', '.join(kinds)})")

    def refuse_unread(self) -> None:
        if self.from_gguf:
            self.stored.refuse_unread(None, **_GGUF_NEUTRAL)
        else:
            self.stored.refuse_unread(_CONFIG_NEUTRAL, **_CONFIG_NEUTRAL)
