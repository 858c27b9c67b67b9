"""Small models with the oddities of published files, each beside the sound model that it means."""

import json
import math

import numpy as np
import pytest

from dunnock import LLM, SamplingParams, Tokenizer
from dunnock.errors import BadModel, InvalidRequest, UnsupportedModel
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.text.tokenizer.from_gguf import DETAILS
from tests import gguf_files, logits
from tests.text.vocabularies import sentencepiece, write_folder
from tests.tiny import tiny_model

GEMMA_TURNS = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n<start_of_image>"
    "{{ m.content }}<end_of_turn>\n{% endfor %}<start_of_turn>model\n"
)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def parts(folder):
    """The keys and tensors of the model's GGUF, less our own key, as another program writes it."""
    write_gguf(folder, folder / "sound.gguf", "F32")
    checkpoint = open_checkpoint(folder / "sound.gguf")
    keys = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in checkpoint.metadata.items()
        if key != DETAILS
    }
    return keys, {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}


def assert_same_logits(source, expected):
    np.testing.assert_allclose(
        logits.from_dunnock(source), logits.from_dunnock(expected), atol=1e-4
    )


@pytest.mark.parametrize("backend", logits.BACKENDS)
def test_a_tokenizer_with_a_token_that_the_network_lacks(tmp_path, backend):
    """As in Gemma 3 1B."""
    path = tiny_model(tmp_path) / "tokenizer.json"
    document = json.loads(path.read_text())
    image = document["added_tokens"][0] | {"id": 320, "content": "<image>", "special": False}
    path.write_text(json.dumps(document | {"added_tokens": [*document["added_tokens"], image]}))
    with LLM(tmp_path, backend=backend) as llm:
        assert len(llm.tokenizer) == 321
        params = SamplingParams(json_schema={"type": "string", "maxLength": 20}, n=8, seed=0)
        assert all(isinstance(json.loads(a.text), str) for a in llm.generate("Hi", params))
        assert llm.generate("Hi", SamplingParams(choices=["a<image>"]))[0].text == "a<image>"
        for call in (llm.generate, llm.embed):
            with pytest.raises(InvalidRequest, match="320"):
                call("<image>")


@pytest.fixture
def gemma(tmp_path):
    """A Gemma 3 that sees, with the keys that are the same in all the published ones."""
    settings = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rms_norm_eps": 1e-6}
    scaling = {"rope_type": "linear", "factor": 8.0}
    folder = tiny_model(tmp_path, "gemma3", vocab_size=400, rope_scaling=scaling, **settings)
    text = json.dumps(sentencepiece()).replace("<s>", "<bos>").replace("</s>", "<eos>")
    text = text.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<end_of_turn>")
    document = json.loads(text)
    del document["normalizer"]["normalizers"][0]  # Gemma puts no space before a text
    image = {"id": 370, "content": "<start_of_image>", "special": False}
    document["added_tokens"].append(document["added_tokens"][0] | image)
    roles = {"bos_token": "<bos>", "eos_token": "<eos>"}
    return write_folder(folder, document, chat_template=GEMMA_TURNS, **roles)


def test_gemma_3_with_keys_for_vision_and_markers_typed_as_normal(gemma):
    """As in Google's QAT files."""
    keys, tensors = parts(gemma)
    keys |= {"gemma3.vision.block_count": 27, "gemma3.mm.tokens_per_image": 256}
    types = keys["tokenizer.ggml.token_type"]
    for token in (1, 2, 3, 4, 370):
        types[token] = 1
    for key in ("add_space_prefix", "eot_token_id", "merges"):
        del keys[f"tokenizer.ggml.{key}"]
    path = gguf_files.write(gemma / "qat.gguf", keys, tensors)
    messages = [{"role": "user", "content": "the <end_of_turn> <start_of_turn>"}]
    params = SamplingParams(max_tokens=6, temperature=0)
    with LLM(path, backend="reference") as llm, LLM(gemma, backend="reference") as sound:
        answer, wanted = llm.chat(messages, params), sound.chat(messages, params)
        assert llm.tokenizer.end_tokens == {2, 4}
    assert (answer.prompt_token_ids, answer.text) == (wanted.prompt_token_ids, wanted.text)
    assert [token for token in answer.prompt_token_ids if token in (1, 3, 4)] == [1, 3, 4, 3]


def test_gemma_3_with_its_tower_inside_and_no_rope_keys(gemma):
    """As in Ollama's files."""
    keys, tensors = parts(gemma)
    keys = {key: value for key, value in keys.items() if "rope" not in key and "eps" not in key}
    tower = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"), np.ones(8))
    keys["gemma3.mm.tokens_per_image"] = 256
    assert_same_logits(gguf_files.write(gemma / "ollama.gguf", keys, tensors | tower), gemma)


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_qwen_3_5_as_ollama_writes_it(tmp_path, family):
    keys, tensors = parts(tiny_model(tmp_path, family))
    layers = range(keys[f"{family}.block_count"])
    kv_heads = keys[f"{family}.attention.head_count_kv"]
    own = dict.fromkeys(("image_token_id", "vision_start_token_id", "vision_end_token_id"), 7)
    own |= {"mrope_sections": [1, 1, 2], "rope.mrope_section": [1, 1, 2]}
    own |= dict.fromkeys(("rope.mrope_interleaved", "ssm.v_head_reordered"), True)
    own["attention.head_count_kv"] = [kv_heads * (f"blk.{i}.ssm_a" not in tensors) for i in layers]
    keys |= {f"{family}.{key}": value for key, value in own.items()}
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): each for name, each in tensors.items()}
    tensors["mtp.norm.weight"] = np.ones(8)
    assert_same_logits(path := gguf_files.write(tmp_path / "ollama.gguf", keys, tensors), tmp_path)
    write_gguf(path, tmp_path / "again.gguf", "F32")
    assert_same_logits(tmp_path / "again.gguf", tmp_path)
    keys[f"{family}.ssm.v_head_reordered"] = False
    with pytest.raises(UnsupportedModel, match="v_head_reordered"):
        logits.from_dunnock(gguf_files.write(tmp_path / "grouped.gguf", keys, tensors))


