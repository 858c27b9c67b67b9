"""Sending, stopping, regenerating and editing."""

import re

import pytest

from dunnock.errors import InferenceError
from tests.server.serving import CHAT, Steps, serving, until
from tests.server.web.browsing import (
    ANSWER,
    HTML,
    QUESTION,
    ask,
    button,
    contents,
    finish,
    message,
    opened,
    picker,
    posted_by,
    posts,
    reload,
    say,
    tab,
)
from tests.talking import script

pytestmark = pytest.mark.heavy


def test_a_conversation_folds_reasoning_and_shows_html_as_text(page, served, expect, monkeypatch):
    script(monkeypatch, served.llm.tokenizer, f"<think>Hm {HTML}</think>{HTML} 鳥🐦")
    say(page, HTML)
    expect(page.locator(".note")).to_contain_text(re.compile(r"\d tokens a second"))
    expect(page.locator(".user")).to_have_text(HTML)
    expect(page.locator(ANSWER)).to_have_text(f"{HTML} 鳥🐦")
    reasoning = page.locator(".answer details .markdown")
    expect(reasoning).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(reasoning).to_be_visible()
    expect(reasoning).to_have_text(f"Hm {HTML}")

    assert say(page, "And?")["messages"] == [
        {"role": "user", "content": HTML},
        {"role": "assistant", "content": f"{HTML} 鳥🐦"},
        {"role": "user", "content": "And?"},
    ]


def test_the_picker_and_settings_reach_the_server_and_each_answer_names_its_model(
    page, served, expect
):
    button(page, "Settings").click()
    page.get_by_label("Longest answer").fill("5")
    ask(page, "Forget this")
    button(page, "New chat").click()
    picker(page).select_option("<i>second</i>")
    page.get_by_label("System message").fill("Be brief")
    page.get_by_label("Temperature").fill("0")
    assert ask(page, "Hello") == ["Be brief", "Hello"]
    expect(page.locator(".note")).to_contain_text(re.compile("^5 tokens.*cut off"))

    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    options = {"model": "<i>second</i>", "temperature": 0, "max_tokens": 5}
    [choice] = served.client.chat.completions.create(messages=messages, **options).choices
    picker(page).select_option("talker")
    assert ask(page, "And?")[2] == choice.message.content
    expect(page.locator(".answer > h2")).to_have_text(["<i>second</i>", "talker"])


def test_errors_are_text_and_the_message_is_not_lost(page, served, expect):
    problem = page.locator("#chat .error")
    say(page, "<img src=x><b>No</b>!")
    expect(problem).to_contain_text("<img src=x><b>No</b>!")
    expect(message(page)).to_have_value("<img src=x><b>No</b>!")
    expect(page.locator("#turns")).to_be_empty()

    with Steps(served.llm) as steps:  # This error comes inside the stream.
        steps.fault = InferenceError(HTML)
        steps.allow()
        assert contents(say(page, "Hello")) == ["Hello"]
        expect(problem).to_contain_text(HTML)
    expect(page.locator("#requests li")).to_contain_text("failed")


@pytest.mark.parametrize("how", ["button", "key", "key after a click on the background"])
def test_an_answer_streams_until_it_is_stopped(how, page, served, expect, answers):
    answers("Hello" + " world" * 100)
    with Steps(served.llm) as steps:
        say(page, "Hi")
        steps.allow(2)
        expect(page.locator(ANSWER)).to_have_text("Hello world")
        if how == "button":
            button(page, "Stop").click()
            expect(message(page)).to_be_focused()
        else:
            if how != "key":
                page.mouse.click(3, 3)
                expect(message(page)).not_to_be_focused()
            page.keyboard.press("Escape")
        expect(page.locator(".note")).to_have_text("Stopped")
        until(lambda: served.metric("dunnock_http_requests_total", route=CHAT))
    expect(page.locator("#requests li")).to_contain_text("cancelled")
    expect(button(page, "Stop")).to_be_hidden()


def test_a_double_click_on_send_gives_one_whole_answer(page, served, expect, answers):
    answers("Hello world")
    sent = posts(page)
    message(page).fill("Hi\nthere")
    with Steps(served.llm):
        button(page, "Send").dblclick(delay=50)
        expect(button(page, "Stop")).to_be_visible()
    expect(page.locator(".note")).to_contain_text("tokens")
    expect(page.locator(ANSWER)).to_have_text("Hello world")
    assert len(sent) == 1


def test_a_paste_that_is_stopped_before_its_first_token_is_handed_back(
    page, served, expect, answers
):
    answers("Hello")
    paste = "Hello world\n" * 200
    with Steps(served.llm) as steps:
        say(page, paste)
        until(lambda: steps.begun)
        page.keyboard.type("more")
        button(page, "Stop").dblclick()
        expect(message(page)).to_have_value(f"{paste}\nmore")
        expect(page.locator("#turns")).to_be_empty()
    assert ask(page, "Hi") == ["Hi"]


