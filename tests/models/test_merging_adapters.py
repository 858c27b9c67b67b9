"""A checkpoint with an adapter merged in, against a model whose files have the sums."""

import numpy as np
import pytest

from dunnock import errors
from dunnock.export.quantize import write_checkpoint, write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.models.adapters.merging import with_adapter_merged
from tests.adapters import merged_model, tiny_adapter
from tests.tiny import tiny_model

CASES = {
    "llama": ({}, {}),
    "dora": ({"attention_bias": True}, {"use_dora": True}),
    "phi3": ({"family": "phi3"}, {}),
    "gpt2": ({"family": "gpt2"}, {"use_dora": True}),
    "qwen35": ({"family": "qwen35"}, {}),
    "granitehybrid": ({"family": "granitehybrid"}, {}),
    "granite4-dense": (
        {"family": "granitehybrid", "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"intermediate_size": 96},
        {},
    ),
    "bert": ({"family": "bert"}, {}),
}


def assert_same_tensors(path, expected):
    ours, theirs = (open_checkpoint(each).tensors for each in (path, expected))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name].floats(), tensor.floats(), atol=2e-6, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_a_folder_and_its_gguf_give_the_merged_weights(tmp_path, case):
    base = tiny_model(tmp_path / "base", **CASES[case][0])
    adapter = tiny_adapter(tmp_path / "adapter", base, **CASES[case][1])
    write_gguf(merged_model(tmp_path / "merged", base, adapter), tmp_path / "expected.gguf", "F32")
    write_gguf(base, tmp_path / "base.gguf", "F32")
    for source, added in ((base, adapter), (tmp_path / "base.gguf", adapter), (adapter, None)):
        checkpoint = with_adapter_merged(open_checkpoint(source), added)
        write_checkpoint(checkpoint, tmp_path / "ours.gguf", "F32")
        assert_same_tensors(tmp_path / "ours.gguf", tmp_path / "expected.gguf")


def test_what_a_file_has_no_place_for_is_refused(tmp_path):
    base = tiny_model(tmp_path / "base", tie_word_embeddings=True)
    head = {"lm_head.lora_A.weight": np.ones((4, 64)), "lm_head.lora_B.weight": np.ones((320, 4))}
    bias = {"model.layers.0.mlp.up_proj.lora_B.bias": np.ones(96)}
    for more, why in ((head, "tied to the embeddings"), (bias, "ffn_up .* has no bias")):
        adapter = tiny_adapter(tmp_path / "adapter", base, more=more)
        with pytest.raises(errors.UnsupportedModel, match=why):
            with_adapter_merged(open_checkpoint(base), adapter)
    with pytest.raises(errors.InvalidRequest, match="only one"):
        with_adapter_merged(open_checkpoint(adapter), adapter)
