"""The web page in headless Chromium, against a real server."""

import os
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from dunnock.errors import InferenceError
from dunnock.library.catalog import Catalog
from dunnock.server.on_demand import OnDemandModels
from tests.seeing import data_url, png, tiny_seer
from tests.server.serving import PATIENCE, TEXT, Steps, serving, serving_models, until
from tests.talking import THINKER, script, talker
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy

HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>&amp;</b>'
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# It refuses a conversation that ends in "!", and quotes it.
FUSSY = (
    "{% if messages[-1].content.endswith('!') %}{{ raise_exception(messages[-1].content) }}"
    "{% endif %}" + THINKER
)


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "google-chrome", "chromium-browser")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium or Chrome on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * PATIENCE)
    return expect


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "relevant"}}
    return {
        "talker": talker(root / "talker", FUSSY),
        "<i>second</i>": tiny_model(root / "second"),
        "encoder": tiny_model(root / "encoder", "bert"),
        "ranker": tiny_model(root / "ranker", "bert", **head),
    }


@pytest.fixture
def served(folders):
    with serving(folders, {"max_concurrent": 1, "speculate": "off"}) as served:
        yield served


@contextmanager
def opened(browser, served, **options):
    """The page, which must raise nothing, break no policy and call no other server."""
    faults, own = [], (served.server.url, "data:")
    with browser.new_context(**options) as context:
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.goto(served.server.url)
        page.locator("option").first.wait_for(state="attached")
        yield page
        assert page.title() == "dunnock"
        assert page.locator("main :is(img:not(.pictures img), script)").count() == 0
    assert not faults


@pytest.fixture
def page(browser, served):
    with opened(browser, served) as page:
        yield page


