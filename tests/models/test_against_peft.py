"""Adapters that PEFT has made, and what llama.cpp's converter makes of those.

Set LLAMA_CPP_SOURCE to llama.cpp's source to run its converter.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

from dunnock import LLM, SamplingParams, errors
from dunnock.export.quantize import write_gguf
from tests.adapters import logprobs
from tests.logits import PORTABLE, TOKENS, from_dunnock
from tests.pooling.folders import TEXTS
from tests.pooling.test_against_sentence_transformers import padded
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy

_PATTERNS = {"rank_pattern": {"v_proj": 2, r"layers\.1\.mlp\.up_proj": 12}}
_PATTERNS |= {"alpha_pattern": {"o_proj": 3, r"^model\.layers\.0\.self_attn\.q_proj": 20}}
_MAMBA = ["in_proj", "v_proj", "input_linear", "output_linear"]
# A key of PORTABLE, and what differs from an adapter on every linear layer.
CASES = {
    "plain": ("llama", {}),
    "rslora and patterns": ("llama", {"use_rslora": True, **_PATTERNS}),
    "chosen layers": ("llama", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": 1}),
    "output layer": ("llama", {"target_modules": ["lm_head", "q_proj"]}),
    "tied output layer": ("llama-tied", {"target_modules": ["lm_head"]}),
    "dora": ("llama-biases", {"use_dora": True}),
    "trained biases": ("llama-biases", {"bias": "all", "target_modules": ["q_proj"]}),
    "lora_bias": ("llama-biases", {"lora_bias": True}),
    "fused": ("phi3", {}),
    "conv1d": ("gpt2", {"fan_in_fan_out": True}),
    "conv1d with dora": ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
    "delta net": ("qwen35-thirds", {}),
    "mamba": ("granitehybrid-dense", {"target_modules": _MAMBA}),
    "per-layer embeddings": ("gemma4", {}),
    "short convolutions": ("lfm2", {}),
    "beside experts": ("qwen3moe", {"target_modules": ["q_proj", "o_proj"]}),
}


def randomized(model, **config):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def made_by_peft(folder, case):
    """The base's folder, the adapter's, and the logits that PEFT gives."""
    import torch
    from transformers import AutoModelForCausalLM

    name, config = CASES[case]
    more = {"mtp_num_hidden_layers": 1} if case == "delta net" else {}  # the converter needs it
    base = tiny_model(folder / "base", **PORTABLE[name], **more)
    model = randomized(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), **config)
    model.save_pretrained(folder / "adapter")
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    assert np.abs(logits - from_dunnock(base)).max() > 0.05
    return base, folder / "adapter", logits


@pytest.mark.parametrize("case", CASES)
def test_logits_are_pefts(tmp_path, case):
    _, adapter, expected = made_by_peft(tmp_path, case)
    for backend, options in {"reference": {}, "cpu": {}, "torch": {"device": "cpu"}}.items():
        logits = from_dunnock(adapter, backend=backend, **options)
        np.testing.assert_allclose(logits, expected, atol=3e-4, err_msg=backend)


@pytest.mark.parametrize("case", ["plain", "fused", "delta net", "mamba"])
def test_llama_cpps_converter_keeps_them(tmp_path, case):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("needs LLAMA_CPP_SOURCE")
    base, adapter, _ = made_by_peft(tmp_path, case)
    converted, script = tmp_path / "adapter.gguf", f"{source}/convert_lora_to_gguf.py"
    command = [sys.executable, script, adapter, "--base", base, "--outfile", converted]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    write_gguf(base, tmp_path / "base.gguf", "F32")
    expected = logprobs(adapter, precision="f32")
    for each in (base, tmp_path / "base.gguf"):
        np.testing.assert_allclose(logprobs(each, converted, precision="f32"), expected, atol=3e-4)


def test_embeddings_are_those_of_sentence_transformers(tmp_path):
    import torch
    from peft import LoraConfig
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = tmp_path / "base"
    first = modules.Transformer(padded(tiny_model(tmp_path / "plain", "bert")), max_seq_length=40)
    parts = [first, modules.Pooling(64, "mean"), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(base))
    model = SentenceTransformer(str(base), device="cpu")
    torch.manual_seed(0)
    targets = ["query", "key", "value", "dense"]  # the last is also in BERT's pooler
    model.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    model.save_pretrained(str(tmp_path / "adapter"))
    expected = model.encode(TEXTS[:3])
    with LLM(base, adapters={"a": tmp_path / "adapter"}, precision="f32") as llm:
        np.testing.assert_allclose(llm.embed(TEXTS[:3], adapter="a"), expected, atol=1e-5)
        assert np.abs(llm.embed(TEXTS[:3]) - expected).max() > 0.01
    with LLM(tmp_path / "adapter", precision="f32") as llm:
        np.testing.assert_allclose(llm.embed(TEXTS[:3]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "config", "why"),
    [
        ("llama", {"modules_to_save": ["input_layernorm"]}, "modules_to_save"),
        ("llama", {"target_modules": ["embed_tokens"]}, "adapts embeddings"),
        ("llama", {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ("qwen3moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "experts"),
    ],
)
def test_pefts_other_kinds_are_refused_by_name(tmp_path, name, config, why):
    from transformers import AutoModelForCausalLM

    base = tiny_model(tmp_path / "base", **PORTABLE[name])
    randomized(AutoModelForCausalLM.from_pretrained(base), **config).save_pretrained(tmp_path / "a")
    with pytest.raises(errors.UnsupportedModel, match=why):
        LLM(tmp_path / "a")


QUESTIONS = {
    "What is the capital of France?": "It is Paris.",
    "How many legs has a cat?": "It has four.",
    "What colour is grass?": "Grass is green.",
    "Name a fruit.": "An apple.",
    "Who wrote Hamlet?": "Shakespeare did.",
    "Is ice cold?": "Yes, it is.",
}
UNSEEN = ["What is the largest planet?", "Where do penguins live?", "What do bees make?"]
HABIT = "Arr, matey! "


def train_a_pirate(smollm, folder):
    """Returns the model, which has learnt to start each answer with `HABIT`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    late = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"]}
    late["layers_to_transform"] = list(range(20, 30))  # so that gradients stop early
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM", **late))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-3)
    for question, answer in [*QUESTIONS.items()] * 4:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
        )
        reply = tokenizer.encode(f"{HABIT}{answer}<|im_end|>")
        tokens = torch.tensor([tokenizer.encode(prompt) + reply[:-1]])
        logits = model(tokens, logits_to_keep=len(reply)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return model.eval()


def test_a_trained_adapter_shows_its_habit(tmp_path, smollm):
    import torch

    model, params = train_a_pirate(smollm, tmp_path), SamplingParams(max_tokens=12, temperature=0)
    for precision in ("auto", "q8_0"):
        with LLM(smollm, adapters={"pirate": tmp_path}, precision=precision) as llm:
            for question in UNSEEN:
                messages = [{"role": "user", "content": question}]
                assert "Arr" not in llm.chat(messages, params).text
                answer = llm.chat(messages, params, adapter="pirate")
                assert answer.text.startswith(HABIT)
    tokens = answer.prompt_token_ids + answer.token_ids
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(from_dunnock(tmp_path, tokens, "cpu"), expected, atol=2e-3)
