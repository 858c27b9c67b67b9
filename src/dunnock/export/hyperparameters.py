"""A folder's settings as the keys of its GGUF architecture.

Most keys are just the numbers that the family read. This file adds those that a folder gives in
another form, or not at all. Their order is fixed, so that a model always gives the same file.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from dunnock.models.blocks import Attention, DeltaNet, Layer, Mixture, Mlp
from dunnock.models.classifier import Classifier, Dense
from dunnock.models.loading.mixtures import GATING_FUNCTIONS
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import YARN_BETAS, RopeSettings, read_rope, yarn_magnitude
from dunnock.models.loading.task_heads import GGUF_POOLINGS
from dunnock.models.loading.windows import PATTERN, WINDOW
from dunnock.models.network import Network
from dunnock.models.ops import Experts, Heads, Recurrence, Rope

Keys = dict[str, Any]
Ropes = Mapping[bool, RopeSettings]  # by whether a layer has a sliding window
Value = TypeVar("Value")
POOLING_TYPES: dict[str, int] = {method: number for number, method in GGUF_POOLINGS.items()}
RANK = 4  # the pooling type of a reranker
ROPE_PATTERN = "attention.rope_pattern"
_COUNT, _KV_COUNT = "attention.head_count", "attention.head_count_kv"
_HEAD_SIZES = ("attention.key_length", "attention.value_length")


def inserted(items: dict[str, Value], new: dict[str, Value], *, before: str) -> dict[str, Value]:
    earlier = list(items)[: list(items).index(before)]
    return {name: items[name] for name in earlier} | new | items


def read_ropes(network: Network, reader: Reader) -> Ropes:
    """The settings behind the network's RoPE frequencies."""
    if not (variant := reader.variant.rope):
        return {}
    if network.family == "gemma4":
        sizes = _gemma4_head_sizes(network, reader)
    else:
        sizes = dict.fromkeys(reader.sliding, reader.settings.resolved["attention.key_length"])
    return {
        slides: read_rope(reader.settings, reader.weights, variant, size, slides)
        for slides, size in sizes.items()
    }


def llama_cpp_slides(reader: Reader) -> bool:
    """Whether llama.cpp applies a sliding window in this family."""
    rope = reader.variant.rope
    return reader.family in ("gemma2", "gpt-oss") or bool(rope and rope.local)


def architecture_keys(network: Network, reader: Reader, ropes: Ropes) -> Keys:
    """The keys, without the architecture's name before them."""
    settings = reader.settings
    keys = {
        key: value
        for key, value in settings.resolved.items()
        if key in settings.names and not key.startswith(("rope.", WINDOW))
    }
    keys["context_length"] = network.max_length
    if not reader.variant.causal:
        keys = inserted(keys, {"attention.causal": False}, before=_COUNT)

    derived = _gemma4_heads(network, reader) if network.family == "gemma4" else {}
    for slides, rope in ropes.items():
        is_local = slides and reader.variant.rope and reader.variant.rope.local
        local = {"rope.freq_base_swa": rope.theta}
        derived |= local if is_local else _rope_keys(rope, network.family)
    if any(reader.sliding) or (llama_cpp_slides(reader) and settings.get(WINDOW)):
        derived[WINDOW] = settings.count(WINDOW)
        if llama_cpp_slides(reader) or not all(reader.sliding):
            derived[PATTERN] = reader.sliding
    if "feed_forward_length" not in keys:
        # Where every layer is a mixture, llama.cpp may read an expert's size from this key.
        mlps: tuple[Mlp | Experts, ...] = network.parts(Mlp)
        if len(network.parts(Mixture)) == reader.depth:
            mlps = network.parts(Experts)
        sizes = [mlp.down.weight.columns for mlp in mlps]
        derived["feed_forward_length"] = sizes if len(set(sizes)) > 1 else sizes[0]
    rest = list(keys)[list(keys).index(_COUNT) + 1 :]
    keys = inserted(
        keys, derived, before=next(k for k in rest if k not in (_KV_COUNT, *_HEAD_SIZES))
    )
    keys = _with_layer_keys(keys, network) | _routing_keys(network)
    return keys | _classifier_keys(network.classifier, reader)


