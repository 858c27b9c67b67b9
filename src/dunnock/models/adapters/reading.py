"""What an adapter's settings and tensors say, before it meets a base model."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.adapters import PEFT_CONFIG, AdapterFiles
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.loading.values import Values
from dunnock.models.ops import MOST_RANK

HOW_TO_MERGE = "Merge it into its base with PEFT's merge_and_unload(), and load the result"

# The endings of a module's tensors, with what each one is. `weight` and `bias` replace the base's.
_PEFT_PARTS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "added_bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
_GGUF_PARTS = {"weight.lora_a": "a", "weight.lora_b": "b"}
# Each of these makes an adapter something other than low-rank updates of the base as it is.
_VARIANTS = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA)",
    "invocation_string": "an activated LoRA (aLoRA)",
    "target_parameters": "an adapter on experts or other bare parameters",
    "trainable_token_indices": "an adapter that retrains embeddings",
    "layer_replication": "an adapter that repeats layers",
    "use_qalora": "a QA-LoRA",
    "use_bdlora": "a block-diagonal LoRA",
    **dict.fromkeys(
        (f"{name}_config" for name in ("arrow", "astra", "kasa", "monteclora")), "a variant of LoRA"
    ),
}
# Other ways to start an adapter, such as PiSSA's, also subtract it from the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_EXPERTS = re.compile(r"\.experts\.|_exps\.")
_EMBEDDINGS = re.compile(r"lora_embedding_[AB]|^token_embd\.")


@dataclass(eq=False)
class Module:
    """What an adapter has for one of the base's modules, which it calls `name`."""

    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by what each one is
    scale: float = 1.0  # of `b @ a`

    @property
    def first(self) -> Tensor:
        """The tensor that messages name."""
        return self.tensors[min(self.tensors)]


def read_modules(adapter: AdapterFiles) -> list[Module]:
    """Refuses what no base could run."""
    where = adapter.name if adapter.is_gguf else f"{adapter.name}: {PEFT_CONFIG}"
    settings = Values(where, adapter.settings)
    _refuse_variants(adapter, settings)
    grouped: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in adapter.tensors.values():
        name, part = _module_and_part(adapter, tensor)
        if grouped[name].setdefault(part, tensor) is not tensor:
            raise BadModel(f"{adapter.name} repeats tensor {tensor.name!r} under another name")
    modules = [Module(name, tensors) for name, tensors in grouped.items()]
    for module in modules:
        if not adapter.is_gguf:
            _refuse_saved(adapter, settings, module)
        if module.tensors.keys() - {"weight", "bias"}:
            rank = _rank(adapter, module)
            find_scale = _gguf_scale if adapter.is_gguf else _peft_scale
            module.scale = find_scale(settings, module, rank)
    if not any("a" in module.tensors for module in modules):
        raise BadModel(f"{adapter.name} holds no LoRA matrices")
    return modules


def finite_floats(adapter: AdapterFiles, tensor: Tensor) -> Floats:
    if not np.isfinite(values := tensor.floats()).all():
        raise BadModel(f"{adapter.name}: tensor {tensor.name!r} has values that are not finite")
    return values


def _refuse_variants(adapter: AdapterFiles, settings: Values) -> None:
    if adapter.is_gguf:
        settings.choice("adapter.type", ["lora"])
        if (key := "adapter.alora.invocation_tokens") in settings:
            raise settings.unsupported(key, ": it makes an activated LoRA (aLoRA)")
        return
    settings.choice("peft_type", ["LORA"], "LORA")
    for key, kind in _VARIANTS.items():
        if settings.get(key):
            advice = "" if "aLoRA" in kind else f". {HOW_TO_MERGE}"  # that kind cannot be merged
            raise settings.unsupported(key, f": it makes {kind}{advice}")
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise settings.unsupported(
            "init_lora_weights",
            ": such an adapter belongs to changed base weights. Save it as a plain LoRA, with "
            "save_pretrained's path_initial_model_for_weight_conversion",
        )


