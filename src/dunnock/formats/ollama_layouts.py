"""GGUF files from Ollama's own converter, under the keys and names that llama.cpp's would write."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.formats.tensor import Tensor

_PRE = "tokenizer.ggml.pre"
_TAPS = "vision.deepstack_visual_indexes"
_GPT_OSS_NAMES = {
    "attn_out": "attn_output",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm": "post_attention_norm",
}
_EMBEDDING_GEMMA_NAMES = {"dense.0": "dense_2", "dense.1": "dense_3", "norm": "output_norm"}
_LLAMA3_HEADER = 128006


def in_usual_layout(metadata: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under their usual names. This changes `metadata` to match."""
    architecture, names = str(metadata.get("general.architecture")), {}
    if architecture == "gptoss":
        _rename_keys(metadata, architecture, "gpt-oss")
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
        if width := metadata.get("gpt-oss.feed_forward_length"):
            metadata.setdefault("gpt-oss.expert_feed_forward_length", width)
        metadata[_PRE] = "gpt-4o"
        names = {} if "blk.0.attn_sinks.weight" in tensors else _GPT_OSS_NAMES
    elif architecture == "gemma3" and "dense.0.weight" in tensors:
        _rename_keys(metadata, architecture, "gemma-embedding")
        names = _EMBEDDING_GEMMA_NAMES
    elif architecture.startswith("qwen3vl"):
        if isinstance(taps := metadata.get(f"{architecture}.{_TAPS}"), np.ndarray):
            metadata.setdefault(f"{architecture}.n_deepstack_layers", taps.size)
    elif architecture == "llama" and str(metadata.get(_PRE, "default")) == "default":
        tokens = metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list) and tokens[_LLAMA3_HEADER:][:1] == ["<|start_header_id|>"]:
            metadata[_PRE] = "llama-bpe"
    if not names:
        return dict(tensors)
    stems = re.compile(rf"(?:^|(?<=\.))({'|'.join(map(re.escape, names))})(?=\.|$)")
    renamed = {stems.sub(lambda found: names[found[0]], old): each for old, each in tensors.items()}
    return {name: replace(tensor, name=name) for name, tensor in renamed.items()}


def _rename_keys(metadata: dict[str, Any], old: str, new: str) -> None:
    metadata["general.architecture"] = new
    for key in [key for key in metadata if key.startswith(f"{old}.")]:
        metadata[new + key.removeprefix(old)] = metadata.pop(key)
