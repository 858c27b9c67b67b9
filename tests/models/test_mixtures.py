"""The ways in which files store experts, each beside the plain model that it means."""

import json
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from dunnock.errors import BadModel, UnsupportedModel
from dunnock.export.quantize import write_gguf
from dunnock.formats import quants
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.models.blocks import Mixture
from dunnock.models.ops import Experts
from dunnock.models.registry import build_network
from tests import gguf_files, logits
from tests.cli.commands import typed
from tests.models import test_fp8
from tests.models.test_families import build, edit_config, edit_tensors
from tests.models.test_published_quirks import assert_same_logits, parts
from tests.tiny import tiny_model

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stacks(network):
    return [linear.weight for e in network.parts(Experts) for linear in (e.gate, e.up, e.down)]


def kinds(tensors):
    return {tensor.kind for tensor in tensors}


def mxfp4_folders(tmp_path):
    """gpt-oss as OpenAI stores it, and the float32 folder with the same values."""
    folder, meant = (tiny_model(tmp_path / name, "gpt-oss") for name in ("mxfp4", "meant"))
    stored, random = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    exact = dict(stored)
    for name in [name for name in exact if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        codes = random.integers(0, 16, (count, outputs, inputs // 32, 32), np.uint8)
        exponents = random.integers(120, 124, codes.shape[:-1], np.uint8)
        stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = exponents
        values = np.ldexp(E2M1[codes], exponents[..., None].astype(int) - 127)
        exact[name] = values.reshape(count, outputs, inputs).swapaxes(1, 2)
    edit_config(folder, {"quantization_config": {"quant_method": "mxfp4"}})
    return edit_tensors(folder, lambda _: stored), edit_tensors(meant, lambda _: exact)


def test_mxfp4_is_never_widened_or_rounded_again(tmp_path):
    folder, meant = mxfp4_folders(tmp_path)
    assert_same_logits(folder, meant)
    write_gguf(folder, first := tmp_path / "first.gguf", "MXFP4_MOE")
    write_gguf(first, second := tmp_path / "second.gguf", "MXFP4_MOE")
    assert first.read_bytes() == second.read_bytes()
    for read, written in zip(stacks(build(folder)), stacks(build(first)), strict=True):
        assert read.kind == written.kind == "MXFP4"
        np.testing.assert_array_equal(read.read(0, read.rows), written.read(0, read.rows))


@pytest.mark.heavy
def test_mxfp4_against_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, exact = (load_file(each / "model.safetensors") for each in mxfp4_folders(tmp_path))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    packed = (torch.from_numpy(stored[f"{name}_{part}"]) for part in ("blocks", "scales"))
    np.testing.assert_array_equal(convert_moe_packed_tensors(*packed).float(), exact[name])


def test_mxfp4_with_too_few_exponents(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj_scales"
    folder = edit_tensors(mxfp4_folders(tmp_path)[0], lambda t: t | {name: t[name][1:]})
    with pytest.raises(BadModel, match=r"down_proj_scales.*a byte for each 16"):
        build(folder)


def test_fp8_experts_with_a_tensor_each(tmp_path):
    folder, meant = test_fp8.both(tmp_path, "even", "qwen3moe")
    assert_same_logits(folder, meant)
    assert kinds(stacks(build(folder))) == {"Q8_0"}


@pytest.mark.parametrize("grid", [(6, 4, 2), (6, 64, 1), (6,), ()])
def test_fp8_experts_in_a_stack(tmp_path, grid):
    folder, meant = (tiny_model(tmp_path / name, "qwen35moe") for name in ("fp8", "meant"))
    stored, random = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    exact = dict(stored)
    for name in [name for name in exact if name.endswith("_proj")]:
        stored[name] = codes = test_fp8.random_codes(random, stored[name].shape)
        stored[f"{name}_scale_inv"] = scales = random.uniform(5e-4, 2e-3, grid).astype("f4")
        scales = scales.reshape((*grid, 1, 1, 1)[:3])
        spread = np.kron(scales, np.ones(np.array(codes.shape) // scales.shape, "f4"))
        exact[name] = test_fp8.VALUES[codes] * spread
    test_fp8.save(folder / "model.safetensors", stored)
    assert_same_logits(folder, edit_tensors(meant, lambda _: exact))


def scaled_ggufs(folder, family, kind):
    """A file with a second scale beside each matrix, and one with the same values in F32."""
    keys, exact = parts(tiny_model(folder, family, intermediate_size=64, moe_intermediate_size=64))
    stored, random = dict(exact), np.random.default_rng(0)
    pattern = r"blk.*(attn_(q|k|v|output)|_exps)\.weight"
    for name in [name for name in exact if re.fullmatch(pattern, name)]:
        shape, scale_name = exact[name].shape, name.replace("weight", "scale")
        blocks = test_fp8.random_codes(random, (*shape[:-1], quants.row_bytes(kind, shape[-1])))
        if kind == "NVFP4":  # a block starts with four scales in FP8
            heads = blocks.reshape(-1, 36)[:, :4]
            heads[:] = random.integers(96, 104, heads.shape)
        scales = random.uniform(5e-4, 1e-3, shape[:-2] or 1)
        stored[name], stored[scale_name] = (quants.type_id(kind), shape, blocks.tobytes()), scales
        exact[name] = quants.decode(blocks, kind).reshape(shape) * scales[:, None, None]
        exact[name] = exact[name].reshape(shape)
        if scale_name in exact:  # Gemma 4 has one of its own
            exact[scale_name] = np.ones_like(scales)
    return (gguf_files.write(folder / f"{i}.gguf", keys, t) for i, t in enumerate((stored, exact)))


SCALED = [("gpt-oss", "NVFP4"), ("gemma4moe", "NVFP4"), ("mixtral", "NVFP4")]
SCALED += [("qwen3moe", "F8_E4M3")]


@pytest.mark.parametrize(("family", "kind"), SCALED)
def test_second_scales_are_applied_and_written_again(tmp_path, family, kind):
    path, meant = scaled_ggufs(tmp_path, family, kind)
    write_gguf(path, again := tmp_path / "again.gguf", "F32")
    assert_same_logits(path, meant)
    assert_same_logits(again, meant)
    loaded = [t for t in build(path).tensors if re.search(r"attn_|_exps", t.name)]
    assert kinds(loaded) == {"NVFP4" if kind == "NVFP4" else "Q8_0"}


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["gpt-oss", "mixtral"])
def test_second_scales_against_llama_cpp(tmp_path, family):
    """gpt-oss has biases, which come after the scales."""
    path, meant = scaled_ggufs(tmp_path, family, "NVFP4")
    write_gguf(path, again := tmp_path / "again.gguf", "F32")
    expected = logits.from_llama_cpp(meant)
    np.testing.assert_allclose(logits.from_llama_cpp(again), expected, atol=2e-3)
    assert logits.mean_kl(expected, logits.from_llama_cpp(path)) < 0.005


def test_a_gguf_with_fused_experts_and_a_layer_that_predicts_further(tmp_path):
    keys, tensors = parts(tiny_model(tmp_path, "qwen35moe"))
    keys |= {"qwen35moe.block_count": 5, "qwen35moe.nextn_predict_layers": 1}
    for name in (f"blk.{index}.ffn_" for index in range(4)):
        halves = [tensors.pop(f"{name}{part}_exps.weight") for part in ("gate", "up")]
        tensors[f"{name}gate_up_exps.scale"] = scales = 2.0 ** np.arange(6)
        tensors[f"{name}gate_up_exps.weight"] = np.hstack(halves) / scales[:, None, None]
    tensors |= {k.replace("blk.3", "blk.4"): v for k, v in tensors.items() if "blk.3" in k}
    path = gguf_files.write(tmp_path / "m.gguf", keys, tensors)
    write_gguf(path, again := tmp_path / "again.gguf", "F32")
    assert_same_logits(path, tmp_path)
    assert_same_logits(again, tmp_path)


def test_an_early_gguf_with_a_tensor_for_each_expert(tmp_path):
    keys, tensors = parts(tiny_model(tmp_path, "mixtral"))
    del keys["llama.expert_feed_forward_length"]
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{i}"): m for i, m in enumerate(tensors.pop(name))}
    assert_same_logits(gguf_files.write(tmp_path / "m.gguf", keys, tensors), tmp_path)


def test_the_first_ggufs_of_gpt_oss_do_not_say_how_yarn_rounds(tmp_path):
    keys, tensors = parts(tiny_model(tmp_path, "gpt-oss"))
    del keys["gpt-oss.rope.scaling.yarn_truncate"], keys["gpt-oss.attention.sliding_window_pattern"]
    assert_same_logits(gguf_files.write(tmp_path / "m.gguf", keys, tensors), tmp_path)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "MXFP4_MOE"])
def test_experts_are_quantized_and_routers_are_not(tmp_path, kind):
    folder = tiny_model(tmp_path, "qwen35moe")
    edit_tensors(folder, lambda tensors: {k: v.astype("f2") for k, v in tensors.items()})
    write_gguf(folder, path := tmp_path / "m.gguf", kind)
    networks = [build(path)] + ([] if "MOE" in kind else [build(folder, precision=kind.lower())])
    for network in networks:
        mixtures = network.parts(Mixture)
        assert kinds(stacks(network)) == {kind.removesuffix("_MOE")}
        assert kinds(m.shared.up.weight for m in mixtures) == {kind.replace("MXFP4_MOE", "Q8_0")}
        assert kinds(each.weight for m in mixtures for each in (m.router, m.shared.share)) == {
            "F32"
        }
    assert kinds(t for t in open_checkpoint(path).tensors.values() if "_inp" in t.name) == {"F32"}


@pytest.mark.parametrize("family", ["gpt-oss", "granitemoe", "qwen3moe"])
def test_reading_experts_in_small_pieces_reads_little_more_and_keeps_nothing(tmp_path, family):
    checkpoint, sizes = open_checkpoint(tiny_model(tmp_path, family)), []

    def counted(tensor):
        def read(start, stop):
            sizes.append((stop - start) * tensor.row_bytes)
            return tensor.read(start, stop)

        return replace(tensor, read=read)

    tensors = {name: counted(tensor) for name, tensor in checkpoint.tensors.items()}
    for stack in stacks(build_network(replace(checkpoint, tensors=tensors)))[:3]:
        expected, starts = stack.floats().tobytes(), range(0, stack.rows, 8)
        sizes.clear()
        with ThreadPoolExecutor(3) as pool:
            pieces = pool.map(stack.read, starts, range(8, stack.rows + 8, 8))
            assert np.concatenate(list(pieces)).tobytes() == expected
        assert sum(sizes) <= 2 * stack.nbytes
        assert max(sizes) <= 2 * stack.nbytes // 6
        tracemalloc.start()
        try:
            assert all(stack.read(start, start + 8).size for start in starts)
            assert tracemalloc.get_traced_memory()[0] < stack.nbytes // 6
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("family", ["granitemoe", "qwen3moe", "gpt-oss"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7.*at most.*6"),
        ({"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ({"num_local_experts": 1 << 24}, r"\[6, 64\], but the settings need \[16777216, 64\]"),
        (dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 1 << 24), "has shape"),
        ({"num_hidden_layers": 1 << 24}, "lacks tensor"),
    ],
)
def test_damaged_settings(tmp_path, family, changes, cause):
    with pytest.raises(BadModel, match=cause):
        build(edit_config(tiny_model(tmp_path, family), changes))


@pytest.mark.parametrize(
    ("expert", "tensor", "error", "cause"),
    [
        (2, None, BadModel, "lacks expert 2"),
        (5, None, BadModel, r"\[5, 32, 64\], but the settings need \[6, 32, 64\]"),
        (2, np.ones((32, 32), "f4"), BadModel, r"experts\.2\..*first expert has \[32, 64\]"),
        (2, np.ones((32, 64), "i1"), UnsupportedModel, r"experts\.2\..*type I8"),
    ],
)
def test_a_damaged_expert(tmp_path, expert, tensor, error, cause):
    name = f"model.layers.1.mlp.experts.{expert}.up_proj.weight"
    with pytest.raises(error, match=cause):
        build(edit_tensors(tiny_model(tmp_path, "qwen3moe"), lambda t: t | {name: tensor}))


@pytest.mark.parametrize("key", ["expert_gating_func", "expert_group_count", "expert_shared_count"])
def test_routing_that_the_family_lacks_is_refused(tmp_path, key):
    keys, tensors = parts(tiny_model(tmp_path, "qwen3moe"))
    with pytest.raises(UnsupportedModel, match=key):
        build(gguf_files.write(tmp_path / "m.gguf", keys | {f"qwen3moe.{key}": 2}, tensors))


def test_info(tmp_path):
    facts = json.loads(typed("info", tiny_model(tmp_path, "granitemoe"), "--json").out)
    idle, norms = 2 * (6 - 2) * 3 * 64 * 96, 5 * 64
    assert (facts["experts"], facts["active_experts"]) == (6, 2)
    assert facts["active_parameters"] == facts["parameters"] - idle - norms
    shown = typed("info", tmp_path).out
    assert "6 a layer, of which 2 active" in shown
    assert f"of which {facts['active_parameters']:,} active" in shown
