"""Ollama's builds keep the tower in the model's own GGUF. This puts it in an mmproj file's form."""

import re

import numpy as np

from dunnock.errors import UnsupportedModel
from dunnock.formats.checkpoint import GgufCheckpoint
from dunnock.formats.tensor import Tensor
from dunnock.models.loading.values import Values
from dunnock.models.vision.gemma3 import GEMMA3, scale_factor
from dunnock.models.vision.gemma4 import GEMMA4
from dunnock.models.vision.qwen3vl import QWEN3_VL, tap_flags
from dunnock.models.vision.reader import Keys, Tensors, TowerSource

_NAMES = {
    "patch_embedding": "patch_embd",
    "patch_embed": "patch_embd",
    "position_embedding": "position_embd",
    "pos_embed": "position_embd",
    "post_layernorm": "post_ln",
    "attn_output": "attn_out",
    "(?:layer_)?norm([12])": r"ln\1",
    r"mlp\.(?:linear_)?fc1": "ffn_up",
    r"mlp\.(?:linear_)?fc2": "ffn_down",
    r"mm_(input_projection|soft_emb_norm)": r"\1",
    r"merger\.norm": "post_ln",
    r"v\.merger\.linear_fc1": "mm.0",
    r"v\.merger\.linear_fc2": "mm.2",
    r"v\.deepstack_merger": "tap",
}
_IN_TOWER = re.compile(r"v\.(?!clamp_data)|mm\.(?!a\.)")  # clamp_data repeats other tensors


def tower_within(checkpoint: GgufCheckpoint) -> TowerSource:
    family, name = str(checkpoint.metadata.get("general.architecture")), checkpoint.name
    if not (kind := next((k for k in (GEMMA3, GEMMA4, QWEN3_VL) if family in k.families), None)):
        raise UnsupportedModel(f"the vision tower of {family} is not supported")
    model = _within(dict(checkpoint.metadata), f"{family}.")
    settings, own = Values(name, model, f"{family}."), _within(model, "vision.")
    vision = Values(name, own, f"{family}.vision.")
    mean, deviation = (0.0, 1.0) if kind is GEMMA4 else (0.5, 0.5)
    keys: Keys = {"image_mean": [mean] * 3, "image_std": [deviation] * 3}
    keys |= {key: value for key, value in own.items() if _is_given(value)}
    keys["projection_dim"] = settings.count("embedding_length")
    tensors = {_usual(n): tensor for n, tensor in checkpoint.tensors.items() if _IN_TOWER.match(n)}
    if kind is GEMMA3:
        patches = vision.count("image_size") // vision.count("patch_size")
        keys |= scale_factor(patches, settings.count("mm.tokens_per_image", 256))
    elif kind is QWEN3_VL:
        keys = _as_qwens(keys, vision, tensors)
    return TowerSource(name, kind.name, keys, tensors)


def _as_qwens(keys: Keys, vision: Values, tensors: Tensors) -> Keys:
    """The tensors are as a folder has them, except that a GGUF's have at most four axes."""
    for old, new in (("shortest_edge", "image_min_pixels"), ("longest_edge", "image_max_pixels")):
        keys |= {new: keys.pop(old)} if old in keys else {}
    keys |= tap_flags(vision, [], vision.count("block_count"))
    kernels = tensors.get(name := "v.patch_embd.weight")
    if kernels and len(kernels.shape) == 4 and kernels.nbytes and not kernels.shape[0] % 3:
        tensors[name] = Tensor.of(name, kernels.floats().reshape(-1, 3, *kernels.shape[1:]))
    QWEN3_VL.rearrange(tensors, keys)
    return keys


def _is_given(value: object) -> bool:
    """Ollama writes 0, or an empty list, for a setting that the model's config lacked."""
    return bool(value.size if isinstance(value, np.ndarray) else value)


def _within(keys: Keys, prefix: str) -> Keys:
    return {key.removeprefix(prefix): keys[key] for key in keys if key.startswith(prefix)}


def _usual(name: str) -> str:
    for old, new in _NAMES.items():
        name = re.sub(rf"\b{old}\b", new, name)
    return name
