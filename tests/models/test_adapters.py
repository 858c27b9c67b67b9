"""Reading adapters. The oracle is the base with the adapter added to its weights, in NumPy."""

import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from dunnock import LLM, ModelConfig, SamplingParams, errors
from dunnock.export.quantize import write_gguf
from tests import gguf_files
from tests.adapters import (
    PREFIX,
    adapter_tensors,
    logprobs,
    merged_model,
    save_adapter,
    tiny_adapter,
)
from tests.cli.commands import typed
from tests.contexts import tiny_folder
from tests.library.stores import add_to_ollama, tiny_gguf
from tests.logits import BACKENDS, INEXPRESSIBLE, PORTABLE, from_dunnock
from tests.tiny import tiny_model

# Between them, these fuse matrices in every way, and have every kind of block.
QUICK = ["llama", "phi3", "gpt2", "qwen35-thirds", "granitehybrid-dense", "granitemoe-shared"]
SLOW = ["gemma4", "gemma4moe", "lfm2", "qwen35moe", "granitehybrid", "mixtral", "gpt-oss-truncated"]
Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"), attention_bias=True)


def assert_runs_as(merged, base, adapter, backend="reference"):
    expected = from_dunnock(merged)
    assert np.abs(expected - from_dunnock(base)).max() > 0.1
    np.testing.assert_allclose(from_dunnock(adapter, backend=backend), expected, atol=3e-4)


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.heavy) for name in SLOW)]
)
def test_each_family_runs_an_adapter_over_its_folder_and_over_its_gguf(tmp_path, name):
    base = tiny_model(tmp_path / "base", **PORTABLE[name])
    adapter = tiny_adapter(tmp_path / "adapter", base)
    merged = merged_model(tmp_path / "merged", base, adapter)
    assert_runs_as(merged, base, adapter)
    write_gguf(base, gguf := tmp_path / "base.gguf", "F32")
    tiny_adapter(adapter, base, base_model_name_or_path=str(gguf))
    assert_runs_as(merged, base, adapter, "cpu")


@pytest.mark.parametrize("backend", BACKENDS)
def test_scales_follow_rslora_and_the_patterns(tmp_path, base, backend):
    def rank(module):
        return 2 if "layers.1.mlp" in module else 6 if module.endswith("v_proj") else 4

    def scale(module):
        return (3 if module == Q else 8) / math.sqrt(rank(module))

    patterns = {"rank_pattern": {r"layers\.1\.mlp.*": 2, "v_proj": 6, "proj": 9}}
    patterns["alpha_pattern"] = {f"^{Q}": 3}
    adapter = tiny_adapter(tmp_path / "adapter", base, ranks=rank, use_rslora=True, **patterns)
    assert_runs_as(merged_model(tmp_path / "merged", base, adapter, scale), base, adapter, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "options",
    [
        {"targets": r"layers\.1\..*[qv]_proj", "layers_to_transform": [1]},
        {"targets": "lm_head"},
        {"use_dora": True},
        {"use_dora": True, "more": {f"{Q}.base_layer.bias": np.linspace(-1, 1, 64)}},
        {"lora_bias": True, "more": {f"{Q}.lora_B.bias": np.linspace(-1, 1, 64)}},
    ],
    ids=["chosen layers", "output layer", "dora", "dora and a new bias", "lora_bias"],
)
def test_kinds_of_adapter(tmp_path, base, backend, options):
    adapter = tiny_adapter(tmp_path / "adapter", base, **options)
    assert_runs_as(merged_model(tmp_path / "merged", base, adapter), base, adapter, backend)


def test_routers_take_adapters(tmp_path):
    base = tiny_model(tmp_path / "base", **INEXPRESSIBLE["qwen3moe-mixed"])
    adapter = tiny_adapter(tmp_path / "adapter", base, targets=r"mlp\.gate$")
    assert_runs_as(merged_model(tmp_path / "merged", base, adapter), base, adapter, "cpu")


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0"])
def test_a_base_in_fewer_bits_costs_what_it_costs_the_merged_model(tmp_path, base, kind):
    adapter = tiny_adapter(tmp_path / "adapter", base)
    merged = merged_model(tmp_path / "merged", base, adapter)
    exact, gaps = logprobs(merged, precision="f32"), []
    for source, more in ((merged, {}), (base, {"adapter": adapter})):
        write_gguf(source, tmp_path / "model.gguf", kind)
        gaps.append(np.abs(logprobs(tmp_path / "model.gguf", **more) - exact).mean())
    assert gaps[1] < 1.5 * gaps[0]