def test_the_view_follows_an_answer_until_the_reader_scrolls_up(page, served, expect, answers):
    answers("Hello world\n\n" * 200)
    log, lines = page.locator("#log"), page.locator(f"{ANSWER} p")
    step = len(served.llm.tokenizer.encode("Hello world\n\n", add_special=False))

    def write(count):
        wanted = lines.count() + count
        steps.allow(step * (count + 1))
        expect(lines.nth(wanted - 1)).to_be_attached()

    with Steps(served.llm) as steps:
        say(page, "Hi")
        write(30)
        button(page, "Settings").click()
        write(10)
        expect(page.locator(".note")).to_be_in_viewport()
        button(page, "Settings").click()
        tab(page, "Embed").click()
        write(10)
        tab(page, "Chat").click()
        write(10)
        expect(page.locator(".note")).to_be_in_viewport()

        log.hover()
        page.mouse.wheel(0, -100_000)
        expect(page.locator(QUESTION)).to_be_in_viewport()
        write(10)
        expect(page.locator(QUESTION)).to_be_in_viewport()
        button(page, "Jump to the end").click()
        write(10)
        expect(page.locator(".note")).to_be_in_viewport()
        page.keyboard.press("Escape")


def test_settings_send_nothing_and_take_a_decimal_comma(page, expect, answers):
    answers("Hello")
    sent = posts(page)
    message(page).fill("A draft")
    button(page, "Settings").click()
    temperature, longest = page.get_by_label("Temperature"), page.get_by_label("Longest answer")
    for field, keys in ((temperature, "0,7"), (longest, "1,000")):
        field.press_sequentially(keys)
        field.press("Enter")
    expect(page.get_by_text("Give a whole number")).to_be_visible()
    button(page, "Settings").click()
    button(page, "Send").click()
    expect(longest).to_be_focused()
    expect(message(page)).to_have_value("A draft")
    longest.fill("１２")
    longest.press("Enter")
    ask(page, "Hi")
    assert [(contents(b), b["temperature"], b["max_tokens"]) for b in sent] == [(["Hi"], 0.7, 12)]


def test_a_full_conversation_says_to_start_a_new_chat(browser, folders, expect, monkeypatch):
    with (
        serving(folders["talker"], {"max_model_len": 80}) as served,
        opened(browser, served) as page,
    ):
        script(monkeypatch, served.llm.tokenizer, "Hello world")
        ask(page, "x" * 200)
        expect(page.locator("#chat .error")).to_contain_text("This message is too long")
        ask(page, "Hello")
        ask(page, "x" * 2000)
        expect(page.locator("#chat .error")).to_contain_text("Shorten it, or start a new chat")
        while ask(page, "Hi") and not page.locator("#chat .error").count():
            pass
        expect(page.locator("#chat .error")).to_contain_text(re.compile("is full.* 80 tokens"))
        button(page, "Start a new chat").click()
        expect(page.locator("#turns")).to_be_empty()
        assert contents(posted_by(page, lambda: page.keyboard.press("Enter"))) == ["Hi"]


def test_regenerating_keeps_each_answer_and_goes_on_from_the_chosen_one(
    page, served, expect, answers
):
    answers("First")
    ask(page, "Hi")
    answers("Second")
    assert contents(posted_by(page, button(page, "Regenerate").click)) == ["Hi"]
    expect(page.locator(ANSWER)).to_have_text("Second")
    finish(page)
    with Steps(served.llm):  # A third try that is stopped at once changes nothing.
        posted_by(page, button(page, "Regenerate").click)
        page.keyboard.press("Escape")
        expect(page.locator(".pager")).to_contain_text("2 of 2")
    button(page, "Previous answer").click()
    expect(page.locator(ANSWER)).to_have_text("First")
    assert ask(page, "And?") == ["Hi", "First", "And?"]


def test_editing_asks_again_and_loses_neither_the_draft_nor_later_turns(page, expect, answers):
    answers("Yes")
    ask(page, "One")
    ask(page, "Two")
    message(page).fill("A draft")
    button(page, "Edit message 1").click()
    expect(message(page)).to_have_value("One")
    page.keyboard.press("Escape")
    expect(message(page)).to_have_value("A draft")

    button(page, "Edit message 2").click()
    ask(page, "Refused!")
    reload(page)
    expect(page.locator(QUESTION)).to_have_text(["One", "Two"])
    expect(message(page)).to_have_value("Refused!")
    assert ask(page, "Deux") == ["One", "Yes", "Deux"]
    expect(message(page)).to_have_value("A draft")

    button(page, "Edit message 1").click()
    assert ask(page, "Un") == ["Un"]
    expect(page.locator(QUESTION)).to_have_text(["Un"])
    button(page, "Chats").click()
    expect(page.locator("#chats .title > :first-child")).to_have_text(["Un", "One"])
    page.locator("#chats .title").last.click()
    expect(page.locator(QUESTION)).to_have_text(["One", "Deux"])
