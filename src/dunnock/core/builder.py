"""The settings of a context, gathered one call at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast, get_args

from dunnock.checks import one_of, whole
from dunnock.core.context import Context
from dunnock.core.loaded import LoadedModel
from dunnock.core.sequences import KvType, Limits
from dunnock.errors import ContextBuilderError, InvalidRequest
from dunnock.sampling.params import SamplingParams, resolve

KV_TYPES = ("auto", *get_args(KvType))
MOST_SEQUENCES = 4096
_MOST_BATCH_TOKENS = 1 << 17
_GREEDY = SamplingParams(
    temperature=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0
)


@dataclass(frozen=True)
class ContextBuilder:
    """Made by `Model.context`. Each `with_` method returns a new builder, and `build` checks it."""

    _model: LoadedModel
    _n_ctx: int | None = None
    _n_batch: int | None = None
    _n_seq_max: int | None = None
    _kv_type: str = "auto"
    _sampler: Mapping[str, object] | None = None

    def with_n_ctx(self, n_ctx: int) -> "ContextBuilder":
        """KV capacity in tokens, over all sequences. By default the model's length, if it fits."""
        return replace(self, _n_ctx=n_ctx)

    def with_n_batch(self, n_batch: int) -> "ContextBuilder":
        """The most tokens in one batch. By default 512, or what an encoder's inputs need."""
        return replace(self, _n_batch=n_batch)

    def with_n_seq_max(self, n_seq_max: int) -> "ContextBuilder":
        """The number of sequences. Their ids start at 0. By default 16, if their states fit."""
        return replace(self, _n_seq_max=n_seq_max)

    def with_kv_type(self, kv_type: str) -> "ContextBuilder":
        """`f16`, `f32`, `q8_0`, or `auto`, which is `f32` only under that precision."""
        return replace(self, _kv_type=kv_type)

    def with_sampler(
        self,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> "ContextBuilder":
        """Sample as `SamplingParams` describes. Without this, a context is greedy."""
        options = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "seed": seed,
            "repetition_penalty": repetition_penalty,
            "logit_bias": logit_bias,
        }
        return replace(self, _sampler=options)

    def build(self) -> Context:
        limits, sampling = self._limits(), self._sampling()
        try:
            sequences = self._model.open_sequences(limits)
        except (MemoryError, OSError) as error:
            raise ContextBuilderError(
                f"there is not enough memory for n_ctx {limits.n_ctx}, n_batch {limits.n_batch} "
                f"and n_seq_max {limits.n_seq_max}"
            ) from error
        return Context(self._model, limits, sequences, sampling)

    def _limits(self) -> Limits:
        model = self._model
        kv_type = chosen_kv_type(model, self._kv_type)
        n_batch = _setting("n_batch", self._n_batch, _MOST_BATCH_TOKENS) or default_n_batch(model)
        n_ctx = _setting("n_ctx", self._n_ctx, 2**31 - 1)
        longest = min(model.max_model_len, n_ctx or model.max_model_len)
        slot = model.state_bytes(kv_type, n_batch, longest)
        most = min(MOST_SEQUENCES, model.capabilities.max_sequences)
        n_seq_max = _setting("n_seq_max", self._n_seq_max, most)
        n_seq_max = n_seq_max or fitting_slots(model, slot, min(16, most))
        n_ctx = n_ctx or min(longest, default_kv_tokens(model, kv_type, n_seq_max * slot))
        needed = n_ctx * model.kv_bytes_per_token(kv_type) + n_seq_max * slot
        if needed > (free := model.available_memory()):
            states = f" with the states of {n_seq_max} sequences" if slot else ""
            raise ContextBuilderError(
                f"a KV cache of {n_ctx} tokens{states} takes {needed / 1e9:.2f} GB, "
                f"and {free / 1e9:.2f} GB of memory is available"
            )
        return Limits(n_ctx=n_ctx, n_batch=n_batch, n_seq_max=n_seq_max, kv_type=kv_type)

    def _sampling(self) -> SamplingParams:
        if self._sampler is None:
            return _GREEDY
        try:
            params = SamplingParams(**self._sampler)  # type: ignore[arg-type]
            resolve(params, self._model.sampling_defaults, self._model.vocabulary)
        except InvalidRequest as error:
            raise ContextBuilderError(str(error)) from None
        return params


def chosen_kv_type(model: LoadedModel, kv_type: str) -> KvType:
    one_of("kv_type", kv_type, KV_TYPES, ContextBuilderError)
    if kv_type == "auto":
        kv_type = "f32" if model.config.precision == "f32" else "f16"
    where = f"on the {model.config.backend} backend, kv_type"
    one_of(where, kv_type, model.capabilities.kv_types, ContextBuilderError)
    return cast(KvType, kv_type)


def default_n_batch(model: LoadedModel) -> int:
    return 512 if model.is_causal else min(max(512, model.max_model_len), _MOST_BATCH_TOKENS)


def fitting_slots(model: LoadedModel, slot_bytes: int, most: int) -> int:
    """How many sequences' states fit in a quarter of the available memory: from 1 to `most`."""
    return max(1, min(most, model.available_memory() // 4 // slot_bytes)) if slot_bytes else most


def default_kv_tokens(model: LoadedModel, kv_type: str, state_bytes: int) -> int:
    """The most tokens that a KV cache holds unless asked for more. With the sequences' states,
    it takes half of the available memory.
    """
    if not (token_bytes := model.kv_bytes_per_token(kv_type)):
        return model.capabilities.default_kv_tokens
    tokens = (model.available_memory() // 2 - state_bytes) // token_bytes
    if tokens < 1:
        raise ContextBuilderError("no memory is available for a KV cache")
    return min(tokens, model.capabilities.default_kv_tokens)


def _setting(name: str, value: int | None, high: int) -> int | None:
    return None if value is None else whole(name, value, 1, high, ContextBuilderError)
