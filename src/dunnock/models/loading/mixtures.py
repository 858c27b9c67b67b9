"""A layer's mixture of experts, from either format."""

from dataclasses import dataclass
from typing import Literal

from dunnock.models.blocks import Mixture, Mlp
from dunnock.models.loading.settings import ModelSettings
from dunnock.models.loading.weights import ModelWeights
from dunnock.models.ops import Activation, Experts, Linear, Routing

GATING_FUNCTIONS = {"softmax": 1, "sigmoid": 2}  # GGUF's numbers


@dataclass(frozen=True)
class MixtureVariant:
    """How a family's experts differ from Mixtral's."""

    scores: Literal["softmax", "sigmoid"] = "softmax"
    epsilon: float = 0.0  # is added to the sum that divides the chosen experts' weights
    selection_bias: bool = False  # the model may have one, as `use_expert_bias` says
    biases: bool = False  # in the router and in every expert
    interleaved: bool = False  # in a folder, the rows of the gate and up matrices alternate
    shared_gate: bool = False  # each token weighs the shared expert


def read_mixture(
    settings: ModelSettings,
    weights: ModelWeights,
    variant: MixtureVariant,
    layer: str,
    width: int,
    activation: Activation,
) -> Mixture:
    """The experts, their router, and the shared expert if the settings give it a size."""
    name, count = f"{layer}ffn_", settings.count("expert_count")
    settings.ignore("num_experts", "num_local_experts", "feed_forward_length")
    routing = _routing(settings, weights, variant, layer, count)
    router = _exact(weights, f"{name}gate_inp", count, width, variant.biases)
    # Some architectures of GGUF have no key for this size.
    stored = weights.stored(f"{name}down_exps.weight").columns if settings.from_gguf else None
    inner = settings.count("expert_feed_forward_length", stored)
    interleaved = variant.interleaved and not settings.from_gguf
    _split(weights, f"{name}{{}}_exps", (count, 2 * inner, width), interleaved)
    gate, up, down = (
        weights.experts(f"{name}{part}_exps", count, *shape, variant.biases)
        for part, shape in _shapes(inner, width).items()
    )
    experts = Experts(gate, up, down, activation, routing)
    if not (inner := settings.count("expert_shared_feed_forward_length", 0, least=0)):
        return Mixture(router, experts)
    _split(weights, f"{name}{{}}_shexp", (2 * inner, width), interleaved=False)
    gate, up, down = (
        weights.linear(f"{name}{part}_shexp", *shape)
        for part, shape in _shapes(inner, width).items()
    )
    share = _exact(weights, f"{name}gate_inp_shexp", 1, width) if variant.shared_gate else None
    return Mixture(router, experts, Mlp(gate, up, down, activation, share))


def _routing(
    settings: ModelSettings, weights: ModelWeights, variant: MixtureVariant, layer: str, count: int
) -> Routing:
    if (active := settings.count("expert_used_count")) > count:
        raise settings.bad("expert_used_count", f"at most the number of experts, {count}")
    settings.expect({"expert_gating_func": GATING_FUNCTIONS[variant.scores]})
    settings.ignore("expert_gating_func", "expert_group_used_count")
    if settings.count("expert_group_count", 1, least=0) > 1:
        raise settings.unsupported("expert_group_count")
    has_bias = variant.selection_bias and (settings.from_gguf or settings.flag("use_expert_bias"))
    return Routing(
        active,
        variant.scores,
        settings.flag("expert_weights_norm", True),
        variant.epsilon,
        weights.bias(f"{layer}exp_probs_b", count, has_bias),
        settings.optional("expert_weights_scale") or 1.0,
    )


def _shapes(inner: int, width: int) -> dict[str, tuple[int, int]]:
    return {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}


def _split(weights: ModelWeights, stem: str, shape: tuple[int, ...], interleaved: bool) -> None:
    """Take the gate and up matrices apart, if the file stores them as one."""
    inner = shape[-2] // 2
    gate = slice(0, None, 2) if interleaved else slice(inner)
    up = slice(1, None, 2) if interleaved else slice(inner, None)
    weights.split(stem.format("gate_up"), shape, {stem.format("gate"): gate, stem.format("up"): up})


def _exact(weights: ModelWeights, stem: str, rows: int, width: int, bias: bool = False) -> Linear:
    """A linear layer that `precision` leaves alone, since it decides which experts run."""
    weight = weights.take(f"{stem}.weight", rows, width).converted("F32")
    return Linear(weight, weights.bias(stem, rows, bias), origin=weights.origin(stem, rows))
