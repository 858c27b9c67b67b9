"""What the folders of several kinds of tower have in common."""

from collections.abc import Mapping

from dunnock.formats.tensor import Tensor
from dunnock.models.loading.values import Values
from dunnock.models.vision.reader import FILTERS, Keys, Tensors

_SIZES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "patch_size": "patch_size",
    "image_size": "image_size",
}


def in_blocks(layers: str, /, **names: str) -> dict[str, str]:
    """Patterns for each layer of the list that a folder calls `layers`."""
    return {rf"{layers}\.(\d+)\.{own}": rf"v.blk.\1.{name}" for name, own in names.items()}


SIGLIP_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "head": "",  # it pools for contrastive training
    **in_blocks(
        "encoder.layers",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
        ln1="layer_norm1",
        ln2="layer_norm2",
        ffn_up="mlp.fc1",
        ffn_down="mlp.fc2",
    ),
}


def sizes(vision: Values, defaults: tuple[int, ...], names: Mapping[str, str] = {}) -> Keys:
    """`defaults` are transformers' for each of `_SIZES`, since configs leave those out."""
    pairs = zip({**_SIZES, **names}.items(), defaults, strict=True)
    keys: Keys = {key: vision.count(own, default, least=0) for (key, own), default in pairs}
    epsilon = vision.number("layer_norm_eps", vision.number("rms_norm_eps", 1e-6))
    activation = vision.get("hidden_act", vision.get("hidden_activation", "gelu_pytorch_tanh"))
    return keys | {"attention.layer_norm_epsilon": epsilon, "hidden_activation": activation}


def pixels(processor: Values, *, normalizes: bool = True) -> Keys:
    """How pixels are resized and scaled."""
    processor.refuse_unread(("do_resize", "do_rescale"), do_resize=True, do_rescale=True)
    if round(255 * processor.number("rescale_factor", 1 / 255), 4) != 1:
        raise processor.unsupported("rescale_factor")
    keys: Keys = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    for key in keys if processor.flag("do_normalize", normalizes) else ():
        value = processor.get(key, 0.5 if normalizes else keys[key])
        values = value if isinstance(value, list) else [value] * 3
        keys[key] = [float(each) if type(each) is int else each for each in values]
    if "resample" in processor:
        names = {number: name for name, number in FILTERS.items()}
        keys["image_resize_algo"] = names.get(processor.count("resample", least=0), "unknown")
    return keys


def table(values: Values, key: str) -> Values:
    return Values(f"{values.where}: {key}", values.table(key))


def theta(vision: Values, default: float) -> Keys:
    return {"rope.freq_base": table(vision, "rope_parameters").number("rope_theta", default)}


def channels_first(tensors: Tensors, name: str, patch: int) -> None:
    """Put a patch's values in GGUF's order, where the folder has each pixel's channels together."""
    if name in tensors and tensors[name].columns == 3 * patch**2:
        *rows, _ = tensors[name].shape
        values = tensors[name].floats().reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
        tensors[name] = Tensor.of(name, values if rows else values.ravel())
