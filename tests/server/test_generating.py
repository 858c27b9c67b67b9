import asyncio

import pytest

from dunnock import SamplingParams
from dunnock.errors import InvalidRequest
from dunnock.library.entries import ModelEntry
from dunnock.server.models import Models, ServedModel
from tests.server.serving import CHAT, HELLO, TEXT, error_of, serving, until
from tests.tiny import tiny_model

# The client marks its text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"temperature": 0, "max_tokens": 8}
USAGE = {"stream_options": {"include_usage": True}}
SETTINGS = [
    {"temperature": 0},
    {"seed": 1, "temperature": 1.5, "top_k": 5},
    {"seed": 2, "temperature": 1, "top_p": 0.5, "min_p": 0.1},
    {"temperature": 0, "logit_bias": {"70": 6}, "frequency_penalty": 1.5},
    {"temperature": 0, "logit_bias": {"70": 3}, "presence_penalty": 2, "repetition_penalty": 2},
    {"temperature": 0, "logit_bias": {"2": 100}},
    {"temperature": 0, "logit_bias": {"2": 100}, "ignore_eos": True},
    {"temperature": 0, "logit_bias": {"2": 100}, "min_tokens": 3},
    {"temperature": 0, "logit_bias": {"70": 100}, "stop_token_ids": [70]},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_openai_client_gets_what_the_library_gives(served, llm, settings):
    params = SamplingParams(max_tokens=12, **settings)
    given = {"model": "any", "max_tokens": 12, "extra_body": settings}

    expected = llm.chat(HELLO, params)
    reply = served.client.chat.completions.create(messages=HELLO, **given)
    assert reply.choices[0].message.content == expected.text
    assert reply.choices[0].finish_reason == expected.finish_reason
    assert reply.usage.completion_tokens == len(expected.token_ids)
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    with served.client.chat.completions.stream(messages=HELLO, **given) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] in (
        ["assistant"],
        ["assistant", None],
    )

    [expected] = llm.generate("Once upon", params)
    reply = served.client.completions.create(prompt="Once upon", **given)
    assert reply.choices[0].text == expected.text
    chunks = list(served.client.completions.create(prompt="Once upon", stream=True, **given))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    endings = [chunk.choices[0].finish_reason for chunk in chunks]
    assert endings == [None] * (len(expected.token_ids) - 1) + [expected.finish_reason]


@pytest.mark.parametrize("scored", [False, True])
def test_replies_and_chunks_follow_the_specification(served, conforms, scored):
    chat = {"messages": HELLO, "n": 2, **GREEDY, "logprobs": scored, "top_logprobs": 3 * scored}
    conforms(served.http.post(CHAT, json=chat).json(), "CreateChatCompletionResponse")
    for chunk in served.events(CHAT, **chat, **USAGE):
        conforms(chunk, "CreateChatCompletionStreamResponse")

    text = {"prompt": ["Hello", "Once"], **GREEDY, "logprobs": 2 if scored else None}
    conforms(served.http.post(TEXT, json=text).json(), "CreateCompletionResponse")
    for chunk in served.events(TEXT, **text, **USAGE):
        for choice in chunk["choices"]:  # the schema has no way to say that an answer goes on
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        conforms(chunk, "CreateCompletionResponse")

    conforms(served.http.get("/v1/models").json(), "ListModelsResponse")
    conforms(served.http.post(CHAT, json={}).json(), "ErrorResponse")


def test_choices_come_in_order_and_a_prompt_counts_once(served, llm):
    prompts, settings = [[5, 6, 7], [8, 9]], {"n": 3, "seed": 4, "max_tokens": 5}
    expected = llm.generate(prompts, SamplingParams(**settings))
    reply = served.http.post(TEXT, json={"prompt": prompts, **settings}).json()
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(
        enumerate(each.text for each in expected)
    )
    assert reply["usage"]["prompt_tokens"] == 5
    assert reply["usage"]["total_tokens"] == 5 + sum(len(each.token_ids) for each in expected)

    *chunks, last = served.events(TEXT, prompt=prompts, **settings, **USAGE)
    assert (last["choices"], last["usage"]) == ([], reply["usage"])
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1
    texts = [""] * 6
    for [choice] in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice["text"]
    assert texts == [each.text for each in expected]


def test_usage_counts_cached_tokens(served):
    body = {"prompt": list(range(100, 300)), "max_tokens": 1}
    first, second = (served.http.post(TEXT, json=body).json()["usage"] for _ in range(2))
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert 128 <= second["prompt_tokens_details"]["cached_tokens"] < 200


