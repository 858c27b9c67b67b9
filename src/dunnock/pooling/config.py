"""The choices that a user can make about pooling."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real

from dunnock.checks import bad_param, must_be, one_of, shown, whole
from dunnock.errors import InvalidRequest

SEQ_POOLING_TYPES = ("CLS", "LAST", "MEAN", "MAX", "WEIGHTED_MEAN")
TOK_POOLING_TYPES = ("ALL", "STEP")
MAX_RETURNED_TOKENS = 1024
_LARGEST = 2**31 - 1
_ACTIVATION_NAMES = ("use_activation", "normalize", "softmax", "activation")


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """Every field is optional. A call's value wins over these, and these over the model's files."""

    seq_pooling_type: str | None = None  # CLS, LAST, MEAN, MAX or WEIGHTED_MEAN
    tok_pooling_type: str | None = None  # ALL or STEP
    pooling_type: str | None = None  # sets whichever of those two takes its value
    use_activation: bool | None = None  # normalize vectors; turn logits into probabilities
    normalize: bool | None = field(default=None, compare=False)  # three older names for it
    softmax: bool | None = field(default=None, compare=False)
    activation: bool | None = field(default=None, compare=False)
    dimensions: int | None = None  # keep a vector's first values, before normalizing
    enable_chunked_processing: bool | None = None  # embed an over-long text piece by piece
    max_embed_len: int | None = None  # the longest input accepted, in tokens
    logit_bias: float | None = field(default=None, compare=False)  # an older name for the next
    logit_mean: float | None = None  # subtracted from a classifier's logits
    logit_sigma: float | None = None  # then divides them
    step_tag_id: int | None = None  # STEP keeps the positions of this token
    returned_token_ids: Sequence[int] | None = None  # STEP keeps these columns

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if (value := getattr(self, name)) is not None:
                self._set(name, check(name, value))
        if (short := self.pooling_type) is not None:
            if self.seq_pooling_type or self.tok_pooling_type:
                why = "give pooling_type, or seq_pooling_type and tok_pooling_type, not both forms"
                raise InvalidRequest(why, param="pooling_type")
            self._set(
                "tok_pooling_type" if short in TOK_POOLING_TYPES else "seq_pooling_type", short
            )
            self._set("pooling_type", None)
        for names in (_ACTIVATION_NAMES, ("logit_mean", "logit_bias")):
            self._set(names[0], agreed({name: getattr(self, name) for name in names}))
        for name in ("step_tag_id", "returned_token_ids"):
            if self.tok_pooling_type == "ALL" and getattr(self, name) is not None:
                raise InvalidRequest(f"{name} needs STEP pooling, not ALL", param=name)

    def get_seq_pooling_type(self) -> str:
        return self._required("seq_pooling_type")

    def get_tok_pooling_type(self) -> str:
        return self._required("tok_pooling_type")

    def compute_hash(self) -> str:
        """Covers what changes the computation of the final hidden states: the two pooling types."""
        factors = json.dumps([self.seq_pooling_type, self.tok_pooling_type])
        return hashlib.sha256(factors.encode()).hexdigest()

    def _required(self, name: str) -> str:
        value: str | None = getattr(self, name)
        if value is None:
            why = f"{name} is not set; a loaded model's `pooler_config` has the resolved value"
            raise InvalidRequest(why, param=name)
        return value

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def read_config(given: object) -> PoolerConfig:
    """`given` is a config, a mapping of its fields, that mapping as JSON text, or None."""
    if given is None or isinstance(given, PoolerConfig):
        return given or PoolerConfig()
    refusal = bad_param("pooler_config")
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise refusal(f"pooler_config is not valid JSON: {error}") from None
    if not isinstance(given, Mapping):
        raise refusal(f"pooler_config must be a PoolerConfig or its fields, not {shown(given)}")
    names = [each.name for each in fields(PoolerConfig)]
    for name in given:
        if name not in names:
            raise refusal(f"pooler_config has no field {shown(name)}; it has {', '.join(names)}")
    return PoolerConfig(**given)


def agreed(values: Mapping[str, object]) -> object:
    """The value of a setting that has several names, or None. Raises if they disagree."""
    given = {name: value for name, value in values.items() if value is not None}
    if len(set(given.values())) > 1:
        listed = " and ".join(f"{name}={value}" for name, value in given.items())
        raise InvalidRequest(f"{listed} name one setting, and disagree", param=next(iter(given)))
    return next(iter(given.values()), None)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise must_be(name, "true or false", value)
    return value


def count(name: str, value: object, low: int = 1, high: int = _LARGEST) -> int:
    return whole(name, value, low, high, bad_param(name))


def _choice(choices: Sequence[str], name: str, value: object) -> str:
    value = value.upper() if isinstance(value, str) else value
    one_of(name, value, choices, bad_param(name))
    return str(value)


def _number(low: float, name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= 1e30:
        raise must_be(name, f"a number from {low:g} to 1e+30", value)
    return float(value)


def _ids(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range) or not 0 < len(value) <= MAX_RETURNED_TOKENS:
        why = f"{name} must list 1 to {MAX_RETURNED_TOKENS} ids, not {shown(value)}"
        raise InvalidRequest(why, param=name)
    return tuple(count(name, each, low=0) for each in value)


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "seq_pooling_type": partial(_choice, SEQ_POOLING_TYPES),
    "tok_pooling_type": partial(_choice, TOK_POOLING_TYPES),
    "pooling_type": partial(_choice, SEQ_POOLING_TYPES + TOK_POOLING_TYPES),
    **dict.fromkeys((*_ACTIVATION_NAMES, "enable_chunked_processing"), flag),
    **dict.fromkeys(("dimensions", "max_embed_len"), count),
    **dict.fromkeys(("logit_bias", "logit_mean"), partial(_number, -1e30)),
    "logit_sigma": partial(_number, 1e-30),
    "step_tag_id": partial(count, low=0),
    "returned_token_ids": _ids,
}
