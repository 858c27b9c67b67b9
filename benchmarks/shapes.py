"""Write a GGUF with a published model's shape and random weights, for timing only.

    python benchmarks/shapes.py qwen35 qwen35-f16.gguf
    llama-quantize qwen35-f16.gguf qwen35-Q4_K_M.gguf Q4_K_M
    python benchmarks/shapes.py qwen35-35b large.gguf --type IQ3_XXS
    python benchmarks/shapes.py qwen35 qwen35.gguf --type Q8_0 --tower --mtp

The types in `MIXES` are written straight as random blocks, which needs no larger file first.
Speed depends on shapes and types, and on how evenly tokens choose experts, but not on values. The
vocabulary is SmolLM2's, padded to size.
"""

import argparse
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.backends.cpu.weights import LAYOUTS
from dunnock.export.mixes import choose_kinds
from dunnock.export.mmproj import mmproj_header, mmproj_path
from dunnock.export.quantize import as_gguf, write_checkpoint, write_tensors
from dunnock.formats import quants
from dunnock.formats.checkpoint import FolderCheckpoint, locate
from dunnock.formats.tensor import Bytes, Tensor
from dunnock.models.vision.reader import TowerSource

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3: Config = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
    "rope_theta": 1e6,
}
CONFIGS: dict[str, Config] = {
    "qwen3-0.6b": QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "qwen3-1.7b": QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    "qwen35": {  # Qwen3.5-0.8B
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": 262_144,
        "rope_theta": 1e7,
        "linear_num_value_heads": 16,
    },
    "qwen35-35b": {  # Qwen3.5-35B-A3B
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": 262_144,
        "rope_theta": 1e7,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "tie_word_embeddings": False,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "tie_word_embeddings": False,
    },
    "gemma3": {  # Gemma 3 1B
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "sliding_window": 512,
    },
    "gemma4": {  # Gemma 4 E2B
        "model_type": "gemma4_text",
        "vocab_size": 262_144,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
    },
    "lfm2": {  # LFM2-1.2B
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 128_000,
    },
}
# A matrix gets the type of the first pattern that its GGUF name has.
MIXES = {
    "IQ3_S": {"token_embd": "Q6_K", "": "IQ3_S"},
    "IQ3_XXS": {"down_exps": "IQ3_S", "exps": "IQ3_XXS", "^output": "Q6_K", "": "Q4_K"},
    "MXFP4_MOE": {"exps": "MXFP4", "": "Q8_0"},
}


def mlp_shapes(stem: str, inner: int, width: int) -> Shapes:
    shapes: Shapes = {f"{stem}.{part}_proj": (inner, width) for part in ("gate", "up")}
    return shapes | {f"{stem}.down_proj": (width, inner)}


def qwen_expert_shapes(config: Config) -> Shapes:
    width, count = config["hidden_size"], config["num_experts"]
    inner = config["moe_intermediate_size"]
    shapes: Shapes = {"mlp.gate": (count, width), "mlp.shared_expert_gate": (1, width)}
    shapes["mlp.experts.gate_up_proj"] = (count, 2 * inner, width)
    shapes["mlp.experts.down_proj"] = (count, width, inner)
    shared = config["shared_expert_intermediate_size"]
    return shapes | mlp_shapes("mlp.shared_expert", shared, width)


def gpt_oss_shapes(config: Config, attention: Shapes) -> Shapes:
    width, inner, count = (config[k] for k in ("hidden_size", "intermediate_size", "num_experts"))
    shapes = attention | {"mlp.router": (count, width)}
    shapes |= {f"{stem}.bias": shape[:1] for stem, shape in shapes.items()}
    for part, (inputs, outputs) in {"gate_up": (width, 2 * inner), "down": (inner, width)}.items():
        shapes[f"mlp.experts.{part}_proj"] = (count, inputs, outputs)
        shapes[f"mlp.experts.{part}_proj_bias"] = (count, outputs)
    return shapes | {"self_attn.sinks": (config["num_attention_heads"],)}


