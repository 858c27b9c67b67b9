"""RoPE's frequencies, from the settings of either format."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dunnock.errors import BadModel
from dunnock.formats.tensor import Floats
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.values import MAX_COUNT, Values
from dunnock.models.loading.weights import ModelWeights
from dunnock.models.ops import Rope

LAYER_TYPES = ("full_attention", "sliding_attention")
_THETA = 10_000.0  # what both formats mean when they give none, as Llama 2's files do
DIVISORS = "rope_freqs.weight"
LONG_DIVISORS, SHORT_DIVISORS = "rope_factors_long.weight", "rope_factors_short.weight"
_UNROTATED = 1e30  # GGUF's divisor for a pair that does not rotate
YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_GGUF_SECTIONS = "rope.dimension_sections", "mrope_sections", "rope.mrope_section"
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeVariant:
    """What a family's RoPE has beyond plain, linear, Llama 3 and YaRN scaling."""

    paired_rows: bool = False  # GGUF stores Q and K with each pair side by side
    partial: bool = False  # it may rotate only the start of a head
    long: bool = False  # LongRoPE
    local: bool = False  # sliding-window layers have a RoPE of their own
    local_scaling: bool = False  # the older `rope_scaling` holds for that one too
    query_growth: bool = False  # queries grow with each original length, as in Llama 4
    sections: tuple[int, ...] = ()  # for M-RoPE: the usual numbers of pairs on its three axes


@dataclass(frozen=True)
class Yarn:
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool = True


@dataclass(frozen=True)
class LongRope:
    """The `short` divisors serve a context of up to the original length, and `long` any other."""

    original_length: int
    long: tuple[float, ...]
    short: tuple[float, ...]


