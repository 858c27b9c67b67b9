"""Small random models, saved by sentence-transformers or transformers and run by both sides."""

import json

import pytest

from dunnock import LLM, PoolerConfig
from tests.pooling.folders import PAIR_PROMPT, TEXTS, close, with_yes_and_no
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy

EXACT = {"precision": "f32", "backend": "reference"}
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}Once\n\n"
)


def padded(folder):
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps({"pad_token": "<|endoftext|>", **settings}))
    return str(folder)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_modules_and_prompts(tmp_path, family, include_prompt):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    text_only = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    first = modules.Transformer(
        padded(tiny_model(tmp_path / "plain", family)),
        modality_config=text_only,
        module_output_name="token_embeddings",
        max_seq_length=40,
    )
    model = SentenceTransformer(
        modules=[
            first,
            modules.Pooling(64, modules.Pooling.POOLING_MODES, include_prompt=include_prompt),
            modules.Dense(384, 48),
            modules.LayerNorm(48),
            modules.Normalize(),
            modules.Dense(48, 24, bias=False, activation_function=torch.nn.GELU()),
        ],
        prompts={"query": "Once upon a time: ", "document": "the bird "},
        default_prompt_name="document",
        device="cpu",
    )
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", **EXACT) as llm:
        assert llm.max_model_len == 40
        for name in (None, "query"):
            ours = llm.embed(TEXTS, prompt_name=name, truncate_prompt_tokens=-1)
            close(ours, model.encode(TEXTS, prompt_name=name, batch_size=1))
        tokens = model.encode(TEXTS[0], output_value="token_embeddings")
        close(llm.encode(TEXTS[0], task="token_embed")[0], tokens)


def test_a_decoder_that_embeds_through_its_chat_template(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(padded(tiny_model(tmp_path / "plain", "qwen3")), device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", **EXACT) as llm:
        for prompt in (None, "Once"):
            close(llm.embed(TEXTS, prompt=prompt), model.encode(TEXTS, prompt=prompt, batch_size=1))


def test_a_yes_no_reranker_in_the_current_layout(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = with_yes_and_no(tiny_model(tmp_path / "plain", "qwen3"))
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    model = CrossEncoder(padded(folder), device="cpu", max_length=60)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = [("the bird", text) for text in TEXTS]
    with LLM(tmp_path / "saved", **EXACT) as llm:
        for prompt in (None, "Once"):
            ours = llm.score("the bird", TEXTS, prompt=prompt, truncate_prompt_tokens=-1)
            close(ours, model.predict(pairs, prompt=prompt, batch_size=1))


def test_a_cross_encoder_whose_head_is_made_of_modules(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    first = modules.Transformer(padded(tiny_model(tmp_path / "plain", "qwen3")))
    first.tokenizer.chat_template = PAIR_TEMPLATE
    last = modules.Dense(64, 1, activation_function=None, module_output_name="scores")
    model = CrossEncoder(modules=[first, modules.Pooling(64), last], device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", **EXACT) as llm:
        close(llm.score("x", TEXTS), model.predict([("x", text) for text in TEXTS], batch_size=1))


def test_qwen3_reranker_as_its_model_card_runs_it(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = with_yes_and_no(tiny_model(tmp_path / "Qwen3-Reranker-tiny", "qwen3"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    no_yes = tokenizer.convert_tokens_to_ids(["no", "yes"])
    with LLM(folder, **EXACT) as llm, torch.no_grad():
        for text in TEXTS[:3]:
            ids = tokenizer(PAIR_PROMPT.format("the bird", text), return_tensors="pt").input_ids
            close(llm.score("the bird", text), [model(ids).logits[0, -1, no_yes].softmax(0)[1]])


@pytest.mark.parametrize("labels", [1, 3])
def test_reward_models(tmp_path, labels):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    folder = tiny_model(tmp_path, "qwen3")
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels)
    torch.nn.init.normal_(model.score.weight, std=0.2)
    model.save_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder)(TEXTS[1], return_tensors="pt").input_ids
    with torch.no_grad():
        logits, steps = model(ids).logits[0], model.score(model.model(ids).last_hidden_state[0])
    with LLM(folder, **EXACT) as llm:
        close(llm.reward(TEXTS[1])[0], logits if labels == 1 else logits.softmax(0))
        close(
            llm.classify(TEXTS[1])[0].probs, logits.sigmoid() if labels == 1 else logits.softmax(0)
        )
    tag = int(ids[0, 1])
    steps = steps[ids[0] == tag]
    with LLM(folder, pooler_config=PoolerConfig(step_tag_id=tag), **EXACT) as llm:
        close(llm.reward(TEXTS[1])[0], steps if labels == 1 else steps.softmax(1))


def test_a_reward_model_whose_pad_token_ends_the_text(tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    folder = tiny_model(tmp_path, "llama", pad_token_id=2)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    torch.nn.init.normal_(model.score.weight, std=0.2)
    model.save_pretrained(folder)
    with LLM(folder, **EXACT) as llm, torch.no_grad():
        for ids in ([40, 2, 50, 60, 2, 2], [2, 2]):
            close(llm.reward(ids)[0], model(torch.tensor([ids])).logits[0])
