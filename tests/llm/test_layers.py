"""The hidden states of any layer."""

import asyncio
from importlib.util import find_spec

import numpy as np
import pytest
from safetensors.numpy import load_file

from dunnock import LLM, AsyncLLM, SamplingParams
from dunnock.errors import InvalidRequest
from dunnock.export.quantize import write_gguf
from tests import logits
from tests.models.test_encoders import FAMILIES, make
from tests.pooling.folders import TEXTS, classifier, close, embedder, opened, unit
from tests.tiny import tiny_model
from tests.vision.oracles import Oracle

TOKENS = logits.TOKENS
GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
DECODERS = """llama mistral qwen2 qwen3 qwen35 gemma2 gemma3 gemma4 gemma4-dense lfm2 phi3 granite
    smollm3 ministral3 gpt2 mixtral qwen3moe qwen35moe gemma4moe lfm2moe granitemoe granitehybrid
    gpt-oss-truncated"""


def states(llm, layer, text=TOKENS, **options):
    return llm.encode(text, task="token_embed", layer=layer, **options)[0]


@pytest.mark.parametrize("backend", logits.BACKENDS)
def test_they_run_from_the_embeddings_to_the_final_states(tmp_path, backend):
    folder = tiny_model(tmp_path, num_hidden_layers=3)
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    with LLM(folder, backend=backend, precision="f32") as llm:
        each = [states(llm, layer) for layer in range(4)]
        np.testing.assert_array_equal(each[0], table[TOKENS])
        final = llm.encode(TOKENS, task="token_embed", use_activation=False)[0]
        np.testing.assert_array_equal(each[3], final)
        assert not np.allclose(each[1], each[2], atol=0.01)
        for layer in range(-4, 0):
            np.testing.assert_array_equal(llm.encode(TOKENS, layer=layer)[0], each[layer])
        close(states(llm, 1, use_activation=True, dimensions=8), unit(each[1][:, :8]))
        close(llm.encode(TOKENS, task="embed", layer=2)[0], each[2][-1])


def test_dense_modules_and_heads_have_no_part(tmp_path):
    dense = np.ones((8, 64), np.float32)
    with opened(embedder(tmp_path / "embedder", dense=dense)) as llm:
        mean = states(llm, 1, "Hello").mean(axis=0)
        close(llm.encode("Hello", task="embed", layer=1)[0], mean)
    with opened(classifier(tmp_path / "labeller", "abc", "Token")) as llm:
        assert states(llm, -1, [5, 6, 7]).shape == (3, 64)


@pytest.mark.parametrize("layer", [3, -4, 1.0, True, "1"])
def test_a_layer_that_the_model_lacks_is_refused(tmp_path, layer):
    with opened(tiny_model(tmp_path, num_hidden_layers=2)) as llm:
        with pytest.raises(InvalidRequest, match="layer must be a whole number from -3 to 2"):
            states(llm, layer)
        with pytest.raises(InvalidRequest, match="layer is for the tasks embed and token_embed"):
            llm.encode("x", task="token_classify", layer=0)


@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma4"])
def test_other_requests_keep_their_bits_and_the_prefix_cache_stays_right(tmp_path, family):
    folder, tag = tiny_model(tmp_path, family), TOKENS[-1]
    with LLM(folder) as llm:
        [answer] = llm.generate(TOKENS, GREEDY)
        alone = [states(llm, layer) for layer in (0, 1, 2)]

    async def together():
        async with AsyncLLM(folder) as llm:
            calls = [llm.encode(TOKENS, layer=layer) for layer in (0, 1, 2, 1, 0)]
            return await asyncio.gather(llm.generate(TOKENS, GREEDY), *calls)

    [beside], *found = asyncio.run(together())
    assert beside.logprobs == answer.logprobs
    for layer, [rows] in zip((0, 1, 2, 1, 0), found, strict=True):
        np.testing.assert_array_equal(rows, alone[layer])

    # A request that wants only its last rows leaves its pages in the cache, and takes from it.
    with LLM(folder, pooler_config={"step_tag_id": tag}) as llm:
        for _ in range(2):
            np.testing.assert_array_equal(states(llm, 1), alone[1][np.equal(TOKENS, tag)])
        [after] = llm.generate(TOKENS, GREEDY)
    assert after.logprobs == answer.logprobs
    assert after.cached_tokens or family != "llama"


def test_a_text_of_several_steps(tmp_path):
    folder = tiny_model(tmp_path, "qwen35", max_position_embeddings=4096)
    with LLM(folder) as llm:
        rows = states(llm, 1, TOKENS * 30)
        assert rows.shape == (30 * len(TOKENS), 64)
        np.testing.assert_array_equal(rows[: len(TOKENS)], states(llm, 1))


def assert_equal_to_transformers(source, model, tokens, backends=(*logits.BACKENDS, "torch")):
    import torch

    with torch.no_grad():
        expected = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    for backend in backends:
        with LLM(source, backend=backend, device="cpu", precision="f32") as llm:
            for layer, theirs in enumerate(expected):
                ours, theirs = states(llm, layer, tokens), theirs[0].numpy()
                scale = abs(theirs).max(axis=1, keepdims=True).clip(1)  # inner states are unnormed
                np.testing.assert_allclose(ours / scale, theirs / scale, atol=2e-4)
            with pytest.raises(InvalidRequest):
                states(llm, len(expected), tokens)


@pytest.mark.heavy
@pytest.mark.parametrize("name", DECODERS.split())
def test_decoders_against_transformers(tmp_path, name):
    from transformers import AutoModelForCausalLM

    folder = tiny_model(tmp_path, **logits.PORTABLE[name])
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_equal_to_transformers(folder, model, TOKENS)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", [*(f"{each}Model" for each in FAMILIES), "EmbeddingGemma", "BertForTokenClassification"]
)
def test_encoders_against_transformers(tmp_path, name):
    assert_equal_to_transformers(tmp_path, make(tmp_path, name), TOKENS)


@pytest.mark.heavy
def test_a_decoder_that_adds_images_between_its_layers_against_transformers(tmp_path):
    assert_equal_to_transformers(tmp_path, Oracle(tmp_path, "qwen3vl").model, TOKENS)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_published_models_against_transformers(name):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(TEXTS[1])["input_ids"]
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    assert_equal_to_transformers(name, model, tokens, ["cpu"])


@pytest.mark.heavy
@pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs llama-cpp-python")
def test_llama_cpp_gives_only_the_last(tmp_path):
    write_gguf(tiny_model(tmp_path), path := tmp_path / "model.gguf", "F32")
    with LLM(path, backend="llamacpp", threads=1) as llm, opened(path) as reference:
        np.testing.assert_allclose(states(llm, -1), states(reference, -1), atol=0.05)
        with pytest.raises(
            InvalidRequest, match=r"the llamacpp backend gives only .*--backend cpu"
        ):
            states(llm, 1)
