"""RoPE's frequencies, from the settings of either format."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dunnock.errors import BadModel
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.ops import Rope
from dunnock.models.settings import Settings
from dunnock.models.values import MAX_COUNT, Values
from dunnock.models.weights import Weights

LAYER_TYPES = ("full_attention", "sliding_attention")
_THETA = 10_000.0  # what both formats mean when they give none, as Llama 2's files do
DIVISORS = "rope_freqs.weight"
_YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


@dataclass(frozen=True)
class Yarn:
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool = True


@dataclass(frozen=True)
class RopeSettings:
    size: int  # how many of a head's values turn
    theta: float
    factor: float = 1.0  # slows all pairs, or under YaRN the slow ones
    magnitude: float = 1.0
    yarn: Yarn | None = None
    divisors: tuple[float, ...] | None = None  # slows each pair by its own amount, as in Llama 3

    @property
    def reach(self) -> int:
        """The length that YaRN stretches the model to, or 0."""
        return min(int(self.yarn.original_length * self.factor), MAX_COUNT) if self.yarn else 0

    def build(self) -> Rope:
        frequencies = _unscaled(self.size, self.theta)
        if self.divisors:
            frequencies /= np.array(self.divisors, np.float32)
        slowed = self._ramp(self.yarn) if self.yarn else np.float32(1)
        frequencies = frequencies / np.float32(self.factor) * slowed + frequencies * (1 - slowed)
        return Rope(frequencies, self.magnitude)

    def _ramp(self, yarn: Yarn) -> Floats:
        """0 for pairs that turn often within the original length, up to 1 for those that do not."""
        low, high = (
            self.size / 2 * math.log(yarn.original_length / (2 * math.pi * turns), self.theta)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.size - 1)
        pairs = np.arange(self.size // 2, dtype=np.float32)
        return np.clip((pairs - low) / (high - low or 0.001), 0, 1)


def read_rope(settings: Settings, weights: Weights, size: int, layer_type: str) -> RopeSettings:
    with np.errstate(all="ignore"):
        if settings.from_gguf:
            rope = _from_gguf(settings.stored, weights, size)
        else:
            rope = _from_config(settings, size, layer_type)
        if rope.theta <= 1 or not np.isfinite(rope.build().frequencies * MAX_COUNT).all():
            raise BadModel(f"{settings.source}: its RoPE theta or scaling factors are out of range")
    _export(rope, settings, weights)
    return rope


def _unscaled(size: int, theta: float) -> Floats:
    """Rounded step by step as transformers does, since far positions magnify the last bit."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def _yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _from_gguf(values: Values, weights: Weights, size: int) -> RopeSettings:
    if values.count("rope.dimension_count", size) != size:
        raise values.unsupported("rope.dimension_count", f" for heads of {size}")
    kind = values.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    given = [key for key in ("rope.scaling.factor", "rope.scale_linear") if values.get(key)]
    factor = values.number(given[0]) if given and kind != "none" else 1.0
    length = values.count("rope.scaling.original_context_length", values.count("context_length"))
    magnitude, yarn = values.number("rope.scaling.attn_factor", 1.0), None
    if kind == "yarn":
        fast, slow = (values.number(f"rope.scaling.yarn_{k}", v) for k, v in _YARN_BETAS.items())
        yarn = Yarn(length, fast, slow)
        magnitude *= _yarn_magnitude(factor)
    divisors = tuple(weights.vector(DIVISORS, size // 2)) if DIVISORS in weights else None
    theta = values.number("rope.freq_base", _THETA)
    return RopeSettings(size, theta, factor, magnitude, yarn, divisors)


def _from_config(settings: Settings, size: int, layer_type: str) -> RopeSettings:
    config = settings.stored
    values = _parameters(settings, layer_type)
    rope = RopeSettings(size, values.number("rope_theta", config.number("rope_theta", _THETA)))
    kind = values.choice("rope_type", ("default", "linear", "llama3", "yarn"), "default")
    length, key = config.count("max_position_embeddings"), "original_max_position_embeddings"
    original = config.count(key, values.count(key, length))
    if kind == "linear":
        rope = replace(rope, factor=values.number("factor"))
    elif kind == "llama3":
        rope = replace(rope, divisors=_llama3_divisors(values, rope, original))
    elif kind == "yarn":
        factor = values.number("factor", length / original)
        magnitude = _yarn_magnitude(factor)
        if all([values.get("mscale"), values.get("mscale_all_dim")]):
            magnitude = _yarn_magnitude(factor, values.number("mscale"))
            magnitude /= _yarn_magnitude(factor, values.number("mscale_all_dim"))
        fast, slow = (values.number(*beta) for beta in _YARN_BETAS.items())
        yarn = Yarn(original, fast, slow, values.flag("truncate", True))
        magnitude = values.number("attention_factor", magnitude)
        rope = replace(rope, factor=factor, magnitude=magnitude, yarn=yarn)
    values.refuse_unread(partial_rotary_factor=1, factor=1, finetuned=...)
    return rope


def _parameters(settings: Settings, layer_type: str) -> Values:
    """The current `rope_parameters` and the older `rope_scaling`, which wins, as one table."""
    merged: dict[str, object] = {}
    for key in ("rope_parameters", "rope_scaling"):
        table = settings.stored.table(key)
        if any(name in table for name in LAYER_TYPES):
            if not isinstance(table.get(layer_type), dict):
                raise settings.stored.bad(key, f"an object with settings for {layer_type}")
            table = table[layer_type]
        older = {"rope_type": table["type"]} if "type" in table else {}
        merged |= older | {name: value for name, value in table.items() if name != "type"}
    return Values(f"{settings.source}: RoPE in config.json", merged)


def _llama3_divisors(values: Values, rope: RopeSettings, original: int) -> tuple[float, ...]:
    factor, low, high = map(values.number, ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise values.bad("high_freq_factor", "at least low_freq_factor")
    turns = _unscaled(rope.size, rope.theta).astype(np.float64) * original / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return tuple(1 / ((1 - kept) / factor + kept))


def _export(rope: RopeSettings, settings: Settings, weights: Weights) -> None:
    keys: dict[str, object] = {"dimension_count": rope.size, "freq_base": rope.theta}
    if rope.yarn or rope.factor != 1:
        keys |= {"scaling.type": "yarn" if rope.yarn else "linear", "scaling.factor": rope.factor}
    if rope.yarn:
        keys["scaling.original_context_length"] = rope.yarn.original_length
        if rope.magnitude != _yarn_magnitude(rope.factor):
            keys["scaling.attn_factor"] = rope.magnitude / _yarn_magnitude(rope.factor)
        for name, usual in _YARN_BETAS.items():
            if getattr(rope.yarn, name) != usual:
                keys[f"scaling.yarn_{name}"] = getattr(rope.yarn, name)
        if not rope.yarn.truncate:
            settings.inexpressible.append("YaRN with truncate set to false")
    if rope.divisors:
        weights.exported[DIVISORS] = Tensor.of(DIVISORS, np.array(rope.divisors, np.float32))
    settings.exported |= {f"rope.{key}": value for key, value in keys.items()}