def say(page, text):
    """Send a message, and give the body that was posted."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/chat/completions") as posted:
        page.keyboard.press("Enter")
    return posted.value.post_data_json


def test_a_conversation_folds_reasoning_and_shows_html_as_text(page, served, expect, monkeypatch):
    script(monkeypatch, served.llm.tokenizer, f"<think>Hm {HTML}</think>{HTML} 鳥🐦")
    say(page, HTML)
    expect(page.locator(".answer .hint")).to_contain_text(re.compile(r"\d tokens a second"))
    expect(page.locator(".user")).to_have_text(HTML)
    expect(page.locator(".answer > .text")).to_have_text(f"{HTML} 鳥🐦")
    reasoning = page.locator(".answer details .text")
    expect(reasoning).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(reasoning).to_be_visible()
    expect(reasoning).to_have_text(f"Hm {HTML}")

    assert say(page, "And?")["messages"] == [
        {"role": "user", "content": HTML},
        {"role": "assistant", "content": f"{HTML} 鳥🐦"},
        {"role": "user", "content": "And?"},
    ]


def test_the_picker_and_settings_reach_the_server_and_a_new_chat_forgets(page, served, expect):
    page.get_by_text("Settings").click()
    page.get_by_label("Longest answer").fill("5")
    say(page, "Forget this")
    expect(page.locator(".answer .hint")).to_contain_text("token")
    page.get_by_role("button", name="New chat").click()
    page.get_by_role("combobox", name="Model").select_option("<i>second</i>")
    page.get_by_label("System message").fill("Be brief")
    page.get_by_label("Temperature").fill("0")
    say(page, "Hello")

    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    options = {"model": "<i>second</i>", "temperature": 0, "max_tokens": 5}
    [choice] = served.client.chat.completions.create(messages=messages, **options).choices
    expect(page.locator(".answer .hint")).to_contain_text(re.compile("^5 tokens.*cut off"))
    assert page.locator(".answer > .text").text_content() == choice.message.content


def test_errors_are_text_and_the_message_is_not_lost(page, served, expect):
    problem, message = page.locator("#chat .error"), page.get_by_label("Message", exact=True)
    say(page, "<img src=x><b>No</b>!")
    expect(problem).to_contain_text("<img src=x><b>No</b>!")
    expect(message).to_have_value("<img src=x><b>No</b>!")
    expect(page.locator("#turns")).to_be_empty()

    with Steps(served.llm) as steps:  # this one comes inside the stream
        steps.fault = InferenceError(HTML)
        steps.allow()
        assert len(say(page, "Hello")["messages"]) == 1
        expect(problem).to_contain_text(HTML)
    expect(page.locator("#requests li")).to_contain_text("failed")

    served.server.stop()
    expect(page.locator("#engine .error")).to_have_text("The server cannot be reached.")


@pytest.mark.parametrize("how", ["button", "key"])
def test_an_answer_streams_until_it_is_stopped(how, page, served, expect, monkeypatch):
    script(monkeypatch, served.llm.tokenizer, "Hello" + " world" * 100)
    with Steps(served.llm) as steps:
        say(page, "Hi")
        steps.allow(2)
        expect(page.locator(".answer > .text")).to_have_text("Hello world")
        if how == "button":
            page.get_by_role("button", name="Stop").click()
        else:
            page.keyboard.press("Escape")
        expect(page.locator(".answer .hint")).to_have_text("Stopped")
        until(lambda: served.metric("dunnock_http_requests_total", route="/v1/chat/completions"))
    expect(page.locator("#requests li")).to_contain_text("cancelled")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.get_by_label("Message", exact=True)).to_be_focused()


def test_the_timeline_follows_other_peoples_requests_without_their_text(page, served, expect):
    body = {"prompt": "Hello secret", "max_tokens": 2, "ignore_eos": True, "n": 2}
    words = page.locator("#requests b")
    with Steps(served.llm) as steps, served.send(TEXT, body):
        expect(words).to_have_text(["waiting", "prefilling"])
        steps.allow(1)
        expect(words).to_have_text(["waiting", "decoding"])
        expect(page.locator(".figures dd:not(#rate)")).to_have_text(["1", "0", "1"])
        expect(page.locator("#caches p").first).to_contain_text(re.compile("^[1-9]"))
        steps.allow()
        expect(words).to_have_text(["completed", "completed"])
    drawn = page.evaluate(
        "[...document.querySelectorAll('#requests li:last-child .track i')]"
        ".map((i) => [i.className, i.getBoundingClientRect().left])"
    )
    assert [state for state, _ in drawn] == ["waiting", "prefilling", "decoding", "completed"]
    assert drawn[0][1] <= drawn[1][1] < drawn[2][1] < drawn[3][1]
    expect(page.locator("#chart .decoding").first).to_be_visible()
    assert "secret" not in page.content()


def test_embeddings_and_rerank_show_the_servers_numbers(page, served, expect):
    texts = ["Hello world", HTML, "Once upon a time"]
    page.get_by_role("tab", name="Embed").click()
    page.get_by_label("Texts").fill("\n\n".join(texts) + "\n")
    page.get_by_role("button", name="Embed").click()
    expect(page.locator("#embed td .text")).to_have_text(texts)
    reply = served.client.embeddings.create(model="encoder", input=texts)
    vectors = np.array([each.embedding for each in reply.data])
    shown = page.locator("#embed td:last-child").all_text_contents()
    np.testing.assert_allclose(np.float64(shown), vectors @ vectors[0], atol=1e-3)

    page.get_by_role("tab", name="Rerank").click()
    page.get_by_label("Query").fill("bird")
    page.get_by_label("Documents").fill("\n".join(texts))
    page.get_by_role("button", name="Rerank").click()
    body = {"model": "ranker", "query": "bird", "documents": texts}
    results = served.http.post("/v1/rerank", json=body).json()["results"]
    expect(page.locator("#rerank td .text")).to_have_text([texts[r["index"]] for r in results])
    shown = page.locator("#rerank td:last-child").all_text_contents()
    scores = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(np.float64(shown), scores, atol=1e-3)

    page.get_by_label("Documents").fill("x" * 1000)
    page.get_by_role("button", name="Rerank").click()
    expect(page.locator("#rerank .error")).to_contain_text("512")
    expect(page.locator("#rerank table")).to_have_count(0)


def test_the_keyboard_reaches_everything(page, expect):
    def press(key):
        page.keyboard.press(key)
        return page.evaluate(
            "(({ name, id, tagName }) => name || id || tagName)(document.activeElement)"
        )

    assert press("Tab") == "chat-tab"
    assert [press("ArrowLeft"), press("ArrowLeft")] == ["rerank-tab", "embed-tab"]
    assert [press("Tab") for _ in range(4)] == ["A", "model", "texts", "BUTTON"]
    page.keyboard.press("Enter")
    expect(page.locator("#embed tbody tr")).to_have_count(3)
    assert [press("Shift+Tab") for _ in range(4)][-1] == "embed-tab"
    assert press("Home") == "chat-tab"
    order = [
        "A",
        "model",
        "clear",
        "SUMMARY",
        "turns",
        "attach",
        "message",
        "send",
        "pause",
        "requests",
    ]
    assert [press("Tab") for _ in order] == order


def test_it_works_behind_a_key_at_phone_width(browser, folders, expect, monkeypatch):
    options = {
        "viewport": {"width": 320, "height": 640},
        "color_scheme": "dark",
        "http_credentials": {"username": "", "password": "sesame"},
    }
    named = {"some-organisation/" + "long" * 20: folders["talker"], "encoder": folders["encoder"]}
    with serving(named, api_key="sesame") as served, opened(browser, served, **options) as page:
        script(monkeypatch, served.llm.tokenizer, "Hello" * 50)
        say(page, "x" * 200)
        expect(page.locator(".answer > .text")).to_have_text("Hello" * 50)
        expect(page.locator("#requests li")).to_contain_text("completed")
        for tab in ("Chat", "Embed", "Rerank"):
            page.get_by_role("tab", name=tab).click()
            too_wide = page.evaluate(
                "[...document.querySelectorAll('html, .card, #turns, #requests')]"
                ".filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.id)"
            )
            assert too_wide == []


def test_a_server_with_no_chat_model_opens_on_what_it_has(browser, folders, expect):
    with serving(folders["encoder"]) as served, opened(browser, served) as page:
        expect(page.get_by_role("button", name="Embed")).to_be_visible()
        page.get_by_role("tab", name="Chat").click()
        expect(page.get_by_text("No model here generates text")).to_be_visible()


def test_the_chosen_model_stays_chosen_when_it_is_loaded_on_demand(
    browser, expect, own_hub, tmp_path
):
    for name in "ab":
        tiny_model(tmp_path / "models" / name)
    catalog = Catalog(
        folders=[tmp_path / "models"], flags={"backend": "reference", "max_tokens": 3}
    )
    with (
        serving_models(OnDemandModels([], catalog, None, PATIENCE)) as served,
        opened(browser, served) as page,
    ):
        (picker := page.locator("select").first).select_option("b")
        with page.expect_response("**/v1/models"):
            say(page, "Hi")
        expect(page.locator("#caches")).to_contain_text("b")
        expect(picker).to_have_value("b")


_BRING = """([name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = name === "paste" ? new ClipboardEvent(name, options) : new DragEvent(name, options);
  document.querySelector("[name=message]").dispatchEvent(event);
}"""


def test_pictures_are_attached_pasted_and_dropped(browser, expect, tmp_path):
    files = [png(20, 20, seed) for seed in range(4)]

    def choose(name, kind, data):
        with page.expect_file_chooser() as chooser:
            page.get_by_label("Attach a picture").click()
        chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})

    with serving(tiny_seer(tmp_path)) as served, opened(browser, served) as page:
        page.get_by_text("Settings").click()
        page.get_by_label("Longest answer").fill("3")
        choose("a.txt", "text/plain", b"a")
        expect(page.locator("#chat .error")).to_have_text("a.txt is not a picture.")
        choose("a.png", "image/png", files[0])
        for name, data in zip(("paste", "drop", "drop"), files[1:], strict=True):
            page.evaluate(_BRING, [name, list(data)])
        expect(page.locator(".attached img")).to_have_count(4)
        page.get_by_label("Remove picture 3").click()
        *images, text = say(page, "What?")["messages"][0]["content"]
        assert [part["image_url"]["url"] for part in images] == [
            data_url(files[i]) for i in (0, 1, 3)
        ]
        expect(page.locator(".answer .hint")).to_contain_text("token")
        expect(page.locator(".user img").first).to_have_js_property("naturalWidth", 20)
        assert text["text"] == "What?" and say(page, "And?")["messages"][0]["content"][:3] == images
        expect(page.locator(".answer .hint").last).to_contain_text("token")

        choose("cut.png", "image/png", files[0][:200])
        say(page, "This?")
        expect(page.locator("#chat .error")).to_contain_text("is damaged")
        expect(page.locator(".attached img")).to_have_count(1)
        expect(page.get_by_label("Message", exact=True)).to_have_value("This?")
