"""Files from llama.cpp's own converter, which is only in its source.

Set LLAMA_CPP_SOURCE to that folder to run the converter. `converted.json` records the keys and
tensors that it wrote, for the quick tests. To renew it, delete it and run the heavy tests here.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from tests import gguf_files, logits
from tests.export.test_against_llama_cpp import round_gelu_like_llama_cpp
from tests.models.test_mixtures import mxfp4_folders
from tests.models.test_published_quirks import assert_same_logits, parts
from tests.tiny import tiny_model

RECORD = Path(__file__).with_name("converted.json")
NAMES = ["mixtral", "qwen3moe", "qwen35moe", "gemma4moe", "lfm2moe", "gpt-oss-truncated"]
NAMES += ["granitemoe", "granitemoe-shared", "granitehybrid"]
# The converter knows only published vocabularies, so it is told to take ours for GPT-2's.
CONVERT = """
import runpy, sys
source, *jobs = (each for each in sys.argv[1:] if not each.startswith("--"))
flags = [each for each in sys.argv[1:] if each.startswith("--")]
sys.path[:0] = [source, f"{source}/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
start = TextModel.__init__
def with_our_vocabulary(self, *arguments, **options):
    start(self, *arguments, **options)
    self.set_vocab = self._set_vocab_gpt2
TextModel.__init__ = with_our_vocabulary
for job in jobs:
    sys.argv[1:] = [job, "--outtype", "f32", "--outfile", f"{job}/theirs.gguf", *flags]
    sys.argv += ["--fuse-gate-up-exps"] * job.endswith("fused")
    sys.argv += ["--no-mtp"] * job.endswith(("qwen35moe", "fused"))
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""


def listing(path):
    """The architecture's keys, and each tensor's shape."""
    checkpoint = open_checkpoint(path)
    keys = {
        key: np.asarray(value).tolist()
        for key, value in checkpoint.metadata.items()
        if key == "general.architecture" or not key.startswith(("general.", "tokenizer."))
    }
    return {"keys": keys, "shapes": {name: t.shape for name, t in checkpoint.tensors.items()}}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Folders, by name, with the converter's `theirs.gguf` in each."""
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source, which has its converter")
    root = tmp_path_factory.mktemp("converted")
    folders = {name: tiny_model(root / name, **logits.PORTABLE[name]) for name in NAMES}
    folders["fused"] = tiny_model(root / "fused", "qwen35moe")
    folders["mxfp4"] = mxfp4_folders(root)[0]
    command = [sys.executable, "-B", "-c", CONVERT, source, *map(str, folders.values())]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    if not RECORD.exists():
        listings = (json.dumps({name: listing(folders[name] / "theirs.gguf")}) for name in NAMES)
        RECORD.write_text("{\n" + ",\n".join(each[1:-1] for each in listings) + "\n}\n")
    return folders


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*NAMES, "fused", "mxfp4"])
def test_a_converted_file_is_the_same_model(converted, name):
    folder = converted[name]
    write_gguf(folder / "theirs.gguf", folder / "again.gguf", "F32")
    assert_same_logits(folder / "theirs.gguf", folder)
    assert_same_logits(folder / "again.gguf", folder)


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*NAMES, "fused"])
def test_against_llama_cpp(converted, monkeypatch, name):
    round_gelu_like_llama_cpp(monkeypatch)  # which only `reference` can do
    path, has_gelu = converted[name] / "theirs.gguf", name == "gemma4moe"
    expected = logits.from_llama_cpp(path)
    for backend in ["reference"] if has_gelu else logits.BACKENDS:
        actual = logits.from_dunnock(path, backend=backend)
        np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("name", NAMES)
def test_our_tensors_under_the_converters_keys_and_shapes(tmp_path, name):
    record = json.loads(RECORD.read_text())[name]
    keys, ours = parts(tiny_model(tmp_path, **logits.PORTABLE[name]))
    keys = {key: value for key, value in keys.items() if key.startswith("tokenizer.")}
    for fused in (each for each in record["shapes"] if "gate_up" in each):
        ours[fused] = np.hstack([ours.pop(fused.replace("gate_up", p)) for p in ("gate", "up")])
    assert ours.keys() == record["shapes"].keys()
    tensors = {each: ours[each].reshape(shape) for each, shape in record["shapes"].items()}
    path = gguf_files.write(tmp_path / "m.gguf", keys | record["keys"], tensors)
    assert_same_logits(path, tmp_path)