def _rope_keys(rope: RopeSettings, family: str) -> Keys:
    keys: Keys = {}
    if rope.long_rope:
        keys["rope.scaling.original_context_length"] = rope.long_rope.original_length
        keys["rope.scaling.attn_factor"] = rope.magnitude
    if rope.query_growth:
        keys["attention.temperature_scale"] = rope.query_growth
    keys |= {"rope.dimension_count": rope.size, "rope.freq_base": rope.theta}
    if rope.yarn or rope.factor != 1:
        keys["rope.scaling.type"] = "yarn" if rope.yarn else "linear"
        keys["rope.scaling.factor"] = rope.factor
    if rope.yarn:
        keys["rope.scaling.original_context_length"] = rope.yarn.original_length
        if rope.magnitude != yarn_magnitude(rope.factor):
            keys["rope.scaling.attn_factor"] = rope.magnitude / yarn_magnitude(rope.factor)
        if family == "gpt-oss":
            keys["rope.scaling.yarn_truncate"] = rope.yarn.truncate
        for name, usual in YARN_BETAS.items():
            if getattr(rope.yarn, name) != usual:
                keys[f"rope.scaling.yarn_{name}"] = getattr(rope.yarn, name)
    return keys


def _gemma4_head_sizes(network: Network, reader: Reader) -> dict[bool, int]:
    sizes = (heads.size for heads in network.parts(Heads))
    return dict(sorted(zip(reader.sliding, sizes, strict=True)))


def _gemma4_heads(network: Network, reader: Reader) -> Keys:
    keys: Keys = {
        key + "_swa" * slides: size
        for slides, size in _gemma4_head_sizes(network, reader).items()
        for key in (*_HEAD_SIZES, "rope.dimension_count")
    }
    return keys | {_KV_COUNT: [heads.kv_count for heads in network.parts(Heads)]}


def _with_layer_keys(keys: Keys, network: Network) -> Keys:
    """Add the keys that say how a family's layers differ from one another."""
    mixers = [layer.mixer.block for layer in network.parts(Layer)]
    kv_counts = [m.heads.kv_count if isinstance(m, Attention) else 0 for m in mixers]
    rules = network.parts(Recurrence)
    inner = {"ssm.inner_size": rules[0].count * rules[0].value_size} if rules else {}
    match network.family:
        case "lfm2":
            return keys | {_KV_COUNT: kv_counts}
        case "lfm2moe":
            dense = len(network.parts(Mlp))
            return keys | {_KV_COUNT: kv_counts, "leading_dense_block_count": dense}
        case "granite" | "granitehybrid":
            if not all(heads.rope for heads in network.parts(Heads)):
                keys = keys | {"rope.scaling.finetuned": False}
            return keys | inner | {_KV_COUNT: kv_counts} if inner else keys
        case "smollm3":
            pattern = [heads.rope is not None for heads in network.parts(Heads)]
            if pattern != [(index + 1) % 4 != 0 for index in range(len(pattern))]:
                return inserted(keys, {ROPE_PATTERN: pattern}, before=_COUNT)
        case "qwen35" | "qwen35moe":
            recurrent = [isinstance(mixer, DeltaNet) for mixer in mixers]
            layers = {
                "attention.recurrent_layers": recurrent,
                "full_attention_interval": [*recurrent, False].index(False) + 1,
                "rope.dimension_sections": _sections(network),
            }
            keys = inserted(keys, inner, before="ssm.conv_kernel")
            return inserted(keys, layers, before="vocab_size")
        case "qwen3vl" | "qwen3vlmoe":
            return keys | {"rope.dimension_sections": _sections(network)}
    return keys


def _sections(network: Network) -> list[int]:
    """How many pairs each axis of M-RoPE rotates. GGUF has room for a fourth."""
    axes = [axis for rope in network.parts(Rope)[:1] if rope.axes is not None for axis in rope.axes]
    return [axes.count(axis) for axis in range(4)]


def _routing_keys(network: Network) -> Keys:
    keys: Keys = {}
    for routing in (experts.routing for experts in network.parts(Experts)):
        if routing.scores != "softmax":
            keys["expert_gating_func"] = GATING_FUNCTIONS[routing.scores]
        if not routing.normalized:
            keys["expert_weights_norm"] = False
    return keys


def _classifier_keys(classifier: Classifier | None, reader: Reader) -> Keys:
    keys: Keys = {}
    if classifier:
        if len(classifier.layers) > 1 and isinstance(first := classifier.layers[0], Dense):
            keys["classifier.activation"] = first.activation
        keys["classifier.output_labels"] = list(classifier.labels)
        if not reader.variant.causal:
            keys["classifier.pooling_type"] = POOLING_TYPES[classifier.pooling]
    return keys
