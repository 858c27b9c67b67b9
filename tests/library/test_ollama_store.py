"""Ollama's models under their own names, with what its store keeps beside each GGUF."""

import json

import numpy as np
import pytest

from dunnock import LLM, ModelConfig, SamplingParams
from dunnock.errors import BadModel, InvalidPath, InvalidRequest, UnsupportedModel
from dunnock.export.quantize import write_gguf
from dunnock.formats.checkpoint import open_checkpoint
from dunnock.formats.ollama_layouts import in_usual_layout
from dunnock.formats.ollama_templates import fitting_template
from dunnock.library.entries import ModelEntry
from dunnock.text.jinja.sandbox import Template
from tests import gguf_files, talking
from tests.contexts import feed, new_context, random_tokens
from tests.library.stores import add_to_ollama, rewritten, tiny_gguf
from tests.tiny import tiny_model

CHATML = "<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\n"


def said(*texts):
    """A message for each text, whose first letter gives its role."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[text[0]], "content": text} for text in texts]


def load(name):
    return ModelConfig(backend="reference").load(name)


def test_a_name_is_read_as_ollama_reads_it(store):
    for seed, name in enumerate(("tiny/latest", "tiny/1b", "me/tiny/latest", "hf.co/a/b/Q8_0")):
        add_to_ollama(store, name, model=tiny_gguf(), system=f"number {seed}")
    names = {
        "tiny": 0, "Tiny:latest": 0, "ollama://tiny": 0, "library/tiny": 0,
        "registry.ollama.ai/library/tiny:1B": 1, "me/tiny": 2, "hf.co/a/b:q8_0": 3,
    }  # fmt: skip
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    for name, seed in names.items():
        assert f"number {seed}" in load(name).chat_template.render(said("u"))
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before
    with pytest.raises(InvalidPath, match="store has no model tiny:7b"):
        load("ollama://tiny:7b")


def test_a_path_and_the_hubs_cache_keep_their_meaning(store, own_hub, tmp_path, monkeypatch):
    own_hub.publish({"a-Q8_0.gguf": tiny_gguf()})
    load("org/repo")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").write_bytes(tiny_gguf())
    for name in ("org/repo", "tiny"):
        add_to_ollama(store, f"{name}/latest", model=tiny_gguf(), system="Ollama's")
        assert "Ollama's" not in load(name).chat_template.render(said("u"))


def test_its_system_prompt_messages_and_parameters_are_defaults(store, tmp_path):
    parameters = {"temperature": 1.3, "seed": 5, "num_predict": 9, "repeat_penalty": 1.5}
    parameters |= {"top_k": 20.0, "num_ctx": 64, "num_gpu": 1, "stop": ["e"]}
    opening = {"system": "s own", "messages": said("u example", "a example")}
    add_to_ollama(store, "tiny/latest", model=tiny_gguf(), params=parameters, **opening)
    (path := tmp_path / "plain.gguf").write_bytes(tiny_gguf())
    same = {"temperature": 1.3, "seed": 5, "max_tokens": 9, "repetition_penalty": 1.5, "top_k": 20}
    with LLM("tiny", backend="reference") as llm, LLM(path, backend="reference") as plain:
        whole = said("s own", "u example", "a example", "u")
        assert (
            llm.chat(said("u")).token_ids
            == plain.chat(whole, SamplingParams(**same, stop="e")).token_ids
        )
        own = {"temperature": 0, "max_tokens": 12, "stop": "zzz"}
        answer = llm.chat(said("s other", "u"), SamplingParams(**own))
        expected = plain.chat(said("s other") + whole[1:], SamplingParams(**same | own))
        assert (answer.prompt_token_ids, answer.text) == (expected.prompt_token_ids, expected.text)
        assert llm.chat(said("u"), SamplingParams(choices=["eve"])).text == "eve"


# What Ollama 0.24 renders from each of these, with `_debug_render_only`.
RENDERED = {
    "{{- if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n{{ end }}{{ if .Prompt }}"
    "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n{{ end }}<|im_start|>assistant\n{{ .Response }}"
    "<|im_end|>\n": "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nu1<|im_end|>\n"
    "<|im_start|>assistant\na<|im_end|>\n<|im_start|>user\nu2\n\nu3<|im_end|>\n"
    "<|im_start|>assistant\n",
    "{{ .System }}\nUSER: {{ .Prompt }}\nASSISTANT: ": "s\nUSER: u1\nASSISTANT: a\n"
    "USER: u2\n\nu3\nASSISTANT: ",
}


@pytest.mark.parametrize("go_template", RENDERED)
def test_a_template_for_one_exchange_is_translated(store, go_template):
    add_to_ollama(store, "bare/latest", model=tiny_gguf(has_template=False), template=go_template)
    assert (
        load("bare").chat_template.render(said("s", "u1", "a", "u2", "u3")) == RENDERED[go_template]
    )


def test_the_text_of_a_template_stays_text():
    source = fitting_template(
        '{% x %} "\\ {#\t{{ .Prompt -}} \n {{ if .System }}S{{ else }}N{{end}}', ()
    )
    variables = {"messages": said("u"), "add_generation_prompt": True}
    assert Template(source).render(variables) == '{% x %} "\\ {#\tuN'


@pytest.mark.parametrize(
    ("has_template", "go_template", "expected"),
    [
        (True, "Q: {{ .Prompt }}", "Q: u"),
        (True, "{{ range .Messages }}[INST]{{ end }}", CHATML),
        (True, "{{ .Prompt }}", CHATML),
        (False, "{{ .Prompt }}", CHATML),  # its vocabulary has <|im_start|>
        (False, "{{ range .Messages }}[INST]{{ end }}", "[INST] u[/INST]"),
    ],
)
def test_which_template_is_used(store, has_template, go_template, expected):
    add_to_ollama(store, "tiny/latest", model=tiny_gguf("F32", has_template), template=go_template)
    assert load("tiny").chat_template.render(said("u")) == expected


def test_a_ggufs_template_that_takes_tools_is_kept():
    assert fitting_template("Q: {{ .Prompt }}", (), talking.THINKER) is None


def test_an_unknown_format_is_refused_with_a_way_out_that_works(store):
    go_template = "{{ range .Messages }}### {{ .Content }}{{ end }}"
    add_to_ollama(store, "odd/latest", model=tiny_gguf(has_template=False), template=go_template)
    few = SamplingParams(max_tokens=2)
    with LLM("odd", backend="reference") as llm:
        assert llm.generate("Hello", few)
        with pytest.raises(InvalidRequest, match=r"no chat template.*chat_template in the config"):
            llm.chat(said("u"), few)
    options = {"backend": "reference", "chat_template": "### {{ messages[0].content }}"}
    with ModelEntry("odd", "odd", options).load(LLM) as llm:
        assert llm.tokenizer.decode(llm.chat(said("u"), few).prompt_token_ids) == "### u"


CITY = {"type": "object", "required": ["city"]}
CITY["properties"] = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "integer"},
}
CITY["properties"] |= {"tags": {"type": "array", "items": {"type": "string"}}}
CITY["properties"] |= {"unit": {"type": "string", "enum": ["c", "f"]}}
TOOLS = [
    talking.tool("weather", CITY, description="Today's."),
    talking.tool("now", {}, description="Time."),
]
CALL = {"role": "assistant", "content": "", "thinking": "Ask."}
CALL["tool_calls"] = [{"function": {"name": "weather", "arguments": {"city": "Oban"}}}]
ROUND = [CALL, {"role": "tool", "content": "wet"}]
TALK = said("s", "u", "a", "u2")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "markers", "variables"),
    [
        ("gemma2", "<start_of_turn>", {"messages": TALK[1:]}),
        ("gemma4", "<|turn>", {"enable_thinking": True}),
        ("gemma4", "<|turn>", {"enable_thinking": True, "messages": TALK[1:]}),
        ("granite", "<|start_of_role|>", {}),
        ("phi", "<|assistant|> <|end|>", {}),
        ("qwen3", "<|im_start|> </think>", {}),
        ("gpt-oss", "<|channel|> <|message|>", {"reasoning_effort": "low"}),
        ("gpt-oss", "<|channel|> <|message|>", {"tools": TOOLS, "messages": said("u") + ROUND}),
        (
            "gpt-oss",
            "<|channel|> <|message|>",
            {"tools": TOOLS, "messages": TALK + ROUND + TALK[2:]},
        ),
    ],
)
@pytest.mark.parametrize("template", ["published"], indirect=True)
def test_a_recognised_format_equals_the_published_template(template, name, markers, variables):
    given = {"messages": TALK, "tools": None, "add_generation_prompt": True, "bos_token": ""}
    expected = Template(template(name)).render(given | variables)
    for source in (
        fitting_template("", markers.split()),
        fitting_template("{{ .X }}" + markers, ()),
    ):
        assert Template(source).render(given | variables) == expected


def test_gpt_oss_with_no_template_reasons_and_calls_tools(store, tmp_path, monkeypatch):
    folder = talking.talker(tmp_path / "oss", markers="special", spellings=talking.HARMONY)
    write_gguf(folder, first := tmp_path / "first.gguf", "F32")
    data = rewritten(
        first, tmp_path / "bare.gguf", lambda m: {k: m[k] for k in m if "template" not in k}
    )
    add_to_ollama(store, "oss/latest", model=data)
    answer = "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary "
    answer += 'to=functions.weather <|constrain|>json<|message|>{"city":"Oban"}<|call|>'
    with LLM("oss", backend="reference") as llm:
        talking.script(monkeypatch, llm.tokenizer, answer)
        reply = llm.chat(said("u"), tools=TOOLS)
    assert reply.reasoning == "Ask." and json.loads(reply.tool_calls[0].arguments) == {
        "city": "Oban"
    }


def test_ollamas_layout_of_gpt_oss_gives_the_same_logits(tmp_path):
    """The keys and names are those that `ollama create` 0.24 writes."""

    def keys(metadata):
        absent = ("rope.scaling.type", "expert_feed_forward_length", "yarn")
        own = {k.replace("gpt-oss", "gptoss"): v for k, v in metadata.items()}
        own = {key: value for key, value in own.items() if not any(word in key for word in absent)}
        return own | {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}

    def name(own):
        own = own.replace("attn_output", "attn_out").replace("attn_sinks.weight", "attn_sinks")
        return own.replace("post_attention_norm", "ffn_norm")

    write_gguf(tiny_model(tmp_path / "oss", "gpt-oss"), usual := tmp_path / "usual.gguf", "F32")
    rewritten(usual, ollamas := tmp_path / "ollama.gguf", keys, name)
    logits = [feed(new_context(load(path)), random_tokens(90)) for path in (usual, ollamas)]
    np.testing.assert_array_equal(*logits)


def test_ollamas_layout_of_embedding_gemma_gives_the_same_vectors(tmp_path):
    folder = tiny_model(tmp_path / "gemma", "gemma3", use_bidirectional_attention=True)
    write_gguf(folder, first := tmp_path / "first.gguf", "F32")
    stand_ins = {"dense_2.weight": (96, 64), "dense_3.weight": (64, 96)}
    checkpoint, random = open_checkpoint(first), np.random.default_rng(0)
    tensors = {name: tensor.floats() for name, tensor in checkpoint.tensors.items()}
    tensors |= {name: random.normal(size=shape) for name, shape in stand_ins.items()}
    usual = gguf_files.write(tmp_path / "usual.gguf", checkpoint.metadata, tensors)
    names = {"dense_2.weight": "dense.0.weight", "dense_3.weight": "dense.1.weight"}
    names["output_norm.weight"] = "norm.weight"

    def keys(metadata):
        own = {key.replace("gemma-embedding", "gemma3"): value for key, value in metadata.items()}
        return own | {"general.architecture": "gemma3"}

    rewritten(usual, ollamas := tmp_path / "ollama.gguf", keys, lambda own: names.get(own, own))
    vectors = [LLM(path, backend="reference").embed("Hello world") for path in (usual, ollamas)]
    np.testing.assert_array_equal(*vectors)


def test_an_early_llama_3_gets_its_pre_tokenizer():
    tokens = [*["a"] * 128006, "<|start_header_id|>"]
    for own, expected in ((tokens, "llama-bpe"), (tokens[1:], None)):
        metadata = {"general.architecture": "llama", "tokenizer.ggml.tokens": own}
        in_usual_layout(metadata, {})
        assert metadata.get("tokenizer.ggml.pre") == expected


@pytest.mark.parametrize(
    ("layers", "error", "cause"),
    [
        ({}, UnsupportedModel, "cloud"),
        ({"tensor": b"1"}, UnsupportedModel, "not stored as GGUF"),
        ({"model": None, "adapter": b"1"}, UnsupportedModel, "LoRA"),
        ({"model": None, "params": "[1]"}, BadModel, "manifest of tiny is damaged"),
        ({"model": None, "params": {"top_p": 7}}, BadModel, "top_p"),
    ],
)
def test_what_cannot_run_is_named(store, layers, error, cause):
    add_to_ollama(
        store, "tiny/latest", **{kind: data or tiny_gguf() for kind, data in layers.items()}
    )
    with pytest.raises(error, match=cause):
        load("tiny")


def test_a_manifest_names_only_blobs_of_its_store(store):
    path = add_to_ollama(store, "tiny/latest", model=tiny_gguf())
    next(store.glob("blobs/*")).rename(store / "outside")
    with pytest.raises(InvalidPath, match="pull it again"):
        load("tiny")
    path.write_text(path.read_text().replace("sha256:", "../outside/"))
    with pytest.raises(BadModel, match="not a digest"):
        load("tiny")
