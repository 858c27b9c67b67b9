"""What dunnock runs from a folder, but GGUF cannot describe or llama.cpp does not apply."""

import logging
import re
from collections.abc import Iterator

from dunnock.errors import UnsupportedModel
from dunnock.export.hyperparameters import RANK, ROPE_PATTERN, Keys, Ropes, llama_cpp_slides
from dunnock.models.blocks import Attention, Layer, Mamba, Mixture
from dunnock.models.classifier import Dense
from dunnock.models.families.gemma3 import usual_query_scalar
from dunnock.models.families.gpt_oss import SWIGLU
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeSettings
from dunnock.models.loading.windows import WINDOW
from dunnock.models.network import Network
from dunnock.models.ops import DeltaRule, Experts, Heads
from dunnock.models.registry import GGUF_FAMILIES

_WITH_ROPE_DIVISORS = ("llama", "granite", "granitemoe", "granitehybrid", "mistral3", "gemma4")
_WITHOUT_BIASES = ("qwen3", "qwen3moe", "smollm3", "lfm2", "lfm2moe", "modern-bert")
_USUAL_BIASES = re.compile(r"cls\.output|exp_probs_b")


def cannot_describe(source: str, what: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{source} cannot be written as GGUF, which has no way to describe {what}"
    )


def indescribable(network: Network, reader: Reader, ropes: Ropes) -> Iterator[str]:
    """Each thing in the model that its GGUF architecture has no place for."""
    family, variant = network.family, reader.variant
    if family not in GGUF_FAMILIES:
        yield f"the family {family}"
    if reader.activation != variant.activation:
        yield f"the activation {reader.activation} in this family"
    biases = {name for name in reader.weights.taken if name.endswith(".bias")}
    if family in _WITHOUT_BIASES and not all(map(_USUAL_BIASES.search, biases)):
        yield "biases in this family"

    is_local = variant.rope and variant.rope.local
    if len(set(ropes.values())) > 1 and not is_local:
        yield "a RoPE for each layer type in this family"
    for slides, rope in ropes.items():
        if slides and is_local and rope != RopeSettings(rope.size, rope.theta):
            yield "RoPE scaling in layers that slide"
        if rope.yarn and not rope.yarn.truncate and family != "gpt-oss":
            yield "YaRN with truncate set to false"
        if rope.divisors and not rope.long_rope and family not in _WITH_ROPE_DIVISORS:
            yield "a RoPE factor for each pair in this family"

    if head := network.classifier:
        first, *others = head.layers
        if others and isinstance(first, Dense) and first.activation not in ("gelu", "silu", "tanh"):
            yield f"a classifier with the activation {first.activation}"
        is_plain = not (head.per_token or head.multi_label or (variant.causal and others))
        if not (is_plain and variant.gguf_classifier):
            yield "this model's classifier"
    yield from _indescribable_in_family(network, reader)
    yield from _indescribable_in_mixtures(network)


def _indescribable_in_family(network: Network, reader: Reader) -> Iterator[str]:
    family, heads = network.family, network.parts(Heads)
    if family in ("gemma2", "gemma3", "gemma-embedding"):
        usual = usual_query_scalar(reader, heads[0])
        if reader.settings.resolved["query_pre_attn_scalar"] != usual:
            yield f"a query_pre_attn_scalar other than {usual}"
    if family == "gemma2" and not (heads[0].score_cap and network.logit_cap):
        yield "Gemma 2 without its caps"
    if family == "gemma4":
        own = reader.sliding[: sum(layer.source is None for layer in heads)]
        if len(own) < reader.depth and own[-2:] != [True, False]:
            yield "this way of sharing keys and values"
    if family == "phi3" and heads[0].count * heads[0].size != network.width:
        yield "heads that do not add up to the width in this family"
    if family in ("qwen35", "qwen35moe") and not network.parts(DeltaRule):
        yield "a model of this family with no DeltaNet layer"
    if any(rule.key_size != rule.value_size for rule in network.parts(DeltaRule)):
        yield "DeltaNet keys and values of different sizes"
    for mamba in network.parts(Mamba):
        if mamba.output.weight.columns != 2 * network.width:
            yield "a mamba_expand other than 2"
        if mamba.output.bias is not None:
            yield "biases in Mamba's matrices"
        if not heads:
            yield "a model of this family with no attention layer"


def _indescribable_in_mixtures(network: Network) -> Iterator[str]:
    family, heads = network.family, network.parts(Heads)
    routed = [isinstance(layer.mlp.block, Mixture) for layer in network.parts(Layer)]
    if routed != (sorted(routed) if family == "lfm2moe" else routed[:1] * len(routed)):
        yield "dense layers among those with experts"
    if family.endswith("moe") and not any(routed):
        yield "a model of this family with no experts"
    if family == "granitemoe" and heads[0].rope is None:
        yield "experts with neither RoPE nor Mamba layers"
    for experts in network.parts(Experts):
        if family == "lfm2moe" and experts.routing.bias is None:
            yield "experts without use_expert_bias"
        if family == "gpt-oss" and experts.activation != SWIGLU:
            yield f"a swiglu_alpha other than {SWIGLU.slope} or a limit other than {SWIGLU.limit}"
    if family == "gpt-oss" and any(each.output.bias is None for each in network.parts(Attention)):
        yield "attention without biases in this family"


def warn_of_ignored_keys(keys: Keys, network: Network, reader: Reader) -> None:
    """These keys change the result, and only dunnock reads them in this family."""
    has_window = any(heads.window for heads in network.parts(Heads))
    ignored = {
        ROPE_PATTERN: True,
        "expert_weights_norm": True,
        "expert_weights_scale": keys.get("expert_weights_scale") != 1,
        "rope.scaling.yarn_truncate": not keys.get("rope.scaling.yarn_truncate"),
        "rope.scaling.yarn_beta_fast": network.family != "mistral3",
        "rope.scaling.yarn_beta_slow": network.family != "mistral3",
        WINDOW: has_window and not llama_cpp_slides(reader),
        # It wants a Qwen3 reranker's rows for "yes" and "no" stored as a classifier.
        "pooling_type": keys.get("pooling_type") == RANK and not network.classifier,
    }
    for key in filter(ignored.get, keys):
        logging.getLogger(__name__).warning(
            "llama.cpp ignores %s.%s, so it will not run this file as dunnock does",
            network.family,
            key,
        )