def as_gguf(path, adapter, metadata=()):
    """As llama.cpp's converter writes one for Llama, with heads of 16."""
    stems = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
    tensors = {}
    for name, values in adapter_tensors(adapter).items():
        *_, layer, _, kind, part, _ = name.replace("_proj", "").split(".")
        if kind in "qk" and part == "lora_B":
            values = values.reshape(-1, 2, 8, 4).swapaxes(1, 2).reshape(values.shape)
        tensors[f"blk.{layer}.{stems.get(kind, f'ffn_{kind}')}.weight.{part.lower()}"] = values
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    return gguf_files.write(path, keys | {"adapter.lora.alpha": 8.0} | dict(metadata), tensors)


def test_llama_cpps_form_runs_over_either_form_of_the_base(tmp_path, base):
    adapter = tiny_adapter(tmp_path / "adapter", base)
    expected = logprobs(merged_model(tmp_path / "merged", base, adapter), precision="f32")
    converted = as_gguf(tmp_path / "adapter.gguf", adapter)
    write_gguf(base, tmp_path / "base.gguf", "F32")
    for source in (base, tmp_path / "base.gguf"):
        np.testing.assert_allclose(
            logprobs(source, converted, precision="f32"), expected, atol=2e-4
        )
    with pytest.raises(errors.InvalidPath, match=r"does not name its base.*--adapter"):
        LLM(converted)
    for keys, why in (
        ({"general.architecture": "qwen2"}, "another base.*qwen2"),
        ({"adapter.alora.invocation_tokens": [1, 2]}, "aLoRA"),
        ({"adapter.type": "control"}, "adapter.type"),
    ):
        with pytest.raises(errors.ModelLoaderError, match=why):
            logprobs(base, as_gguf(converted, adapter, keys))


def test_an_adapter_beside_its_base_weights_is_applied(tmp_path, base):
    both = shutil.copytree(base, tmp_path / "both")
    tiny_adapter(both, base, base_model_name_or_path="somewhere/else")
    assert_runs_as(merged_model(tmp_path / "merged", base, both), base, both)


def test_an_adapter_as_the_model_has_its_own_template_and_identity(tmp_path, base, caplog):
    adapter = tiny_adapter(tmp_path / "adapter", base)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hello, params = [{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=1)
    with LLM(adapter) as llm:
        assert llm.chat(hello, params).prompt_token_ids == llm.tokenizer.encode("Hello")
    assert not caplog.text
    LLM(base, adapters={"a": adapter}).close()
    assert "its own chat template" in caplog.text
    plain, adapted = (ModelConfig().load(each).context().build() for each in (base, adapter))
    with pytest.raises(errors.InvalidRequest, match="model"):
        adapted.restore(0, plain.dump(0))


def test_hub_ids_download_only_what_is_needed(tmp_path, base, own_hub):
    adapter = tiny_adapter(
        tmp_path / "a", base, base_model_name_or_path="org/repo", revision="base"
    )
    converted = as_gguf(tmp_path / "adapter-f32.gguf", adapter)
    own_hub.publish({path.name: path.read_bytes() for path in base.iterdir()}, "base")
    files = {path.name: path.read_bytes() for path in adapter.iterdir()}
    own_hub.publish(files | {"optimizer.pt": b"large", "checkpoint-5/adapter_config.json": b"{}"})
    own_hub.publish({converted.name: converted.read_bytes()}, "gguf")
    own_hub.publish({"adapter_config.json": b"{}", "adapter_model.bin": b""}, "pickled")
    expected = logprobs(base, adapter)
    np.testing.assert_array_equal(logprobs(base, "org/repo"), expected)
    assert sorted(own_hub.downloads) == sorted(files)
    np.testing.assert_array_equal(logprobs("org/repo"), expected)
    np.testing.assert_array_equal(logprobs(base, "org/repo@gguf"), expected)
    for revision, why in (("pickled", "pickle"), ("base", "has no adapter")):
        with pytest.raises(errors.ModelLoaderError, match=why):
            logprobs(base, f"org/repo@{revision}")
    requests = own_hub.requests
    logprobs("org/repo")
    assert own_hub.requests == requests


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"hidden_size": 32}, r"layers\.0\.mlp\.down_proj\.lora_B\.weight' has shape \[32, 4\]"),
        ({"num_key_value_heads": 4}, r"k_proj\.lora_B\.weight' has shape \[64, 4\].* 32 outputs"),
        ({"num_hidden_layers": 11}, r"no linear layer for its tensor .*layers\.2\.mlp"),
        ({"family": "gpt2"}, r"no linear layer for its tensor .*c_attn"),
    ],
)
def test_an_adapter_for_another_base_is_refused_with_the_tensor(tmp_path, base, other, why):
    adapter = tiny_adapter(tmp_path / "adapter", tiny_model(tmp_path / "other", **other))
    with pytest.raises(errors.BadModel, match=f"is for another base: .*{why}"):
        LLM(base, adapters={"a": adapter})