def _module_and_part(adapter: AdapterFiles, tensor: Tensor) -> tuple[str, str]:
    where = f"{adapter.name}: tensor {tensor.name!r}"
    for pattern, place in ((_EXPERTS, "experts"), (_EMBEDDINGS, "embeddings")):
        if pattern.search(tensor.name):
            raise UnsupportedModel(
                f"{where} adapts {place}, which is not supported. {HOW_TO_MERGE}"
            )
    if tensor.kind not in quants.DECODABLE:
        raise UnsupportedModel(f"{where} has type {tensor.kind}, which is not supported")
    name = tensor.name.removeprefix("base_model.model.")
    for ending, part in (_GGUF_PARTS if adapter.is_gguf else _PEFT_PARTS).items():
        module = name.removesuffix(f".{ending}")
        if module != name and ".lora_" not in module:
            return module, part
    raise UnsupportedModel(f"{where} is no part of a LoRA that dunnock knows. {HOW_TO_MERGE}")


def _refuse_saved(adapter: AdapterFiles, settings: Values, module: Module) -> None:
    saved = settings.get("modules_to_save", [])
    if not isinstance(saved, list):
        raise settings.bad("modules_to_save", "a list of names")
    if any(f".{name}." in f".{module.name}." for name in saved):
        raise UnsupportedModel(
            f"{adapter.name} replaces the whole tensor {module.first.name!r} through "
            f"modules_to_save, which is not supported. {HOW_TO_MERGE}"
        )


def _rank(adapter: AdapterFiles, module: Module) -> int:
    a, b = module.tensors.get("a"), module.tensors.get("b")
    if a is None or b is None:
        missing = "A" if a is None else "B"
        raise BadModel(f"{adapter.name} has tensor {module.first.name!r}, but no {missing} for it")
    if len(a.shape) > 2 or len(b.shape) > 2:
        raise UnsupportedModel(
            f"{adapter.name}: tensor {a.name!r} adapts a convolution, which is not supported. "
            + HOW_TO_MERGE
        )
    if not 1 <= a.rows == b.columns <= MOST_RANK:
        raise BadModel(
            f"{adapter.name}: tensor {a.name!r} has shape {list(a.shape)} and its B has "
            f"{list(b.shape)}, but they must share a rank from 1 to {MOST_RANK}"
        )
    return a.rows


def _gguf_scale(settings: Values, module: Module, rank: int) -> float:
    """As in llama.cpp, an alpha of 0 means no scaling."""
    alpha = settings.get("adapter.lora.alpha", 0)
    return _alpha(settings, "adapter.lora.alpha", alpha) / rank or 1.0


def _peft_scale(settings: Values, module: Module, rank: int) -> float:
    key, declared = _setting_for(module, settings, "rank_pattern", "r")
    if declared != rank:
        raise settings.bad(key, f"{rank} for tensor {module.first.name!r}, which has that rank")
    if settings.flag("use_dora") != ("magnitude" in module.tensors):
        raise settings.bad("use_dora", f"true if and only if {module.name!r} has a magnitude")
    alpha = _alpha(settings, *_setting_for(module, settings, "alpha_pattern", "lora_alpha"))
    return alpha / (math.sqrt(rank) if settings.flag("use_rslora") else rank)


def _setting_for(module: Module, settings: Values, patterns: str, usual: str) -> tuple[str, object]:
    """The key that decides, and its value. As in PEFT, the first pattern that matches wins."""
    table: Mapping[str, object] = settings.table(patterns)
    for pattern, value in table.items():
        try:
            if re.match(rf"(.*\.)?({pattern})$", module.name):
                return patterns, value
        except re.error:
            raise settings.bad(patterns, "keyed by regular expressions") from None
    return usual, settings.get(usual, 8)


def _alpha(settings: Values, key: str, alpha: object) -> float:
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
        raise settings.bad(key, "made of finite numbers")
    return alpha