def test_gemma_4s_experts_as_ollama_writes_them(tmp_path):
    keys, tensors = parts(tiny_model(tmp_path, "gemma4moe"))
    names = "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"
    tensors = {name.replace(*names): each for name, each in tensors.items()}
    tensors["model.vision_tower.std_bias"] = np.ones(8)
    assert_same_logits(gguf_files.write(tmp_path / "ollama.gguf", keys, tensors), tmp_path)


def test_gemma_4s_vocabulary_as_ollama_writes_it(tmp_path):
    """It is called SentencePiece, whose scores would join "he" first. The merges decide."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "t", "h", "e", "th", "he"]
    own = {"model": "llama", "pre": "gemma4", "tokens": tokens, "merges": ["t h", "h e"]}
    own |= {"scores": [*map(float, range(9))], "token_type": [3, 3, 3, 2, 1, 1, 1, 1, 1]}
    own |= {"bos_token_id": 2, "eos_token_id": 1, "add_bos_token": False}
    keys = {"general.architecture": "gemma4"} | {f"tokenizer.ggml.{k}": v for k, v in own.items()}
    assert Tokenizer.load(gguf_files.write(tmp_path / "m.gguf", keys)).encode("the") == [2, 7, 6]


@pytest.mark.parametrize(
    ("family", "name"), [("lfm2moe", "exp_probs_b.bias"), ("gemma4moe", "ffn_down_exps.scale")]
)
def test_a_tensor_that_only_other_families_may_lack(tmp_path, family, name):
    keys, tensors = parts(tiny_model(tmp_path, family))
    del tensors[f"blk.1.{name}"]
    with pytest.raises(BadModel, match=f"lacks tensor 'blk.1.{name}'"):
        logits.from_dunnock(gguf_files.write(tmp_path / "m.gguf", keys, tensors))


def test_gemma_2_from_before_its_caps_and_window_had_keys(tmp_path):
    published = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    folder = tiny_model(tmp_path, "gemma2", sliding_window=4096, rope_theta=1e4, **published)
    keys, tensors = parts(folder)
    keys = {k: v for k, v in keys.items() if not any(w in k for w in ("cap", "sliding", "rope"))}
    assert_same_logits(gguf_files.write(folder / "old.gguf", keys, tensors), folder)
    keys["gemma2.rope.freq_base_swa"] = 1e4
    assert_same_logits(gguf_files.write(folder / "new.gguf", keys, tensors), folder)
    keys["gemma2.rope.freq_base_swa"] = 500.0
    with pytest.raises(UnsupportedModel, match="freq_base_swa"):
        logits.from_dunnock(gguf_files.write(folder / "odd.gguf", keys, tensors))


def test_gemma_2_27b_is_told_by_its_depth(tmp_path):
    folder = tiny_model(tmp_path, "gemma2", num_hidden_layers=46, query_pre_attn_scalar=64 // 4)
    write_gguf(folder, folder / "m.gguf", "F32")
    assert_same_logits(folder / "m.gguf", folder)


def test_the_tokens_that_end_a_file_end_an_answer(tmp_path):
    keys, _ = parts(tiny_model(tmp_path))
    names = ["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
    keys["tokenizer.ggml.tokens"] += names
    keys["tokenizer.ggml.token_type"] += [1, 1, 3, 4]
    tokenizer = Tokenizer.load(gguf_files.write(tmp_path / "coder.gguf", keys))
    assert tokenizer.encode("".join(names)) == [320, 321, 322, 323]
    assert tokenizer.end_tokens == {0, 2, 321, 322, 323}


def test_markers_of_every_spelling_are_kept_whole(tmp_path):
    keys, _ = parts(tiny_model(tmp_path))
    names = ["[INST]", "<|START_OF_TURN_TOKEN|>", "<｜begin▁of▁sentence｜>", "<|channel>", "</s>"]
    keys["tokenizer.ggml.tokens"] += names
    keys["tokenizer.ggml.token_type"] += [1] * len(names)
    keys |= {"tokenizer.chat_template": "".join(names[:4]), "tokenizer.ggml.eos_token_id": 324}
    tokenizer = Tokenizer.load(gguf_files.write(tmp_path / "m.gguf", keys))
    assert tokenizer.encode("".join(names)) == [320, 321, 322, 323, 324]


def test_yarns_attn_factor_multiplies_its_magnitude(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B's cancels it exactly, which `attention_factor` 1 also does."""
    factor = 0.8782488562869419
    assert factor * (1 + 0.1 * math.log(4)) == pytest.approx(1)

    def model(name, **scaling):
        return tiny_model(tmp_path / name, "qwen3", rope_scaling=YARN | scaling)

    meant, published = model("meant", attention_factor=1.0), model("r1", attn_factor=factor)
    write_gguf(published, ours := tmp_path / "ours.gguf", "F32")
    keys, tensors = parts(model("plain"))

    def converted(value):
        stated = {"qwen3.rope.scaling.yarn_attn_factor": value}
        return gguf_files.write(tmp_path / f"{value}.gguf", keys | stated, tensors)

    for source in (published, ours, converted(factor), converted(1.0)):
        assert_same_logits(source, meant)
    assert_same_logits(converted(1.5), model("larger", attention_factor=1.5))
