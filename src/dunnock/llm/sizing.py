"""The context that an `LLM` runs on."""

import logging

from dunnock.core.builder import chosen_kv_type, default_kv_tokens, default_n_batch, fitting_slots
from dunnock.core.context import Context
from dunnock.core.model import Model
from dunnock.errors import ContextBuilderError

_log = logging.getLogger(__name__)
ENCODER_STEP_TOKENS = 2048
_ENCODER_STEP_TEXTS = 512


def step_tokens(max_concurrent: int) -> int:
    return max(512, 2 * max_concurrent)


def build_context(
    model: Model, max_concurrent: int, kv_cache_tokens: int | None, kv_type: str
) -> Context:
    """A cache of the size asked for, or else of what the requests can use and memory allows."""
    kv_type = chosen_kv_type(model, kv_type)
    length = model.max_model_len
    if not model.is_causal:  # it keeps nothing, so only the size of a step matters
        builder = model.context().with_n_seq_max(max(_ENCODER_STEP_TEXTS, max_concurrent))
        n_batch = max(ENCODER_STEP_TOKENS, default_n_batch(model))
        return builder.with_n_batch(n_batch).with_kv_type(kv_type).build()
    n_batch = step_tokens(max_concurrent)
    slot = model.state_bytes(kv_type, n_batch, min(length, kv_cache_tokens or length))
    slots = fitting_slots(model, slot, max_concurrent)
    if kv_cache_tokens is None:
        tokens = min(slots * length, default_kv_tokens(model, kv_type, slots * slot))
        cause = f"half of the available memory holds a KV cache of {tokens} tokens"
        if tokens == model.capabilities.default_kv_tokens:
            cause = f"kv_cache_tokens is {tokens} by default on this backend"
    else:
        tokens = kv_cache_tokens
        cause = f"kv_cache_tokens is {tokens}"
    if tokens < length and model.config.max_model_len is not None:
        raise ContextBuilderError(
            f"max_model_len is {length}, but {cause}: lower the first or raise kv_cache_tokens"
        )
    builder = model.context().with_n_ctx(tokens).with_n_seq_max(slots)
    context = builder.with_n_batch(n_batch).with_kv_type(kv_type).build()
    if slots < max_concurrent:
        _log.warning(
            "max_concurrent is lowered from %d to %d, because each request's states take %.2f GB",
            max_concurrent,
            slots,
            slot / 1e9,
        )
    if tokens < length:
        _log.warning("max_model_len is lowered from %d to %d, because %s", length, tokens, cause)
    return context