@dataclass(frozen=True)
class RopeSettings:
    size: int  # how many of a head's values rotate
    theta: float
    factor: float = 1.0  # divides every frequency, or under YaRN only the low ones
    magnitude: float = 1.0
    yarn: Yarn | None = None
    divisors: tuple[float, ...] | None = None  # one for each frequency, as in Llama 3
    long_rope: LongRope | None = None
    query_growth: float = 0.0
    sections: tuple[int, ...] = ()

    @property
    def stretched_length(self) -> int:
        """The length that YaRN stretches the model to, or 0."""
        return min(int(self.yarn.original_length * self.factor), MAX_COUNT) if self.yarn else 0

    def build(self) -> Rope:
        frequencies = unscaled(self.size, self.theta)
        if self.divisors:
            divisors = np.array(self.divisors, np.float32)
            frequencies = np.where(divisors >= np.float32(_UNROTATED), 0, frequencies / divisors)
        slowed = self._ramp(self.yarn) if self.yarn else np.float32(1)
        frequencies = frequencies / np.float32(self.factor) * slowed + frequencies * (1 - slowed)
        return Rope(frequencies, self.magnitude, self._axes() if self.sections else None)

    def _axes(self) -> np.ndarray:
        """The pairs are dealt out to the axes in turn. The first axis gets all that are left."""
        laps, axes = np.divmod(np.arange(self.size // 2), 3)
        return np.where(laps < np.array(self.sections)[axes], axes, 0)

    def query_scales(self, length: int) -> Floats | None:
        if not (self.yarn and self.query_growth) or length <= self.yarn.original_length:
            return None
        laps = (np.arange(length) // self.yarn.original_length).astype(np.float32)
        return 1 + np.float32(self.query_growth) * np.log1p(laps)

    def _ramp(self, yarn: Yarn) -> Floats:
        """From 0 for pairs that rotate often within the original length, to 1 for the slowest."""
        low, high = (
            self.size / 2 * math.log(yarn.original_length / (2 * math.pi * beta), self.theta)
            for beta in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.size - 1)
        pairs = np.arange(self.size // 2, dtype=np.float32)
        return np.clip((pairs - low) / (high - low or 0.001), 0, 1)


def read_rope(
    settings: ModelSettings,
    weights: ModelWeights,
    variant: RopeVariant,
    size: int,
    sliding: bool,
    max_model_len: int | None = None,
) -> RopeSettings:
    """The RoPE for heads of `size`, in the sliding-window layers or in the others."""
    if variant.local:  # a model may have layers of one type only
        settings.ignore("rope.freq_base", "rope.freq_base_swa")
    with np.errstate(all="ignore"):
        if not settings.from_gguf:
            rope = _from_config(settings, variant, size, sliding)
        elif sliding and variant.local:
            size = _rotated_size(settings, "rope.dimension_count_swa", size, variant)
            rope = RopeSettings(size, settings.number("rope.freq_base_swa", _THETA))
        else:
            rope = _from_gguf(settings, weights, variant, size)
        if both := rope.long_rope:
            # Chosen at load, so that a token's keys never depend on how long its sequence becomes.
            is_long = (max_model_len or settings.count("context_length")) > both.original_length
            rope = replace(rope, divisors=both.long if is_long else both.short)
        if rope.theta <= 1 or not np.isfinite(rope.build().frequencies * MAX_COUNT).all():
            raise BadModel(f"{weights.source}: its RoPE theta or scaling factors are out of range")
    return rope


def unscaled(size: int, theta: float) -> Floats:
    """Rounded step by step as transformers does, since far positions magnify the last bit."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _rotated_size(values: Values, key: str, size: int, variant: RopeVariant) -> int:
    rotated = values.count(key, size)
    if rotated != size and not (variant.partial and rotated < size and rotated % 2 == 0):
        raise values.unsupported(key, f" for heads of {size}")
    return rotated


def _from_gguf(
    values: ModelSettings, weights: ModelWeights, variant: RopeVariant, size: int
) -> RopeSettings:
    size = _rotated_size(values, "rope.dimension_count", size, variant)
    kinds = ("none", "linear", "yarn", *["longrope"] * variant.long)
    kind = values.choice("rope.scaling.type", kinds, "linear")
    given = [key for key in ("rope.scaling.factor", "rope.scale_linear") if values.get(key)]
    factor = values.number(given[0]) if given and kind in ("linear", "yarn") else 1.0
    length = values.count("rope.scaling.original_context_length", values.count("context_length"))
    rope = RopeSettings(size, values.number("rope.freq_base", _THETA), factor)
    magnitude = values.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        fast, slow = (values.number(f"rope.scaling.yarn_{k}", v) for k, v in YARN_BETAS.items())
        yarn = Yarn(length, fast, slow, values.flag("rope.scaling.yarn_truncate", True))
        usual = yarn_magnitude(factor)
        usual /= yarn_magnitude(factor, values.optional("rope.scaling.yarn_log_multiplier") or 0)
        # The converter writes both `attention_factor` and `attn_factor` under this key. The first
        # is the magnitude itself, which YaRN never puts below 1. The second multiplies it.
        stated = values.number("rope.scaling.yarn_attn_factor", usual)
        is_multiplier = "rope.scaling.yarn_attn_factor" in values and stated < 1
        magnitude *= stated * usual if is_multiplier else stated
        growth = variant.query_growth and values.optional("attention.temperature_scale")
        rope = replace(rope, yarn=yarn, query_growth=growth or 0.0)
    if variant.long and LONG_DIVISORS in weights:
        long, short = (tuple(weights.array(n, size // 2)) for n in (LONG_DIVISORS, SHORT_DIVISORS))
        rope = replace(rope, long_rope=LongRope(length, long, short))
    elif DIVISORS in weights:
        rope = replace(rope, divisors=tuple(weights.array(DIVISORS, size // 2)))
    if variant.sections:
        rope = replace(rope, sections=_sections(values, _GGUF_SECTIONS, variant))
    return replace(rope, magnitude=magnitude)


def _sections(values: Values, keys: tuple[str, ...], variant: RopeVariant) -> tuple[int, ...]:
    key, sections = keys[0], list(variant.sections)
    for each in reversed(keys):
        if each in values:
            key, sections = each, values.get(each)
    is_list = isinstance(sections, list) and len(sections) >= 3
    if not is_list or not all(type(n) is int and 0 <= n <= MAX_COUNT for n in sections):
        raise values.bad(key, "a list of three whole numbers")
    return tuple(sections[:3])


def _from_config(
    config: ModelSettings, variant: RopeVariant, size: int, sliding: bool
) -> RopeSettings:
    values = _parameters(config, variant, sliding)
    theta = config.number("rope.freq_base", _THETA)
    if sliding and variant.local:
        theta = config.number("rope.freq_base_swa", theta)
    kinds = ["default", "linear", "llama3", "yarn", "proportional"]
    kind = values.choice("rope_type", kinds + ["longrope", "su"] * variant.long, "default")
    if variant.partial:
        key = "partial_rotary_factor"
        whole, size = size, int(size * values.number(key, config.number(key, 1.0)))
        if size % 2 or not 0 < size <= whole:
            raise values.bad(key, f"a share of the {whole} values of a head that is whole pairs")
    rope = RopeSettings(size, values.number("rope_theta", theta))
    length = config.count("context_length")
    original = config.count(_ORIGINAL, values.count(_ORIGINAL, length))
    if variant.long and kind in ("longrope", "su", "yarn"):  # Phi-3 has used all three names
        rope = _longrope(values, rope, original, length)
    elif kind == "linear":
        rope = replace(rope, factor=values.number("factor"))
    elif kind == "llama3":
        rope = replace(rope, divisors=_llama3_divisors(values, rope, original))
    elif kind == "proportional":
        rotating = size * values.number("partial_rotary_factor", 1.0) // 2
        divisors = tuple(1.0 if pair < rotating else _UNROTATED for pair in range(size // 2))
        rope = replace(rope, factor=values.number("factor", 1.0), divisors=divisors)
    elif kind == "yarn":
        rope = _yarn(values, rope, original, length)
        if variant.query_growth and values.get("llama_4_scaling_beta"):
            rope = replace(rope, query_growth=values.number("llama_4_scaling_beta"))
    ignored = ["finetuned", "max_position_embeddings"]
    if variant.sections:
        rope = replace(rope, sections=_sections(values, ("mrope_section",), variant))
    if variant.partial or variant.sections:
        ignored += ["mrope_section", "mrope_interleaved"]  # transformers always interleaves
    neutral = dict.fromkeys(ignored, ...)
    values.refuse_unread(None, partial_rotary_factor=1, factor=1, extrapolation_factor=1, **neutral)
    return rope


def _parameters(settings: ModelSettings, variant: RopeVariant, sliding: bool) -> Values:
    """The current `rope_parameters` and the older `rope_scaling`, which wins, as one table."""
    merged: dict[str, object] = {}
    for key in ("rope_parameters", "rope_scaling"):
        table, layer_type = settings.table(key), LAYER_TYPES[sliding]
        if any(name in table for name in LAYER_TYPES):
            if not isinstance(table.get(layer_type), dict):
                raise settings.bad(key, f"an object with settings for {layer_type}")
            table = table[layer_type]
        elif sliding and variant.local and not variant.local_scaling:
            continue
        older = {"rope_type": table["type"]} if "type" in table else {}
        merged |= older | {name: value for name, value in table.items() if name != "type"}
    return Values(f"{settings.where}: RoPE", merged)


def _yarn(values: Values, rope: RopeSettings, original: int, length: int) -> RopeSettings:
    factor = values.number("factor", length / original)
    magnitude = yarn_magnitude(factor)
    if all([values.get("mscale"), values.get("mscale_all_dim")]):
        magnitude = yarn_magnitude(factor, values.number("mscale"))
        magnitude /= yarn_magnitude(factor, values.number("mscale_all_dim"))
    fast, slow = (values.number(*beta) for beta in YARN_BETAS.items())
    yarn = Yarn(original, fast, slow, values.flag("truncate", True))
    # transformers ignores `attn_factor`. YaRN's authors, vLLM and SGLang multiply by it.
    magnitude = values.number("attention_factor", magnitude * values.number("attn_factor", 1.0))
    return replace(rope, factor=factor, magnitude=magnitude, yarn=yarn)


def _longrope(values: Values, rope: RopeSettings, original: int, length: int) -> RopeSettings:
    long, short = (values.numbers(key, rope.size // 2) for key in ("long_factor", "short_factor"))
    factor = max(values.number("factor", length / original), 1)
    magnitude = values.number("attention_factor", (1 + math.log(factor, max(original, 2))) ** 0.5)
    return replace(rope, magnitude=magnitude, long_rope=LongRope(original, long, short))


def _llama3_divisors(values: Values, rope: RopeSettings, original: int) -> tuple[float, ...]:
    factor, low, high = map(values.number, ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise values.bad("high_freq_factor", "at least low_freq_factor")
    rotations = unscaled(rope.size, rope.theta).astype(np.float64) * original / (2 * math.pi)
    kept = np.clip((rotations - low) / (high - low), 0, 1)
    return tuple(1 / ((1 - kept) / factor + kept))
