"""Which type each tensor gets. A mix has llama-quantize's types, and so its size."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from dunnock.formats import quants
from dunnock.formats.tensor import Tensor
from dunnock.models.network import Network
from dunnock.models.ops import Experts, Heads

# Each type that can be written, with llama.cpp's number for a file that is mostly of it. These go
# to every matrix, and are rounded by a fixed rule, unless there is calibration.
UNIFORM_TYPES = {
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q8_0": 7,
    "Q5_1": 9,
    "Q5_0": 8,
    "Q4_1": 3,
    "Q4_0": 2,
    "Q2_0": 41,
    "Q1_0": 40,
    "MXFP4_MOE": 38,  # MXFP4 for experts, and Q8_0 for other matrices
}
MIXES = {
    "Q6_K": 18,
    "Q5_K_M": 17,
    "Q5_K_S": 16,
    "Q4_K_M": 15,
    "Q4_K_S": 14,
    "IQ4_NL": 25,
    "IQ4_XS": 30,
    "Q3_K_L": 13,
    "Q3_K_M": 12,
    "Q3_K_S": 11,
    "Q2_K": 10,
    "Q2_K_S": 21,
}
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}

EXPERTS = "_exps.weight"
# These are too small or too delicate to quantize, so they stay float32, as all vectors do.
_UNQUANTIZED = re.compile(
    r"(position_embd|token_types|cls|dense_[23]|blk\.\d+\.(ssm_conv1d|shortconv\.conv))\."
    r"|blk\.\d+\.(ffn_gate_inp|ssm_[ad]$|\w+\.bias)"
)
_VALUES = re.compile(r"blk\.(\d+)\.attn_(v|qkv)\.weight")
_DOWN = re.compile(r"blk\.(\d+)\.ffn_down")
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
# For rows that are whole blocks of 32, and not of 256.
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}


def main_kind(mix: str) -> str:
    """The type of most of a mix's matrices."""
    return re.sub(r"(?<=_K)_[SML]$", "", mix)


def choose_kinds(tensors: Mapping[str, Tensor], wanted: str) -> dict[str, str]:
    """Each tensor's type, in one of `UNIFORM_TYPES`."""
    choices = {name: [_uniform_kind(name, wanted), "Q4_0", t.kind] for name, t in tensors.items()}
    return _first_that_fit(tensors, choices, wanted)


def choose_mix(
    tensors: Mapping[str, Tensor], network: Network, mix: str, *, pure: bool, calibrated: bool
) -> dict[str, str]:
    """Each tensor's type. If `pure`, none gets more bits than the others."""
    heads, experts = network.parts(Heads), network.parts(Experts)
    layers = {int(name.split(".")[1]) for name in tensors if re.match(r"blk\.\d+\.", name)}
    rules = _Rules(
        mix,
        calibrated,
        depth=max(layers) + 1,
        value_layers=sorted(int(found[1]) for found in map(_VALUES.match, tensors) if found),
        group=heads[0].count // heads[0].kv_count if heads else 1,
        has_eight_experts=any(each.count == 8 for each in experts),
        is_tied="output.weight" not in tensors,
    )
    choices = {}
    for name, tensor in tensors.items():
        kind = (None if pure else rules.promoted(name)) or main_kind(mix)
        choices[name] = [kind, _FALLBACKS.get(kind, kind), "F16"]
        if name == "per_layer_model_proj.weight":
            choices[name] = [tensor.kind if tensor.kind in ("F16", "BF16") else "F32"]
    return _first_that_fit(tensors, choices, mix)


@dataclass(frozen=True)
class _Rules:
    """Each method gives the type of a matrix that gets more bits than most, or else None."""

    mix: str
    calibrated: bool
    depth: int
    value_layers: list[int]
    group: int  # query heads for each KV head
    has_eight_experts: bool  # as in Mixtral, where attention is a small part of the file
    is_tied: bool

    def promoted(self, name: str) -> str | None:
        if self.mix == "Q8_0":
            return None
        if name == "output.weight" or (self.is_tied and name in _EMBEDDINGS):
            return "Q6_K"
        if self.has_eight_experts and (_VALUES.match(name) or name.endswith(".attn_k.weight")):
            return "Q8_0"
        if found := _VALUES.match(name):
            return self._values(self.value_layers.index(int(found[1])))
        if found := _DOWN.match(name):
            return self._down(int(found[1]))
        return self._attention_output() if name.endswith(".attn_output.weight") else None

    def _values(self, index: int) -> str | None:
        is_shared, is_favoured = self.group >= 4, _is_favoured(index, len(self.value_layers))
        return {
            "Q2_K": "Q4_K" if is_shared else "Q3_K",
            "Q2_K_S": "Q4_K" if is_shared else None,
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if is_shared else None),
            "Q4_K_S": "Q5_K" if index < 4 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if is_favoured else None),
        }.get(self.mix)

    def _down(self, layer: int) -> str | None:
        kinds = {"Q2_K": "Q3_K", "Q3_K_L": "Q5_K"}
        kinds["Q3_K_M"] = "Q5_K" if layer < self.depth // 16 else "Q4_K"
        if _is_favoured(layer, self.depth):
            kinds |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
        if layer < self.depth // 8:
            kinds |= {"Q2_K_S": "Q4_K", "Q4_K_S": "Q5_K"}
            if self.calibrated:
                kinds |= {"Q4_0": "Q4_1", "Q5_0": "Q5_1"}
            else:
                kinds |= {"IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
        return kinds.get(self.mix)

    def _attention_output(self) -> str | None:
        if not self.has_eight_experts:
            return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.mix)
        mixes = "Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_K_M"
        return "Q5_K" if self.mix in mixes else None


def _is_favoured(index: int, count: int) -> bool:
    """The first and last eighths of the layers are, and every third layer between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _uniform_kind(name: str, wanted: str) -> str:
    if wanted != "MXFP4_MOE":
        return wanted
    return "MXFP4" if name.endswith(EXPERTS) else "Q8_0"


def _first_that_fit(
    tensors: Mapping[str, Tensor], preferred: Mapping[str, list[str]], wanted: str
) -> dict[str, str]:
    """A matrix whose rows are not whole blocks of its first type gets the next best."""
    kinds, odd = {}, []
    for name, tensor in tensors.items():
        is_exact = _UNQUANTIZED.match(name) or len(tensor.shape) == 1
        choices = ["F32"] if is_exact else preferred[name]
        if tensor.kind not in quants.DECODABLE:  # the network does not run it
            choices = [tensor.kind]
        kinds[name] = next(k for k in choices if tensor.columns % quants.block_size(k)[0] == 0)
        if kinds[name] != choices[0]:
            odd.append((kinds[name], choices[0]))
    if odd:
        firsts = " or ".join(sorted({first for _, first in odd}))
        logging.getLogger(__name__).warning(
            "%d matrices have rows that are no multiple of %d, and are written as %s instead of %s",
            len(odd),
            max(quants.block_size(first)[0] for _, first in odd),
            " or ".join(sorted({kind for kind, _ in odd})),
            wanted if wanted in MIXES or wanted == "MXFP4_MOE" else firsts,
        )
    return kinds
