"""The same picture through each dialect and command."""

import json

import pytest

from dunnock import LLM, SamplingParams
from dunnock.server.anthropic.blocks import as_messages
from dunnock.server.settings import ServerSettings
from tests.cli.commands import typed
from tests.seeing import asking, data_url, encoded, noise, png, saved
from tests.server.serving import CHAT, JSON, TEXT, error_of, serving, until

PICTURE, OTHER = png(), png(seed=1)
GREEDY = {"temperature": 0, "max_tokens": 8}
PARAMS = SamplingParams(**GREEDY)
FLAGS = "--backend", "reference", "--temperature", 0, "--max-tokens", 8


def with_url(url, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def anthropic_image(data):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": source}


@pytest.fixture(scope="module")
def served(seer):
    with serving(seer(), strict=True) as served:
        yield served


@pytest.fixture(scope="module")
def chat(seer):
    with LLM(seer(), backend="reference") as llm:
        yield lambda *messages, **options: llm.chat(list(messages), PARAMS, **options)


@pytest.fixture(scope="module")
def expected(chat):
    answer = chat(asking(PICTURE, "What?"))
    assert answer.text != chat(asking(OTHER, "What?")).text
    return answer.text, len(answer.prompt_token_ids)


def test_openai(served, expected):
    messages = with_url(data_url(PICTURE))
    reply = served.client.chat.completions.create(model="tiny", messages=messages, **GREEDY)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == expected
    assert served.http.post("/tokenize", json={"messages": messages}).json()["count"] == expected[1]


def test_responses(served, expected, chat):
    image = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
    items = [{"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}]
    options = {"model": "tiny", "temperature": 0, "max_output_tokens": 8}
    first = served.client.responses.create(input=items, **options)
    assert (first.output_text, first.usage.input_tokens) == expected
    second = served.client.responses.create(input="And?", previous_response_id=first.id, **options)
    said = {"role": "assistant", "content": first.output_text}
    assert second.output_text == chat(asking(PICTURE, "What?"), said, asking("And?")).text


def test_anthropic(served, expected):
    content = [anthropic_image(PICTURE), {"type": "text", "text": "What?"}]
    fields = {"model": "tiny", "messages": [{"role": "user", "content": content}]}
    reply = served.anthropic.messages.create(**fields, max_tokens=8, extra_body={"temperature": 0})
    assert reply.content[0].text == expected[0]
    assert served.anthropic.messages.count_tokens(**fields).input_tokens == expected[1]


def test_ollama(served, expected):
    options = {"model": "tiny", "options": {"temperature": 0, "num_predict": 8}}
    messages = [{"role": "user", "content": "What?", "images": [PICTURE]}]
    reply = served.ollama.chat(messages=messages, **options)
    assert (reply.message.content, reply.prompt_eval_count) == expected
    reply = served.ollama.generate(prompt="What?", images=[PICTURE], **options)
    assert (reply.response, reply.prompt_eval_count) == expected
    assert len(reply.context) == expected[1] - 80 + 8  # without the picture's tokens
    assert "vision" in served.ollama.show("tiny").capabilities


def test_a_picture_in_a_tools_result_reaches_the_model(served):
    def anthropic(data):
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [anthropic_image(data)]}
        turns = ("user", "Look"), ("assistant", [use]), ("user", [result])
        body = {"messages": [{"role": role, "content": content} for role, content in turns]}
        return served.http.post("/v1/messages", json=body | GREEDY).json()["content"]

    def responses(data):
        image = {"type": "input_image", "image_url": data_url(data)}
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": [image]}
        items = [{"role": "user", "content": "Look"}, call, result]
        return served.client.responses.create(
            model="tiny", input=items, temperature=0, max_output_tokens=8
        ).output_text

    for ask in (anthropic, responses):
        assert ask(PICTURE) == ask(PICTURE) != ask(OTHER)


def bodies(source):
    """A request of each dialect whose image is this string."""
    user = {"role": "user", "content": "What?"}
    yield CHAT, {"messages": with_url(source)}
    yield CHAT, {"messages": [user | {"content": [{"type": "image", "image": source}]}]}
    yield "/tokenize", {"messages": [user | {"content": [{"type": "image", "path": source}]}]}
    yield (
        "/v1/responses",
        {"input": [user | {"content": [{"type": "input_image", "image_url": source}]}]},
    )
    for form in ({"type": "url", "url": source}, {"type": "base64", "data": source}):
        yield (
            "/v1/messages",
            {"messages": [user | {"content": [{"type": "image", "source": form}]}]},
        )
    yield "/api/chat", {"messages": [user | {"images": [source]}]}
    yield "/api/generate", {"prompt": "What?", "images": [source]}


def test_the_server_opens_no_path_or_address(served, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PICTURE)
    (bare := tmp_path / "picture").write_bytes(PICTURE)
    own = f"{served.server.url}/web/icon.svg"
    for source in (str(path), path.as_uri(), str(bare), own):
        for route, body in bodies(source):
            assert served.http.post(route, json=body).status_code == 400, (route, source)
    assert served.http.get(own).status_code == 200
    until(lambda: served.metric("dunnock_http_requests_total", route="/web/icon.svg") == 1)


def test_a_damaged_image_is_a_400_before_any_stream(served):
    for route, body in bodies(encoded(PICTURE[:-2000])):
        reply = served.http.post(route, json=body | ({} if "token" in route else {"stream": True}))
        assert reply.status_code == 400 and "damaged" in reply.text, route


def test_a_phones_photo_fits_but_as_much_text_does_not(served):
    photo = saved(noise(1300, 1000), "BMP")
    assert len(encoded(photo)) > ServerSettings().body_limit(with_images=False)
    for route, body in bodies(encoded(photo)):
        most = {"/tokenize": {}, "/v1/responses": {"max_output_tokens": 1}}.get(route, GREEDY)
        most = {"options": {"num_predict": 1}} if route.startswith("/api") else most
        assert served.http.post(route, json=body | most).status_code == 200, route
    body = {"messages": with_url(data_url(PICTURE), encoded(photo))}
    assert "without its images" in error_of(served.http.post(CHAT, json=body), 413)["message"]
    error_of(served.http.post(TEXT, json={"prompt": "a", "images": [encoded(photo)]}), 413)


def test_large_bodies_share_one_allowance(seer, monkeypatch):
    monkeypatch.setattr("dunnock.server.settings._TEXT_BODY_BYTES", 1000)
    monkeypatch.setattr("dunnock.server.settings._IMAGE_BODY_BYTES", 100_000)
    body = json.dumps({"messages": with_url(data_url(png(100, 100))), **GREEDY})
    with serving(seer()) as served:
        start, length = b" " * 99_000, "Content-Length: 100000"
        held = [served.send_bytes(CHAT, start, length) for _ in range(8)]
        until(lambda: served.http.post(CHAT, content=body, headers=JSON).status_code == 429)
        assert served.http.post(TEXT, json={"prompt": "a", **GREEDY}).status_code == 200
        for connection in held:
            connection.close()
        until(lambda: served.http.post(CHAT, content=body, headers=JSON).status_code == 200)


def test_run_and_chat(seer, expected, chat, tmp_path):
    (path := tmp_path / "a cat.png").write_bytes(PICTURE)
    result = typed("run", seer(), "What?", "--image", path, "--json", *FLAGS)
    assert json.loads(result.out)["text"] == expected[0]
    plain = typed("run", seer(), "What?", "--image", path, *FLAGS).out
    assert typed("chat", seer(), "--image", path, *FLAGS, stdin=b"What?\n").out == plain
    for name in (path, f"'{path}'"):
        lines = f"/image {name}\nWhat?\n".encode()
        assert typed("chat", seer(), *FLAGS, stdin=lines).out == plain
    for words, cause in (
        (["--image", "no.png"], "cannot be read"),
        (["--raw", "--image", path], "--raw"),
    ):
        result = typed("run", seer(), "What?", *words)
        assert result.code and cause in result.err


def test_a_batch_file(seer, expected, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PICTURE)
    urls = data_url(PICTURE), data_url(saved(noise(1300, 1000), "BMP")), str(path)
    bodies = [{"messages": with_url(url), **GREEDY} for url in urls]
    bodies.append({"messages": with_url(urls[0], urls[1])})
    lines = ({"custom_id": str(i), "url": CHAT, "body": body} for i, body in enumerate(bodies))
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    typed("batch", seer(), tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *FLAGS[:2])
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    *replies, long = sorted(results, key=lambda result: result["custom_id"])
    assert [each["response"]["status_code"] for each in replies] == [200, 200, 400]
    assert replies[0]["response"]["body"]["choices"][0]["message"]["content"] == expected[0]
    assert long["error"]["code"] == "line_too_long"


def test_a_file_or_a_line_past_its_limit_is_refused(seer, tmp_path, monkeypatch):
    monkeypatch.setattr("dunnock.text.chat.image_parts.MAX_FILE_BYTES", len(PICTURE) - 1)
    monkeypatch.setattr("dunnock.jobs.batch_input.MAX_WITH_IMAGES", len(PICTURE))
    (path := tmp_path / "a.png").write_bytes(PICTURE)
    assert "over the limit" in typed("run", seer(), "What?", "--image", path).err
    line = {"custom_id": "a", "url": CHAT, "body": {"messages": with_url(data_url(PICTURE))}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    typed("batch", seer(), tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *FLAGS[:2])
    assert json.loads((tmp_path / "out.jsonl").read_text())["error"]["code"] == "line_too_long"


def test_text_that_has_the_form_of_images_is_held_to_the_limit_on_text(served):
    result = {"role": "tool", "content": {"images": ["a " * 2_500_000]}}
    body = {"messages": [{"role": "user", "content": "Hi"}, result]}
    assert "characters of text" in error_of(served.http.post(CHAT, json=body), 400)["message"]


def test_a_chain_of_responses_holds_each_photo_once(served, monkeypatch):
    monkeypatch.setattr("dunnock.server.recent.MAX_ENTRY_BYTES", len(PICTURE))
    previous, counts = {}, []
    for seed in range(3):
        image = {"type": "input_image", "image_url": data_url(png(seed=seed))}
        items = [{"role": "user", "content": [image]}]
        reply = served.client.responses.create(
            model="tiny", input=items, max_output_tokens=1, **previous
        )
        previous = {"previous_response_id": reply.id}
        counts.append(reply.usage.input_tokens)
    assert counts[2] > 3 * 80


def test_a_long_ollama_history_loses_its_oldest_images(seer):
    turn = {"role": "user", "content": "a", "images": [encoded(png(8, 8))] * 3}
    body = {"messages": [turn] * 34, "options": {"num_predict": 1}, "stream": False}
    with serving(seer("qwen")) as served:
        reply = served.http.post("/api/chat", json=body)
    assert reply.status_code == 200 and "latest 100 images" in reply.headers["dunnock-warning"]


def test_an_anthropic_document_keeps_its_images_in_place():
    image = anthropic_image(PICTURE)
    blocks = [{"type": "text", "text": "a"}, image, {"type": "text", "text": "b"}]
    document = {"type": "document", "source": {"type": "content", "content": blocks}}
    [message] = as_messages(None, [{"role": "user", "content": [document]}])
    assert message["content"] == ["a", image, "b"]
