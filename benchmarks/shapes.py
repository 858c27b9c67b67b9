"""Write a GGUF with a published model's shape and random weights, for timing only.

    python benchmarks/shapes.py qwen35 qwen35-f16.gguf
    llama-quantize qwen35-f16.gguf qwen35-Q4_K_M.gguf Q4_K_M

Speed depends on shapes and types, not on values. The vocabulary is SmolLM2's, padded to size.
"""

import argparse
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.export.quantize import write_checkpoint
from dunnock.formats.checkpoint import FolderCheckpoint, locate
from dunnock.formats.tensor import Bytes, Tensor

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


def layer_shapes(name: str, config: Config, index: int) -> Shapes:
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    shares_kv = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    if name == "gemma4":
        inner *= 1 + shares_kv
        size = config["global_head_dim"] if index % 5 == 4 else size
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    attention: Shapes = {"self_attn.q_proj": (queries * (1 + (name == "qwen35")), width)}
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
    attention |= {f"self_attn.{part}_norm": (size,) for part in "qk"}
    attention |= {"self_attn.o_proj": (width, queries)}
    norms = [
        "input",
        "post_attention",
        *["pre_feedforward", "post_feedforward"] * name.startswith("gemma"),
    ]
    shapes = {f"{norm}_layernorm": (width,) for norm in norms} | {"mlp.down_proj": (width, inner)}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    if name == "gemma4":
        own = config["hidden_size_per_layer_input"]
        shapes |= {"per_layer_input_gate": (own, width), "per_layer_projection": (width, own)}
        shapes |= {"post_per_layer_input_norm": (width,), "layer_scalar": (1,)}
        for part in ("k_proj", "v_proj", "k_norm") if shares_kv else ():
            del attention[f"self_attn.{part}"]
    if name != "qwen35" or index % 4 == 3:
        return shapes | attention
    count = config["linear_num_value_heads"]  # and as many key heads, all of 128
    rows = {"qkv": 3 * count * 128, "z": count * 128, "a": count, "b": count}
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
    noise = (0.02 * np.random.default_rng(0).standard_normal(1 << 22)).astype(np.float16)
    for stem, shape in shapes.items():
        key = f"model.{stem}" + ("" if stem.endswith(("A_log", "dt_bias", "scalar")) else ".weight")
        if len(shape) > 1:
            yield random_matrix(key, shape, noise)
        else:  # Gemma and Qwen3.5 store most norms less one
            is_one = name not in ("gemma3", "qwen35") or stem.endswith("linear_attn.norm")
            yield Tensor.of(key, np.full(shape, is_one, np.float32))


def random_matrix(name: str, shape: tuple[int, ...], noise: np.ndarray) -> Tensor:
    """Each row is a stretch of `noise`, which is far quicker than drawing every value."""
    stretches = np.lib.stride_tricks.sliding_window_view(noise, shape[1])
    starts = np.random.default_rng(zlib.crc32(name.encode())).integers(
        len(stretches), size=shape[0]
    )

    def read(start: int, stop: int) -> Bytes:
        rows: Bytes = stretches[starts[start:stop]].view(np.uint8)
        return rows

    return Tensor(name, "F16", shape, read)


def write_shape(name: str, config: Config, out: Path, kind: str = "F16") -> None:
    source = locate(VOCABULARY, weights=False)
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    table = tokenizer["model"]["vocab"]
    table |= {f"pad{token}": token for token in range(len(table), config["vocab_size"])}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copy(source / "tokenizer_config.json", folder)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
        weights = {tensor.name: tensor for tensor in tensors(name, config)}
        write_checkpoint(FolderCheckpoint(name, weights, folder), out, kind)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", default="F16")
    arguments = parser.parse_args()
    write_shape(arguments.shape, CONFIGS[arguments.shape], arguments.out, arguments.type)
