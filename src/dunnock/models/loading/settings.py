"""A model's settings, under one set of names for both formats."""

from collections.abc import Mapping
from typing import Any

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


class ModelSettings(Values):
    """Keys have GGUF's names, less the architecture. Any other key is one of config.json's own.

    `names` gives each GGUF key's name in config.json, with | between alternatives. It is empty
    for a GGUF file, whose keys all start with `prefix`.
    """

    def __init__(
        self, where: str, values: Mapping[str, Any], names: Mapping[str, str], prefix: str = ""
    ) -> None:
        super().__init__(where, values, prefix)
        self.names, self.from_gguf = names, bool(prefix)
        self.resolved: dict[str, Any] = {}  # every count and number read, with defaults filled in

    def name(self, key: str) -> str:
        choices = self.names.get(key, key).split("|")
        return next((name for name in choices if name in self._values), choices[0])

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        self.resolved[key] = value = super().count(key, default, least=least)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        self.resolved[key] = value = super().number(key, default)
        return value

    def optional(self, key: str) -> float | None:
        """A number, or None if it is absent or 0."""
        return self.number(key) if self.get(key) else None

    def switch(self, config_key: str) -> bool | None:
        """A flag of config.json. In GGUF it is None: there the tensors show what a model has."""
        return None if self.from_gguf else self.flag(config_key)

    def ignore(self, *keys: str) -> None:
        """Accept these keys with any value, because they change nothing."""
        self._read.update(map(self.name, keys))

    def expect(self, values: Mapping[str, object]) -> None:
        """Refuse these keys, unless they are absent or have these values."""
        named = {self.name(key): value for key, value in values.items()}
        self.refuse_unread(named, **named)

    def expect_layers(self, *kinds: str) -> None:
        """Refuse other `layer_types` than these."""
        types = self.get("layer_types", [])
        if not isinstance(types, list) or any(kind not in kinds for kind in types):
            raise self.unsupported("layer_types", f" (only {', '.join(kinds)})")

    def refuse_unhandled(self) -> None:
        """Refuse any key that would change the result, and that the family did not read."""
        if self.from_gguf:
            self.refuse_unread(None, **_GGUF_NEUTRAL)
        else:
            self.expect(_CONFIG_NEUTRAL)