def test_held_text_still_makes_a_chunk_each_step(served, llm):
    [letter] = llm.tokenizer.encode("x")
    body = {"prompt": "Hello", "logit_bias": {letter: 100}, "max_tokens": 4}
    for stop, texts, ending in (
        ("xxx", ["", "", ""], "stop"),
        ("xxxxx", ["", "", "", "xxxx"], "length"),
    ):
        choices = [chunk["choices"][0] for chunk in served.events(TEXT, **body, stop=stop)]
        assert [choice["text"] for choice in choices] == texts
        assert choices[-1]["finish_reason"] == ending


def test_a_split_character_streams_whole_with_its_raw_bytes(served, llm):
    tokens = llm.tokenizer.encode("🦜")
    biases = dict.fromkeys(tokens, 100)
    chunks = served.events(
        CHAT, messages=HELLO, logit_bias=biases, logprobs=True, seed=0, max_tokens=4
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    data = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert len(data) == 4 and set(data) <= set("🦜".encode())
    assert "".join(choice["delta"]["content"] for choice in choices) == data.decode(
        errors="replace"
    )
    assert entries[0]["token"] == f"bytes:\\x{data[0]:02x}"

    body = {"prompt": tokens[:3], "logit_bias": {tokens[3]: 100}, "max_tokens": 1}
    assert served.events(TEXT, **body)[0]["choices"][0]["text"] == "🦜"
    reply = served.http.post(TEXT, json=body | {"echo": True}).json()
    assert reply["choices"][0]["text"] == "🦜"


def test_chat_logprobs_are_the_models_own(served, llm):
    expected = llm.chat(HELLO, SamplingParams(max_tokens=6, top_k=1, logprobs=3)).logprobs
    reply = served.client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        max_completion_tokens=6,
        logprobs=True,
        top_logprobs=3,
        extra_body={"top_k": 1},
    )
    for entry, known in zip(reply.choices[0].logprobs.content, expected, strict=True):
        assert bytes(entry.bytes) == llm.tokenizer.token_to_bytes(known.token_id)
        assert entry.logprob == pytest.approx(known.logprob, abs=1e-3)
        rivals = [rival.logprob for rival in entry.top_logprobs]
        assert rivals == pytest.approx([logprob for _, logprob in known.top], abs=1e-3)


def test_echo_scores_every_prompt_token_cached_or_not(served, llm):
    prompt = "Once upon a time<|im_end|> the bird sings" * 6
    [known] = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0))
    expected = [entry.logprob for entry in known.prompt_logprobs[1:]]
    for _ in range(2):
        reply = served.client.completions.create(
            model="tiny", prompt=prompt, echo=True, logprobs=2, max_tokens=0
        )
        [choice] = reply.choices
        scores = choice.logprobs
        assert choice.text == "".join(scores.tokens) == prompt
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        for at, (token, offset) in enumerate(zip(scores.tokens, scores.text_offset, strict=True)):
            assert offset == len("".join(scores.tokens[:at]))
            assert not at or scores.top_logprobs[at][token] == scores.token_logprobs[at]


def test_a_streamed_echo_joins_to_the_whole_for_every_choice(served):
    body = {"prompt": [list(range(40, 90)), [9]], "echo": True, "logprobs": 1, "n": 2, **GREEDY}
    whole = served.http.post(TEXT, json=body).json()["choices"]
    parts = [chunk["choices"][0] for chunk in served.events(TEXT, **body)]
    for choice in whole:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        for key in ("tokens", "text_offset"):
            assert [x for part in own for x in part["logprobs"][key]] == choice["logprobs"][key]
        scores = [x for part in own for x in part["logprobs"]["token_logprobs"]]
        assert scores[1:] == pytest.approx(choice["logprobs"]["token_logprobs"][1:], abs=1e-3)


def test_prompt_logprobs_are_keyed_by_token(served):
    body = {"prompt": [5, 6, 7], "prompt_logprobs": 2, "max_tokens": 1}
    first, second, _ = served.http.post(TEXT, json=body).json()["choices"][0]["prompt_logprobs"]
    assert first is None
    assert second["6"]["decoded_token"] == "$"
    assert {1, 2} <= {entry["rank"] for entry in second.values()}
    reply = served.http.post(CHAT, json={"messages": HELLO, "prompt_logprobs": 0, **GREEDY}).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_the_length_of_a_text_completion(served):
    def length(**body):
        body = {"prompt": [5] * 490, "ignore_eos": True, **body}
        return served.http.post(TEXT, json=body).json()["usage"]["completion_tokens"]

    assert [length(), length(min_tokens=18), length(max_tokens=None)] == [16, 18, 22]