def layer_shapes(name: str, config: Config, index: int) -> Shapes:
    width, size = config["hidden_size"], config["head_dim"]
    inner, is_qwen35 = config.get("intermediate_size", 0), name.startswith("qwen35")
    shares_kv = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    if name == "gemma4":
        inner *= 1 + shares_kv
        size = config["global_head_dim"] if index % 5 == 4 else size
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    attention: Shapes = {"self_attn.q_proj": (queries * (1 + is_qwen35), width)}
    attention |= {"self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width)}
    if name == "lfm2":
        attention |= {f"self_attn.{part}_layernorm": (size,) for part in "qk"}
        attention |= {"self_attn.out_proj": (width, queries)}
        shapes: Shapes = {"operator_norm": (width,), "ffn_norm": (width,)}
        shapes |= {
            f"feed_forward.w{n}": (width, inner) if n == 2 else (inner, width) for n in (1, 2, 3)
        }
        if index in (2, 5, 8, 10, 12, 14):
            return shapes | attention
        shapes |= {"conv.in_proj": (3 * width, width), "conv.out_proj": (width, width)}
        return shapes | {"conv.conv": (width, 3)}
    attention |= {"self_attn.o_proj": (width, queries)}
    norms = [
        "input",
        "post_attention",
        *["pre_feedforward", "post_feedforward"] * name.startswith("gemma"),
    ]
    shapes = {f"{norm}_layernorm": (width,) for norm in norms}
    if name == "gpt-oss-20b":
        return shapes | gpt_oss_shapes(config, attention)
    attention |= {f"self_attn.{part}_norm": (size,) for part in "qk"}
    shapes |= mlp_shapes("mlp", inner, width) if inner else qwen_expert_shapes(config)
    if name == "gemma4":
        own = config["hidden_size_per_layer_input"]
        shapes |= {"per_layer_input_gate": (own, width), "per_layer_projection": (width, own)}
        shapes |= {"post_per_layer_input_norm": (width,), "layer_scalar": (1,)}
        for part in ("k_proj", "v_proj", "k_norm") if shares_kv else ():
            del attention[f"self_attn.{part}"]
    if not is_qwen35 or index % 4 == 3:
        return shapes | attention
    count = config["linear_num_value_heads"]  # and 16 key heads, all of 128
    rows = {"qkv": (2 * 16 + count) * 128, "z": count * 128, "a": count, "b": count}
    delta: Shapes = {f"in_proj_{part}": (outputs, width) for part, outputs in rows.items()}
    delta |= {"conv1d": (rows["qkv"], 4), "out_proj": (width, rows["z"]), "norm": (128,)}
    delta |= {"A_log": (count,), "dt_bias": (count,)}
    return shapes | {f"linear_attn.{part}": shape for part, shape in delta.items()}


def tensors(name: str, config: Config) -> Iterator[Tensor]:
    width = config["hidden_size"]
    shapes: Shapes = {"embed_tokens": (config["vocab_size"], width)}
    shapes["embedding_norm" if name == "lfm2" else "norm"] = (width,)
    if own := config.get("hidden_size_per_layer_input"):
        every = own * config["num_hidden_layers"]
        shapes["embed_tokens_per_layer"] = (config["vocab_size"], every)
        shapes |= {
            "per_layer_model_projection": (every, width),
            "per_layer_projection_norm": (own,),
        }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{k}": v for k, v in layer_shapes(name, config, index).items()}
    if config.get("mtp_num_hidden_layers"):
        shapes |= {f"mtp.layers.0.{k}": v for k, v in layer_shapes(name, config, 3).items()}
        shapes |= {f"mtp.pre_fc_norm_{part}": (width,) for part in ("embedding", "hidden")}
        shapes |= {"mtp.fc": (width, 2 * width), "mtp.norm": (width,)}
    noise = (0.02 * np.random.default_rng(0).standard_normal(1 << 22)).astype(np.float16)
    if not config.get("tie_word_embeddings", True):
        yield random_matrix("lm_head.weight", shapes["embed_tokens"], noise)
    for stem, shape in shapes.items():
        is_whole = re.search(r"(A_log|bias|scalar|sinks)$|experts\.", stem)
        key = f"model.{stem}" + ("" if is_whole else ".weight")
        if len(shape) > 1:
            yield random_matrix(key, shape, noise)
        else:  # Gemma and Qwen3.5 store most norms less one
            is_one = not name.startswith(("gemma3", "qwen35")) or stem.endswith("linear_attn.norm")
            yield Tensor.of(key, np.full(shape, is_one and not stem.endswith(".bias"), np.float32))


def random_matrix(
    name: str, shape: tuple[int, ...], noise: np.ndarray, kind: str = "F16"
) -> Tensor:
    """Each row is a stretch of `noise`, which is far quicker than drawing every value or block."""
    values, size = quants.block_size(kind)
    row_bytes = shape[-1] // values * size
    stretches = np.lib.stride_tricks.sliding_window_view(noise.view(np.uint8), row_bytes)[::size]
    random = np.random.default_rng(zlib.crc32(name.encode()))
    starts = random.integers(len(stretches), size=np.prod(shape[:-1]), dtype=np.int32)

    def read(start: int, stop: int) -> Bytes:
        rows: Bytes = stretches[starts[start:stop]]
        return rows

    return Tensor(name, kind, shape, read)


@cache
def random_blocks(kind: str, deviation: float) -> Bytes:
    """Random codes under one scale, which gives their values about this standard deviation."""
    fields = np.dtype([(field.name, np.uint8, field.size) for field in LAYOUTS[kind].fields])
    stored = np.random.default_rng(0).integers(
        256, size=(1 << 16) * fields.itemsize, dtype=np.uint8
    )
    blocks = stored.view(fields)

    def set_scale(scale: float) -> None:
        if kind == "MXFP4":
            blocks["e"] = 127 + round(np.log2(scale))
        else:
            blocks["d"] = np.array([scale], np.float16).view(np.uint8)
        if kind == "Q4_K":  # this centres the values
            blocks["dmin"] = np.array([7.5 * scale], np.float16).view(np.uint8)

    set_scale(1)
    set_scale(deviation / quants.decode(stored[None, : 256 * fields.itemsize], kind).std())
    return stored


def write_blocks(checkpoint: FolderCheckpoint, out: Path, mix: dict[str, str]) -> None:
    """Embeddings are much larger than what layers add, so random tokens choose experts evenly."""
    writer, tensors = as_gguf(checkpoint)
    kinds = choose_kinds(tensors, "F16")
    for name in [name for name, kind in kinds.items() if kind == "F16"]:
        kinds[name] = next(kind for pattern, kind in mix.items() if re.search(pattern, name))
        blocks = random_blocks(kinds[name], 4.0 if name == "token_embd.weight" else 0.01)
        tensors[name] = random_matrix(name, tensors[name].shape, blocks, kinds[name])
    write_tensors(writer, tensors, kinds, out, "Writing blocks")


def write_tower(out: Path, kind: str) -> None:
    """The mmproj file of Qwen3.5-0.8B's shape."""
    width, inner, depth = 768, 3072, 12
    layer = {"attn_qkv": (3 * width, width), "attn_out": (width, width), "ln1": (width,)}
    layer |= {"ffn_up": (inner, width), "ffn_down": (width, inner), "ln2": (width,)}
    stems = {f"v.blk.{i}.{stem}": shape for i in range(depth) for stem, shape in layer.items()}
    stems |= {"v.patch_embd": (width, 3, 16, 16), "v.post_ln": (width,)}
    stems |= {"mm.0": (4 * width, 4 * width), "mm.2": (1024, 4 * width)}
    shapes = {f"{stem}.weight": shape for stem, shape in stems.items()}
    shapes |= {f"{stem}.bias": shape[:1] for stem, shape in stems.items()}
    shapes |= {"v.patch_embd.weight.1": (width, 3, 16, 16), "v.position_embd.weight": (2304, width)}
    noise = (0.02 * np.random.default_rng(0).standard_normal(1 << 22)).astype(np.float16)
    tensors = {
        name: random_matrix(name, shape, noise)
        if len(shape) > 1
        else Tensor.of(name, np.full(shape, name.endswith("weight"), np.float32))
        for name, shape in shapes.items()
    }
    keys = {"embedding_length": width, "feed_forward_length": inner, "block_count": depth}
    keys |= {"attention.head_count": 12, "attention.layer_norm_epsilon": 1e-6}
    keys |= {"patch_size": 16, "image_size": 768, "projection_dim": 1024}
    keys |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    writer, kinds = mmproj_header(TowerSource(out.name, "qwen3vl_merger", keys, tensors), kind)
    write_tensors(writer, tensors, kinds, mmproj_path(out), "Writing the tower")


def write_shape(
    name: str, config: Config, out: Path, kind: str = "F16", markers: tuple[str, ...] = ()
) -> None:
    source = locate(VOCABULARY, weights=False)
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    table = tokenizer["model"]["vocab"]
    for marker in markers:
        table[marker] = len(table)
        tokenizer["added_tokens"].append({"id": table[marker], "content": marker, "special": True})
    table |= {f"pad{token}": token for token in range(len(table), config["vocab_size"])}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copy(source / "tokenizer_config.json", folder)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "config.json").write_text(json.dumps({"tie_word_embeddings": True} | config))
        weights = {tensor.name: tensor for tensor in tensors(name, config)}
        checkpoint = FolderCheckpoint(name, weights, folder)
        if kind in MIXES:
            write_blocks(checkpoint, out, MIXES[kind])
        else:
            write_checkpoint(checkpoint, out, kind)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", default="F16")
    parser.add_argument("--tower", action="store_true", help="For qwen35, write an mmproj too.")
    parser.add_argument("--mtp", action="store_true", help="For Qwen3.5, add its draft head.")
    arguments = parser.parse_args()
    if arguments.mtp and not arguments.shape.startswith("qwen35"):
        parser.error("only Qwen3.5's shapes have a draft head")
    config = CONFIGS[arguments.shape] | ({"mtp_num_hidden_layers": 1} if arguments.mtp else {})
    markers = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>") if arguments.tower else ()
    write_shape(arguments.shape, config, arguments.out, arguments.type, markers)
    if arguments.tower:
        write_tower(arguments.out, arguments.type)
