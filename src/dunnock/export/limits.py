"""What dunnock runs from a folder, but GGUF cannot describe or llama.cpp does not apply."""

import logging
from collections.abc import Iterator

from dunnock.errors import UnsupportedModel
from dunnock.export.hyperparameters import RANK, ROPE_PATTERN, Keys, Ropes, llama_cpp_slides
from dunnock.models.classifier import Dense
from dunnock.models.families.gemma3 import usual_query_scalar
from dunnock.models.loading.reader import Reader
from dunnock.models.loading.rope import RopeSettings
from dunnock.models.loading.windows import WINDOW
from dunnock.models.network import Network
from dunnock.models.ops import DeltaRule, Heads
from dunnock.models.registry import GGUF_FAMILIES

_WITH_ROPE_DIVISORS = ("llama", "granite", "mistral3", "gemma4")
_WITHOUT_BIASES = ("qwen3", "smollm3", "lfm2", "modern-bert")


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
    if family in _WITHOUT_BIASES and biases - {"cls.output.bias"}:
        yield "biases in this family"

    is_local = variant.rope and variant.rope.local
    if len(set(ropes.values())) > 1 and not is_local:
        yield "a RoPE for each layer type in this family"
    for slides, rope in ropes.items():
        if slides and is_local and rope != RopeSettings(rope.size, rope.theta):
            yield "RoPE scaling in layers that slide"
        if rope.yarn and not rope.yarn.truncate:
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
    if family == "qwen35" and not network.parts(DeltaRule):
        yield "a model of this family with no DeltaNet layer"
    if any(rule.key_size != rule.value_size for rule in network.parts(DeltaRule)):
        yield "DeltaNet keys and values of different sizes"


def warn_of_ignored_keys(keys: Keys, network: Network, reader: Reader) -> None:
    """These keys change the result, and only dunnock reads them in this family."""
    has_window = any(heads.window for heads in network.parts(Heads))
    ignored = {
        ROPE_PATTERN: True,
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