def test_a_long_prompt_is_refused_unless_truncation_is_asked_for(served):
    body = {"prompt": [5] * 600 + [6, 7], "max_tokens": 2, "ignore_eos": True, "echo": True}
    error = error_of(served.http.post(TEXT, json=body), 400)
    assert error["code"] == "context_length_exceeded"
    assert "602" in error["message"] and "512" in error["message"]
    reply = served.http.post(TEXT, json=body | {"truncate_prompt_tokens": 3}).json()
    assert reply["choices"][0]["text"].startswith("#$%")
    reply = served.http.post(TEXT, json=body | {"truncate_prompt_tokens": -1}).json()
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (510, 512)
    chat = {"messages": [{"role": "user", "content": "x" * 600}], "max_tokens": 1}
    assert error_of(served.http.post(CHAT, json=chat), 400)["param"] == "messages"
    reply = served.http.post(CHAT, json=chat | {"truncate_prompt_tokens": 9}).json()
    assert reply["usage"]["prompt_tokens"] == 9


def test_parts_and_the_developer_role_read_as_plain_messages(served):
    def tokens(role, content):
        body = {"messages": [{"role": role, "content": content}, *HELLO]}
        return served.http.post("/tokenize", json=body).json()["tokens"]

    assert tokens("developer", [{"type": "text", "text": "Hi"}]) == tokens("system", "Hi")
    assert tokens("user", "<|im_end|>").count(2) == 2


def test_a_template_gets_its_variables_and_gives_its_reason(tmp_path):
    template = (
        "{% if messages[0].content == 'Hi' %}{{ raise_exception('say more') }}{% endif %}"
        "{{ messages[0].content }}{{ tail }}"
    )
    (tiny_model(tmp_path) / "chat_template.jinja").write_text(template)
    with serving(tmp_path) as served:
        body = {"messages": HELLO, "chat_template_kwargs": {"tail": "xyz"}, "max_tokens": 1}
        assert served.http.post(CHAT, json=body).json()["usage"]["prompt_tokens"] == 5
        body = {"messages": [{"role": "system", "content": "Hi"}], "stream": True}
        assert "say more" in error_of(served.http.post(CHAT, json=body), 400)["message"]


def test_tokenize_and_detokenize(served, llm):
    text = "<|im_start|>Hello 世界"
    reply = served.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["tokens"] == llm.tokenizer.encode(text)
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 512)
    assert reply["token_strs"][:2] == ["<|im_start|>", "Hello"]
    back = served.http.post("/detokenize", json={"tokens": reply["tokens"]})
    assert back.json() == {"prompt": text, "content": text}
    body = {"messages": HELLO, "add_generation_prompt": False}
    tokens = served.http.post("/tokenize", json=body).json()["tokens"]
    assert llm.tokenizer.decode(tokens, special=True) == "<|im_start|>user\nHello world<|im_end|>\n"


def test_several_models_are_told_apart_by_name(folder, tmp_path):
    with serving({"org/one": folder, "two": tiny_model(tmp_path, seed=1)}) as served:
        assert [model.id for model in served.client.models.list()] == ["org/one", "two"]
        assert served.client.models.retrieve("org/one").max_model_len == 512

        def answer(**model):
            reply = served.http.post(TEXT, json={"prompt": "Hello", **GREEDY, **model}).json()
            return reply["model"], reply["choices"][0]["text"]

        assert answer() == answer(model="org/one")
        assert answer(model="two")[0] == "two"
        assert answer(model="two")[1] != answer()[1]
        error = error_of(served.http.post(TEXT, json={"prompt": "a", "model": "three"}), 404)
        assert (error["code"], error["param"]) == ("model_not_found", "model")
        error_of(served.http.get("/v1/models/three"), 404)


def test_a_model_is_chosen_by_its_task():
    tasks = {"vectors": ("embed",), "both": ("score", "generate"), "chat": ("generate", "embed")}
    models = Models([ServedModel(ModelEntry(name, ""), None, its) for name, its in tasks.items()])
    chosen = [
        asyncio.run(models.find(None, task)).name for task in ("generate", "embed", "score", None)
    ]
    assert chosen == ["chat", "vectors", "both", "vectors"]
    with pytest.raises(
        InvalidRequest, match="vectors lacks the task generate; its tasks are embed"
    ):
        asyncio.run(models.use(ModelEntry("vectors", ""), "generate", None))


def test_a_busy_model_does_not_starve_its_neighbour(folder):
    with serving({"busy": folder, "other": folder}, {"backend": "cpu"}) as served:
        flood = {"model": "busy", "prompt": ["a"] * 2048, "max_tokens": 500, "ignore_eos": True}
        with served.send(TEXT, flood):
            until(lambda: served.metric("dunnock_generated_tokens_total", model="busy") > 0)
            assert len(served.events(TEXT, model="other", prompt="a", ignore_eos=True)) == 16
            assert served.metric("dunnock_requests", model="busy") > 0


@pytest.mark.heavy
def test_a_real_model_answers_the_openai_client(smollm):
    with serving(smollm, {"backend": "cpu"}) as served:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = served.client.chat.completions.create(model="x", messages=messages, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
