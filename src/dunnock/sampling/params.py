"""What a request may ask of sampling, and where the values that it leaves unset come from."""

import json
import logging
import math
import secrets
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, get_origin

import numpy as np

from dunnock.checks import bad_param, must_be, valid_unicode, whole
from dunnock.errors import BadModel, InvalidRequest
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.sampling.ollama_options import sampling_settings

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_TOP_LOGPROBS = 100
MAX_CONSTRAINT_LENGTH = 1 << 18  # characters
MAX_OPTIONS = 10_000
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
_MAX_INT32 = 2**31 - 1

_INTEGERS: dict[str, Any] = {
    "max_tokens": (0, 2**63 - 1),
    "min_tokens": (0, _MAX_INT32),
    "top_k": (-1, _MAX_INT32),
    "seed": (-(2**63), 2**64 - 1),
    "n": (1, MAX_CHOICES),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
}
_NUMBERS: dict[str, Any] = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0, math.inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
# The settings that a model's files may set, each with the value that applies if they do not.
_FALLBACKS = {
    "temperature": 0.7,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# Settings that would change an answer and that no sampler here has, each with its value for "off".
_UNSUPPORTED: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "typical_p": 1,
    "mirostat": 0,
    "tokenizer.ggml.suppress_tokens": [],
    "general.sampling.mirostat": 0,
    "general.sampling.xtc_probability": 0,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose an answer's tokens, and when to stop.

    A setting left at None comes from the model's own generation settings, else temperature is 0.7,
    top-k 40 and top-p 0.9. A bad value raises `InvalidRequest`, whose `param` names it.

    At most one of the last four constrains the answer's text. `json_schema` may also be given as
    JSON text, a pydantic model or a dataclass. `grammar` is Lark or GBNF.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Any = field(default=None, hash=False)
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None

    @property
    def constraint(self) -> str | None:
        """The name of the setting that constrains the text, if one does."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def __post_init__(self) -> None:
        # None means "unset" for every field, so that a JSON null can be passed straight on.
        clean: dict[str, Any] = {"min_tokens": 0, "n": 1}
        for check, ranges in ((_integer, _INTEGERS), (_number, _NUMBERS)):
            for name, (low, high) in ranges.items():
                if (value := getattr(self, name)) is not None:
                    clean[name] = check(name, value, low, high)
        clean["stop"] = _stop_strings(self.stop)
        clean["stop_token_ids"] = tuple(
            _integer("stop_token_ids", token, 0, _MAX_INT32)
            for token in _items("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS)
        )
        clean["logit_bias"] = _biases(self.logit_bias)
        if not isinstance(self.ignore_eos, bool | np.bool_ | None):
            raise must_be("ignore_eos", "true or false", self.ignore_eos)
        clean["ignore_eos"] = bool(self.ignore_eos)
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InvalidRequest(f"{given[0]} and {given[1]} cannot both be set", param=given[1])
        clean |= {name: _constraint(name, getattr(self, name)) for name in given}
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        if self.repetition_penalty == 0:
            raise must_be("repetition_penalty", "above 0 (1 turns it off)", 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise must_be("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)


def read_defaults(checkpoint: Checkpoint) -> SamplingParams:
    """The model's own generation settings. What it does not set stays unset."""
    source: Mapping[str, Any]
    if isinstance(checkpoint, GgufCheckpoint):
        source = checkpoint.metadata
        values = {name: source.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
        # GGUF holds float32, in which 0.6 reads back as 0.60000002.
        values |= {name: float(f"{v:.6g}") for name, v in values.items() if isinstance(v, float)}
        if checkpoint.ollama:
            own = sampling_settings(checkpoint.ollama.parameters)
            values |= {name: value for name, value in own.items() if value is not None}
            source = {**source, **checkpoint.ollama.parameters}
    else:
        source = checkpoint.json("generation_config.json") or {}
        values = {name: source.get(name) for name in _FALLBACKS}
        if source.get("do_sample") is False:
            values["temperature"] = 0
    if isinstance(k := values["top_k"], float) and k.is_integer():
        values["top_k"] = int(k)
    for key, off in _UNSUPPORTED.items():
        if source.get(key) is not None and _listed(source[key]) != off:
            logging.getLogger(__name__).warning(
                "%s sets %s, which dunnock does not apply", checkpoint.name, key
            )
    try:
        return SamplingParams(**values)  # type: ignore[arg-type]
    except InvalidRequest as error:
        raise BadModel(f"{checkpoint.name} has a bad generation setting: {error}") from None


def with_default_ends(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    """`params`, with the model's own `max_tokens` and `stop` if it has none."""
    if params.max_tokens is None and defaults.max_tokens is not None:
        params = replace(params, max_tokens=max(defaults.max_tokens, params.min_tokens))
    if defaults.stop and not (params.stop or params.constraint or params.ignore_eos):
        params = replace(params, stop=defaults.stop)
    return params


def resolve(params: SamplingParams, defaults: SamplingParams, vocabulary: int) -> SamplingParams:
    """`params` with a seed and every sampling setting filled in, and its token ids checked."""
    for name in ("stop_token_ids", "logit_bias"):
        if (token := max(getattr(params, name), default=0)) >= vocabulary:
            raise InvalidRequest(
                f"{name} has token {token}, but the model's ids end at {vocabulary - 1}", param=name
            )
    values: dict[str, Any] = {
        name: next(
            v for v in (getattr(params, name), getattr(defaults, name), last) if v is not None
        )
        for name, last in (_FALLBACKS | {"seed": secrets.randbits(63)}).items()
    }
    return replace(params, **values)


def _integer(name: str, value: Any, low: int, high: int) -> int:
    return whole(name, value, low, high, bad_param(name))


def _number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool) and low <= value <= min(high, 1e300):  # type: ignore[operator]
        return float(value)
    limits = f"from {low} to {high}" if math.isfinite(high) else f"of {low} or more"
    raise must_be(name, f"a finite number {limits}", value)


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _items(name: str, value: Any, limit: int) -> list[Any]:
    if value is None:
        return []
    value = _listed(value)
    if not isinstance(value, Sequence | Set) or isinstance(value, str | bytes):
        raise must_be(name, "a list", value)
    if len(value) > limit:
        raise InvalidRequest(f"{name} has {len(value)} entries; the limit is {limit}", param=name)
    return list(value)


def _stop_strings(value: Any) -> tuple[str, ...]:
    stops = _items("stop", [value] if isinstance(value, str) else value, MAX_STOPS)
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise must_be("stop", f"strings of 1 to {MAX_STOP_LENGTH} characters", stop)
        valid_unicode("stop", stop, bad_param("stop"))
    return tuple(stops)


def _constraint(name: str, value: Any) -> Any:
    if name == "json_schema":
        return _schema(value)
    if name != "choices":
        return _source(name, value)
    options = tuple(_source(name, option) for option in _items(name, value, MAX_OPTIONS))
    if not options:
        raise must_be(name, "a list of at least one string", value)
    _source(name, "".join(options))
    return options


def _source(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise must_be(name, "strings" if name == "choices" else "a string", value)
    if len(value) > MAX_CONSTRAINT_LENGTH:
        raise InvalidRequest(
            f"{name} has {len(value)} characters; the limit is {MAX_CONSTRAINT_LENGTH}", param=name
        )
    return valid_unicode(name, value, bad_param(name))


def is_type(schema: object) -> bool:
    """Whether a schema is given as a Python type, such as a class or `list[Class]`."""
    return isinstance(schema, type) or get_origin(schema) is not None


def _schema(value: Any) -> dict[str, Any]:
    """A copy as plain data, so that the caller's later changes do not reach the request."""
    name = "json_schema"
    try:
        if is_type(value):
            from pydantic import TypeAdapter  # slow to import

            value = TypeAdapter(value).json_schema()
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        schema = json.loads(_source(name, text).removeprefix("\ufeff"))
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidRequest(f"{name} is not a JSON Schema: {error}", param=name) from None
    if schema is not True and not isinstance(schema, dict):
        raise must_be(name, "a JSON object", schema)
    return {} if schema is True else schema


def _biases(value: Any) -> dict[int, float]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise must_be("logit_bias", "a mapping from token ids to numbers", value)
    biases: dict[int, float] = {}
    for key, bias in value.items():
        is_id = isinstance(key, str) and key.isdecimal() and len(key) <= 10  # JSON keys are strings
        token = _integer("logit_bias", int(key) if is_id else key, 0, _MAX_INT32)
        if token in biases:
            raise InvalidRequest(f"logit_bias names token {token} twice", param="logit_bias")
        biases[token] = _number("logit_bias", bias, -100, 100)
    return biases
