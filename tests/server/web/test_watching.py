"""The engine's pane, the list of models, and a server that fails or wants a key."""

import re
import threading
from contextlib import ExitStack

import pytest

from dunnock.library.catalog import Catalog
from dunnock.server.on_demand import OnDemandModels
from tests.server.serving import PATIENCE, TEXT, Steps, serving, serving_models
from tests.server.web.browsing import ask, button, contents, opened, picker, posted_by, say, tab
from tests.tiny import tiny_model

pytestmark = pytest.mark.heavy


def test_the_timeline_follows_other_peoples_requests_without_their_text(page, served, expect):
    body = {"prompt": "Hello secret", "max_tokens": 2, "ignore_eos": True, "n": 2}
    words = page.locator("#requests b")
    with Steps(served.llm) as steps, served.send(TEXT, body):
        expect(words).to_have_text(["prefilling", "waiting"])
        steps.allow(1)
        expect(words).to_have_text(["decoding", "waiting"])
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


def test_running_requests_come_before_newer_ones_that_have_ended(browser, folders, expect):
    named = {name: folders[name] for name in ("talker", "encoder")}
    body = {"model": "talker", "prompt": "Hello", "max_tokens": 50, "ignore_eos": True, "n": 5}
    with (
        serving(named, {"speculate": "off"}) as served,
        opened(browser, served) as page,
        Steps(served.llm) as steps,
        served.send(TEXT, body),
    ):
        steps.allow(3)
        expect(page.locator("#decoding")).to_have_text("5")
        served.client.embeddings.create(model="encoder", input=["Hello"] * 200)
        expect(page.locator("#requests b")).to_have_text(["decoding"] * 5 + ["completed"] * 100)


def test_a_frozen_server_gets_a_notice_that_clears(page, served, expect):
    thawed = threading.Event()
    button(page, "Pause").click()
    served.server._loop.call_soon_threadsafe(thawed.wait, PATIENCE)
    try:
        expect(page.locator("#server-notice")).to_contain_text("not answering")
    finally:
        thawed.set()
    expect(page.locator("#server-notice")).to_be_hidden()


def test_a_restart_clears_every_notice_and_brings_the_new_models(browser, folders, expect):
    with ExitStack() as first:
        served = first.enter_context(serving({"old": folders["talker"]}))
        with opened(browser, served) as page:
            first.close()
            expect(page.locator("#server-notice")).to_have_text("The server cannot be reached.")
            ask(page, "Hi")
            expect(page.locator("#chat .error")).to_have_text("The server cannot be reached.")
            with serving({"new": folders["talker"]}, port=served.port):
                expect(page.get_by_text("cannot be reached")).to_have_count(0)
                expect(picker(page)).to_have_value("new")
                assert contents(posted_by(page, button(page, "Send").click)) == ["Hi"]


def test_a_wrong_password_is_told_to_enter_the_key(browser, folders, expect):
    wrong = {"username": "sesame", "password": "wrong"}
    with (
        serving(folders["talker"], api_key="sesame") as served,
        browser.new_context(http_credentials=wrong) as context,
    ):
        page = context.new_page()
        assert page.goto(served.server.url, timeout=1000 * PATIENCE).status == 401
        expect(page.get_by_text("API key as the password")).to_be_visible()
        expect(page.locator("body")).to_have_css(
            "max-width", "512px"
        )  # Its policy allows its style.


def test_an_adapter_is_listed_as_loaded_with_its_parent(page, served, expect):
    listing = served.http.get("/v1/models").json()
    listing["data"].append(listing["data"][0] | {"id": "pirate", "parent": "talker"})
    page.route("**/v1/models", lambda route: route.fulfill(json=listing))
    tab(page, "Models").click()
    row = page.locator("#model-list li", has_text="pirate")
    expect(row).to_contain_text("Adapter for talker")
    expect(row.locator(".state")).to_have_text("Loaded")


def test_a_server_with_no_chat_model_opens_on_what_it_has(browser, folders, expect):
    with serving(folders["encoder"]) as served, opened(browser, served) as page:
        expect(page.get_by_role("button", name="Embed")).to_be_visible()
        page.get_by_role("tab", name="Chat").click()
        expect(page.get_by_text("No model here generates text")).to_be_visible()


def test_the_list_shows_what_is_loaded_and_a_choice_outlasts_a_load(
    browser, expect, own_hub, tmp_path
):
    for name in "ab":
        tiny_model(tmp_path / "models" / name)
    flags = {"backend": "reference", "max_tokens": 3}
    catalog = Catalog(folders=[tmp_path / "models"], flags=flags)
    with (
        serving_models(OnDemandModels([], catalog, None, 600)) as served,
        opened(browser, served) as page,
    ):
        names, states = page.locator("#model-list h3"), page.locator("#model-list .state")
        tab(page, "Models").click()
        expect(states).to_have_text(["Loads on first use"] * 2)
        button(page, "Chat with b").click()
        assert say(page, "Hi")["model"] == "b"
        expect(names).to_have_text(["b", "a"])
        expect(picker(page)).to_have_value("b")
        tab(page, "Models").click()
        expect(states.first).to_have_text(
            re.compile(r"Loaded · up to .*B · unloads within \d+ min")
        )
        served.ollama.generate("b", keep_alive=0)
        expect(page.locator("#models-summary")).to_have_text("2 models, 0 loaded")
