"""The text and the peer for timing all-MiniLM-L6-v2. The peer needs `pip install openvino`."""

import re
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from dunnock.machine import usable_cores

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_BATCH = 32


def sentences(count: int) -> list[str]:
    """Those of the manual, which every clone has. A number keeps each one distinct."""
    pages = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
    text = " ".join(" ".join(page.read_text(encoding="utf-8").split()) for page in pages)
    found = re.findall(r"(?<=\. )[A-Z][^.|#]{30,300}\.(?= )", text)
    return [f"{number}. {x}" for number, x in enumerate(islice(cycle(found), count))]


def openvino_embedder() -> Callable[[list[str]], np.ndarray]:
    """OpenVINO at its best: in bfloat16 if the CPU has it, on batches of like lengths."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": usable_cores()}
    network = openvino.Core().compile_model(hf_hub_download(*_ONNX), "CPU", settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts: list[str]) -> np.ndarray:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        by_length, vectors = sorted(range(len(texts)), key=lambda i: len(encoded[i])), {}
        for first in range(0, len(texts), _BATCH):
            batch = by_length[first : first + _BATCH]
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(encoded[index])] = encoded[index]
            mask = np.sign(ids)
            states = network({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            vectors.update(
                zip(batch, np.einsum("bt,btd->bd", np.float32(mask), states[0]), strict=True)
            )
        sums = np.array([vectors[index] for index in range(len(texts))])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed
