"""mmproj files from llama.cpp's own converter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dunnock import ModelConfig
from tests.seeing import asking, change_json, noise
from tests.vision.oracles import MODELS, Oracle

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("name", MODELS)
def test_its_embeddings_are_the_folders(name, tmp_path):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("needs llama.cpp's source in the folder that LLAMA_CPP_SOURCE names")
    # The converter needs these sizes, names and settings, which the published folders have.
    sizes = {"patch_size": 16, "num_hidden_layers": 3} if name == "lfm2" else {}
    folder = Oracle(tmp_path / "model", name, **sizes).folder
    tensors = load_file(folder / "model.safetensors")
    inner = (
        r"(?<=vision_tower\.)(?=embeddings|encoder|post_)" if name in ("gemma3", "lfm2") else "$^"
    )
    renamed = {re.sub(inner, "vision_model.", key): value for key, value in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    usual = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 36}
    change_json(folder / "preprocessor_config.json", lambda old: usual | old)
    if name == "gemma4-unified":
        change_json(folder / "config.json", lambda old: {"audio_config": {"audio_embed_dim": 8}})
    converter, out = Path(source, "convert_hf_to_gguf.py"), tmp_path / "mmproj.gguf"
    flags = "--mmproj", "--outtype", "f32", "--outfile", out
    subprocess.run([sys.executable, converter, folder, *flags], check=True)
    models = [ModelConfig(precision="f32", mmproj=each).load(folder) for each in (None, out)]
    crop = models[0].chat_template.encode([asking(noise(70, 50))]).spans[0].crop
    tolerance = 2e-3 if name == "gemma3" else 1e-5  # it always writes that projection as F16
    np.testing.assert_allclose(*(model.images.rows(crop) for model in models), atol=tolerance)