def test_an_adapter_for_a_shallower_base_gets_a_warning(tmp_path, base, caplog):
    shallow = tiny_model(tmp_path / "other", num_hidden_layers=1)
    adapter = tiny_adapter(tmp_path / "a", shallow, targets="q_proj", target_modules=["q_proj"])
    LLM(base, adapters={"a": adapter}).close()
    assert "has nothing for blk.1.attn_q" in caplog.text


def pair(module, b=1.0):
    return {
        f"{module}.lora_A.weight": np.ones((4, 8)),
        f"{module}.lora_B.weight": np.full((8, 4), b),
    }


_SAVED = {"modules_to_save": ["lm_head"], "more": {"lm_head.weight": np.ones((320, 64))}}
_TOWER = "model.vision_tower.encoder.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (_SAVED, r"lm_head\.weight' through modules_to_save"),
        ({"more": {"model.embed_tokens.weight": np.ones((320, 64))}}, "replaces the whole tensor"),
        ({"more": {"model.embed_tokens.weight": np.ones((322, 64))}}, r"shape \[322, 64\]"),
        ({"more": {"model.embed_tokens.lora_embedding_A": np.ones((4, 320))}}, "adapts embeddings"),
        ({"more": pair("model.layers.0.mlp.experts.0.up_proj")}, "adapts experts"),
        ({"more": pair(_TOWER)}, "adapts a vision or audio tower"),
        ({"more": {"model.norm.bias": np.ones(64)}, "bias": "all"}, "bias='all'"),
        ({"more": {f"{Q}.lora_E": np.ones(4)}}, "lora_E' is no part of a LoRA"),
        ({"more": {f"{Q}.lora_A.weight": np.full((4, 64), np.nan)}}, "not finite"),
        ({"more": {f"{Q}.lora_A.weight": np.ones((3, 64))}}, "must share a rank"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters.*experts"),
        ({"alora_invocation_tokens": [5, 6]}, "aLoRA"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "pissa.*path_initial_model_for_weight_conversion"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"rank_pattern": {"q_proj": 5}}, "rank_pattern .* must be 4"),
        ({"alpha_pattern": {"(": 5}}, "regular expressions"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"targets": "nothing"}, "holds no LoRA matrices"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, base, options, why):
    adapter = tiny_adapter(tmp_path / "adapter", base, **options)
    for source, adapters in ((base, {"a": adapter}), (adapter, None)):
        with pytest.raises(errors.ModelLoaderError, match=why):
            LLM(source, adapters=adapters, backend="reference")


def test_what_changes_no_answer_is_accepted(tmp_path, base):
    adapter = tiny_adapter(tmp_path / "adapter", base, targets="lm_head|q_proj")
    expected, weights = logprobs(base, adapter), load_file(base / "model.safetensors")
    copies = {"lm_head.base_layer.weight": weights["lm_head.weight"]} | pair(_TOWER, b=0.0)
    copies["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    tiny_adapter(adapter, base, targets="lm_head|q_proj", more=copies, modules_to_save=["score"])
    np.testing.assert_array_equal(logprobs(base, adapter), expected)
    for prefix in ("model.language_model.", "language_model.model.", ""):  # as wrappers name them
        tiny_adapter(adapter, base, targets="lm_head|q_proj")
        tensors = adapter_tensors(adapter).items()
        save_adapter(
            adapter, {k.replace(f"{PREFIX}model.", PREFIX + prefix): v for k, v in tensors}
        )
        np.testing.assert_array_equal(logprobs(base, adapter), expected)


def test_missing_files_are_named(tmp_path, base):
    adapter = tiny_adapter(tmp_path / "adapter", base, base_model_name_or_path="/no/such/base")
    with pytest.raises(errors.InvalidPath, match=r"needs its base.*/no/such/base.*--adapter"):
        LLM(adapter)
    with pytest.raises(errors.InvalidPath, match="is no adapter"):
        LLM(base, adapters={"a": base})
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(adapter)
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(errors.UnsupportedModel, match="has an adapter too"):
        LLM(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(errors.UnsupportedModel, match="pickle"):
        LLM("no model is looked for", adapters={"a": adapter})


def test_a_model_of_ollamas_runs_with_its_adapter(tmp_path, store):
    adapter = as_gguf(tmp_path / "adapter.gguf", tiny_adapter(tmp_path / "adapter", tiny_folder()))
    add_to_ollama(store, "tuned/latest", model=tiny_gguf(), adapter=adapter.read_bytes())
    np.testing.assert_array_equal(logprobs("tuned"), logprobs(tiny_folder(), adapter))


def test_info_checks_an_adapter_against_its_base(tmp_path, base):
    adapter = tiny_adapter(tmp_path / "adapter", base)
    assert "on 14 matrices, of rank up to 4" in typed("info", adapter).out
    tiny_adapter(adapter, base, more=pair(Q))
    assert "another base" in typed("info", adapter).err
