"""A folder's tensors in GGUF's layout, where that differs from transformers'."""

import logging
import re

import numpy as np

from dunnock.errors import ModelLoaderError
from dunnock.export.hyperparameters import Ropes, inserted
from dunnock.formats.checkpoint import Checkpoint
from dunnock.formats.tensor import Tensor
from dunnock.models.blocks import DeltaNet, Layer, Mamba, Mlp
from dunnock.models.draft_heads import qwen35
from dunnock.models.families.qwen35 import head_orders
from dunnock.models.loading.reader import Reader, paired_rows
from dunnock.models.loading.rope import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS
from dunnock.models.network import Network
from dunnock.models.ops import DeltaRule

Tensors = dict[str, Tensor]


def gguf_tensors(network: Network, reader: Reader, ropes: Ropes) -> Tensors:
    variant, tensors = reader.variant, _rope_divisors(ropes) | reader.weights.taken
    for name, tensor in tensors.items():
        if variant.norm_offset and re.search(r"(?<!ssm)_norm\.weight$", name):
            tensors[name] = Tensor.of(name, tensor.floats() + np.float32(variant.norm_offset))
        elif variant.rope and variant.rope.paired_rows and re.search(r"\.attn_[qk]\.", name):
            size = reader.settings.resolved["attention.key_length"]
            tensors[name] = _reordered(tensor, paired_rows(tensor.shape[0], size))
        elif name == "position_embd.weight" and network.padding is not None:
            tensors[name] = tensor.picked(np.arange(network.padding + 1, tensor.rows))
    for index, layer in enumerate(network.parts(Layer)):
        name, mixer, mlp = f"blk.{index}.", layer.mixer.block, layer.mlp.block
        if isinstance(mixer, DeltaNet):
            _tile_delta_net(tensors, name, mixer.rule)
        if isinstance(mixer, Mamba):  # GGUF has these as columns, and no logarithms of the rates
            for part, values in {"ssm_a": mixer.space.rates, "ssm_d": mixer.space.skips}.items():
                tensors[name + part] = Tensor.of(name + part, values[:, None])
        if network.family.startswith("granite") and isinstance(mlp, Mlp) and mlp.gate:
            # Granite 4 fuses these two matrices, and GGUF keeps them apart.
            gate = {f"{name}ffn_gate.weight": mlp.gate.weight}
            first = "ssm_in" if isinstance(mixer, Mamba) else "attn_q"
            tensors = inserted(tensors, gate, before=f"{name}{first}.weight")
            tensors[f"{name}ffn_up.weight"] = mlp.up.weight
    return tensors


def draft_head_tensors(checkpoint: Checkpoint, network: Network, depth: int) -> Tensors:
    """Those of Qwen3.5's head, if the folder has it. GGUF counts it as one more layer."""
    if (opened := qwen35.open_head(checkpoint, "f32")) is None:
        return {}
    reader, index = opened
    try:
        qwen35.read(reader, index, network)
    except ModelLoaderError as error:
        logging.getLogger(__name__).warning("The draft head is left out: %s", error)
        return {}
    offset = np.float32(reader.variant.norm_offset)
    return {
        name.replace(f"blk.{index}.", f"blk.{depth}."): (
            Tensor.of(name, tensor.floats() + offset) if name.endswith("norm.weight") else tensor
        )
        for name, tensor in reader.weights.taken.items()
    }


def _rope_divisors(ropes: Ropes) -> Tensors:
    divisors = {}
    for rope in ropes.values():
        if rope.long_rope:
            divisors = {LONG_DIVISORS: rope.long_rope.long, SHORT_DIVISORS: rope.long_rope.short}
        elif rope.divisors:
            divisors = {DIVISORS: rope.divisors}
    return {name: Tensor.of(name, np.array(each, np.float32)) for name, each in divisors.items()}


def _tile_delta_net(tensors: Tensors, layer: str, rule: DeltaRule) -> None:
    """In a folder, value heads that share a key head are adjacent. GGUF interleaves them."""
    heads = np.arange(rule.count).reshape(rule.key_count, -1).T.ravel()
    values, mixed = head_orders(rule, heads)
    orders = dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"), heads)
    orders |= {"attn_qkv.weight": mixed, "ssm_conv1d.weight": mixed, "attn_gate.weight": values}
    tensors[f"{layer}ssm_a"] = Tensor.of(f"{layer}ssm_a", rule.rates)  # not their logarithms
    for name, order in orders.items():
        tensors[layer + name] = _reordered(tensors[layer + name], order)
    tensors[f"{layer}ssm_out.weight"] = tensors[f"{layer}ssm_out.weight"].picked_columns(values)


def _reordered(tensor: Tensor, order: np.ndarray) -> Tensor:
    """The rows of a matrix, or the values of a vector, in this order."""
    if len(tensor.shape) == 1:
        return Tensor.of(tensor.name, tensor.floats()[order])
    return tensor.picked(order)
