"""Gemma 4: the picture is scaled to fill a budget of tokens. The 12B model has no layers."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dunnock.formats.pictures import Size
from dunnock.formats.tensor import Floats, Tensor
from dunnock.models.blocks import Attention, Branch, Layer, Mlp
from dunnock.models.loading.values import Values
from dunnock.models.loading.weights import picked
from dunnock.models.ops import Linear, Norm
from dunnock.models.vision import folders
from dunnock.models.vision.reader import Keys, Tensors, TowerKind, TowerReader
from dunnock.models.vision.tower import MAX_PATCHES, Bounds, Encoder, Patches, Projector, Tower
from dunnock.text.chat.image_prompt import Markup, View

_CAUSAL_WIDTHS = (1536, 2560)  # of E2B and E4B. llama.cpp tells them so, as GGUF has no key for it
_POSITIONS, _PATCHES = "v.position_embd.weight", "v.patch_embd.weight"


def _tiling(step: int, size: Size, most: int) -> list[str | View]:
    factor = math.sqrt(most * step**2 / math.prod(size))
    columns, rows = (math.floor(factor * side / step) for side in size)
    if not rows:
        columns, rows = min(max(size.width // size.height, 1), most), 1
    elif not columns:
        columns, rows = 1, min(max(size.height // size.width, 1), most)
    return ["<|image>", View.whole(Size(columns * step, rows * step)), "<image|>"]


def _tower(reader: TowerReader, encoder: Encoder, patch: int, merge: int, **own: Any) -> Tower:
    settings, width = reader.settings, reader.width
    length = reader.stored(_POSITIONS).rows // 2
    table = reader.take(_POSITIONS, 2, length, width)
    most = reader.bounded("image_max_tokens", min(length // merge, MAX_PATCHES // merge**2), 280)
    across, down = (each.picked(np.arange(most * merge)).floats() for each in table.unstacked())
    linear = reader.linear("mm.input_projection", reader.output_width, width)
    return reader.tower(
        [(encoder, Projector(Norm(np.ones(width, np.float32), reader.epsilon), linear))],
        "bicubic",
        markup=Markup("<|image|>", "<|image|>", "<|image|>"),
        tiling=partial(_tiling, patch * merge),
        most_tokens=most,
        low_tokens=70,
        patch=patch,
        merge=merge,
        positions=lambda rows, columns: down[:rows, None] + across[:columns],
        is_block=settings.flag("is_bidirectional", reader.output_width not in _CAUSAL_WIDTHS),
        filler=settings.count("padding_token_id", 0, least=0),
        **own,
    )


def _encoder(reader: TowerReader) -> Encoder:
    width, size = reader.width, reader.stored("v.blk.0.attn_q_norm.weight").columns
    heads = replace(reader.heads(size), scale=1.0, rope=reader.axial_rope(size, 100.0, (2, 1)))
    kv_count = reader.stored("v.blk.0.attn_k.weight").rows // heads.size
    if not kv_count or heads.count % kv_count:
        raise reader.settings.bad("attention.head_count", f"a multiple of {kv_count}")
    # Each axis rotates its own half of a head. `Rope` wants the first value of every pair first.
    order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel()
    clipped: dict[Linear, tuple[Bounds, Bounds]] = {}

    def linear(stem: str, outputs: int, inputs: int, *, rotates: bool = False) -> Linear:
        found = reader.linear(stem, outputs, inputs)
        if rotates:
            found = picked(found, np.arange(outputs).reshape(-1, size)[:, order].ravel())
        if f"{stem}.input_min" in reader.tensors:
            names = (
                f"{stem}.{side}_{end}" for side in ("input", "output") for end in ("min", "max")
            )
            a, b, c, d = (float(reader.array(name, 1)[0]) for name in names)
            clipped[found] = (a, b), (c, d)
        return found

    def layer(name: str) -> Layer:
        norms = [reader.norm(f"{name}attn_{part}_norm", size) for part in "qk"]
        first, second = (replace(norm, weight=norm.weight[order]) for norm in norms)
        plain = Norm(np.ones(size, np.float32), reader.epsilon)
        attention = Attention(
            linear(f"{name}attn_q", heads.count * size, width, rotates=True),
            linear(f"{name}attn_k", kv_count * size, width, rotates=True),
            linear(f"{name}attn_v", kv_count * size, width),
            linear(f"{name}attn_out", width, heads.count * size),
            replace(heads, kv_count=kv_count, query_norm=first, key_norm=second, value_norm=plain),
        )
        inner = reader.stored(f"{name}ffn_up.weight").rows
        mlp = Mlp(
            linear(f"{name}ffn_gate", inner, width),
            linear(f"{name}ffn_up", inner, width),
            linear(f"{name}ffn_down", width, inner),
            reader.activation("hidden_activation", "gelu_tanh"),
        )
        return Layer(
            Branch(reader.norm(f"{name}ln1"), attention, reader.norm(f"{name}attn_post_norm")),
            Branch(reader.norm(f"{name}ln2"), mlp, reader.norm(f"{name}ffn_post_norm")),
        )

    layers = tuple(layer(f"v.blk.{index}.") for index in range(reader.depth))
    return Encoder(reader.patches(), layers, clipped=clipped)


def _build(reader: TowerReader) -> Tower:
    bias, scale = np.zeros(reader.width, np.float32), np.ones(reader.width, np.float32)
    if "v.std_bias" in reader.tensors:
        bias, scale = (reader.array(f"v.std_{part}", reader.width) for part in ("bias", "scale"))

    def merged(patches: Floats) -> Floats:
        return np.asarray((patches.mean(axis=1) * patches.shape[2] ** 0.5 - bias) * scale)

    merge = reader.bounded("projector.scale_factor", 16, 3)
    tower = _tower(reader, _encoder(reader), reader.patch, merge, merged=merged)
    half = tower.deviation * np.float32(
        0.5
    )  # the model itself takes pixels on to the range from -1 to 1
    return replace(tower, mean=tower.mean + half, deviation=half)


def _build_unified(reader: TowerReader) -> Tower:
    patch = reader.patch * reader.bounded("projector.scale_factor", 16, 3)
    sizes = enumerate((3 * patch**2, reader.width, reader.width), 1)
    first, second, third = (reader.norm(f"v.patch_norm.{i}", size, 1e-5) for i, size in sizes)
    patches = Patches(reader.linear("v.patch_embd", reader.width, 3 * patch**2), (first, second))
    return _tower(reader, Encoder(patches, (), third), patch, 1)


def _translate(config: Values, vision: Values, processor: Values) -> Keys:
    is_unified, text = (
        config.get("model_type") == "gemma4_unified",
        folders.table(config, "text_config"),
    )
    if is_unified:
        keys = folders.sizes(vision, (3840, 0, 0, 0, 16, 224), {"embedding_length": "mm_embed_dim"})
    else:
        keys = folders.sizes(vision, (768, 3072, 16, 12, 16, 224)) | folders.theta(vision, 100.0)
    both_ways = text.get("use_bidirectional_attention", "vision" if is_unified else None)
    own = {
        "projector.scale_factor": vision.count("pooling_kernel_size", 3),
        "image_max_tokens": processor.count("max_soft_tokens", 280),
        "is_bidirectional": both_ways == "vision",
        "padding_token_id": text.count("pad_token_id", 0, least=0),
    }
    return keys | own | folders.pixels(processor, normalizes=False)


def _rearrange(tensors: Tensors, keys: Keys) -> None:
    folders.channels_first(tensors, _PATCHES, keys["patch_size"])


def _rearrange_unified(tensors: Tensors, keys: Keys) -> None:
    for name in (_PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        folders.channels_first(tensors, name, keys["patch_size"] * keys["projector.scale_factor"])
    if _PATCHES in tensors and _POSITIONS in tensors:
        kernels, table = tensors[_PATCHES].floats(), np.atleast_2d(tensors[_POSITIONS].floats())
        tensors[_PATCHES] = Tensor.of(_PATCHES, kernels.reshape(len(kernels), -1))
        tensors[_POSITIONS] = Tensor.of(_POSITIONS, table.swapaxes(0, 1))


_LINEARS = {f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")}
_LINEARS |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_PROJECTION = {r"(multimodal_embedder\.)?embedding_projection": "mm.input_projection"}
_NAMES = {
    "patch_embedder.input_proj": "v.patch_embd",
    "patch_embedder.position_embedding_table": _POSITIONS,
    "std_(bias|scale)": r"v.std_\1",
    **folders.in_blocks(
        "encoder.layers",
        **{name: rf"{own}(?:\.linear)?" for name, own in _LINEARS.items()},
        attn_q_norm="self_attn.q_norm",
        attn_k_norm="self_attn.k_norm",
        ln1="input_layernorm",
        attn_post_norm="post_attention_layernorm",
        ln2="pre_feedforward_layernorm",
        ffn_post_norm="post_feedforward_layernorm",
    ),
}
_UNIFIED_NAMES = {
    "patch_ln([12])": r"v.patch_norm.\1",
    "pos_norm": "v.patch_norm.3",
    "patch_dense": "v.patch_embd",
    "pos_embedding": _POSITIONS,
}
GEMMA4 = TowerKind(
    "gemma4v", ("gemma4",), ("gemma4",), _build, _translate, _NAMES | _PROJECTION, _rearrange
)
GEMMA4_UNIFIED = TowerKind(
    "gemma4uv",
    ("gemma4_unified",),
    ("gemma4",),
    _build_unified,
    _translate,
    _UNIFIED_NAMES | _PROJECTION,
    _rearrange_unified,
)
