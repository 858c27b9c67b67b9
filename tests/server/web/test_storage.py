"""What the page keeps over a reload, and what it does when it cannot."""

import json
from pathlib import Path

import pytest

from tests.server.serving import CHAT, Steps, until
from tests.server.web.browsing import (
    ANSWER,
    QUESTION,
    ask,
    button,
    contents,
    finish,
    message,
    opened,
    picker,
    posted_by,
    reload,
    say,
    tab,
    visit,
)

pytestmark = pytest.mark.heavy


FILL = """() => {
  for (let size = 1 << 22, n = 0; size; n++) {
    try { localStorage.setItem(`ballast${n}`, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""
BLOCK = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""


def titles(page):
    button(page, "Chats").click()
    return page.locator("#chats .title > :first-child")


def test_the_conversation_drafts_choices_and_tab_survive_a_reload(page, expect, answers):
    answers("<think>Hm</think>**Hello**")
    ask(page, "Hi")
    note = page.locator(".note").text_content()
    message(page).fill("A draft")
    picker(page).select_option("<i>second</i>")
    button(page, "Settings").click()
    page.get_by_label("Longest answer").fill("2")
    button(page, "Engine").click()
    tab(page, "Rerank").click()
    page.get_by_label("Query").fill("A query")
    page.get_by_label("Documents").fill("A document")
    reload(page)

    expect(page.get_by_label("Query")).to_be_visible()
    expect(page.get_by_label("Query")).to_have_value("A query")
    expect(page.get_by_label("Documents")).to_have_value("A document")
    expect(page.locator("#engine")).to_be_hidden()
    tab(page, "Chat").click()
    expect(page.locator(".answer :is(h2, details p, strong, .note)")).to_have_text(
        ["talker", "Hm", "Hello", note]
    )
    body = posted_by(page, button(page, "Send").click)
    assert contents(body) == ["Hi", "**Hello**", "A draft"]
    assert (body["model"], body["max_tokens"]) == ("<i>second</i>", 2)


def test_a_reload_during_an_answer_keeps_the_message_or_what_has_come(
    page, served, expect, answers
):
    answers("Hello" + " world" * 100)
    with Steps(served.llm) as steps:
        say(page, "Hi")
        until(lambda: steps.begun)
        reload(page)
        expect(message(page)).to_have_value("Hi")
        expect(page.locator("#turns")).to_be_empty()
        until(lambda: served.metric("dunnock_http_requests_total", route=CHAT))
        steps.allow(1)
        expect(page.locator("#requests li")).to_contain_text("cancelled")

        say(page, "Hi")
        steps.allow(3)
        expect(page.locator(ANSWER)).to_have_text("Hello world world")
        reload(page)
        expect(page.locator(ANSWER)).to_have_text("Hello world world")
        expect(message(page)).to_have_value("")


def test_two_tabs_share_a_chat_and_keep_both_versions_when_they_clash(
    page, served, expect, answers
):
    answers("Yes")
    ask(page, "One")
    other = visit(page.context.new_page(), served)
    message(page).fill("Mine")
    assert ask(other, "Two") == ["One", "Yes", "Two"]
    expect(page.locator(".note")).to_contain_text(["token", "token"])
    reload(page)
    expect(message(page)).to_have_value("Mine")

    with Steps(served.llm):
        say(page, "Left")
        say(other, "Right")
    for each, last in ((page, "Left"), (other, "Right")):
        finish(each)
        expect(each.locator(QUESTION)).to_have_text(["One", "Two", last])
    assert any(each.get_by_text("Both versions are kept").count() for each in (page, other))
    for each, last in ((page, "Left"), (other, "Right")):
        reload(each)
        expect(each.locator(QUESTION)).to_have_text(["One", "Two", last])
    expect(titles(page)).to_have_count(2)


def test_a_chat_outlives_a_save_by_a_tab_that_had_not_seen_it(page, served, expect, answers):
    answers("Yes")
    ask(page, "One")
    earlier = page.evaluate("({ ...localStorage })")
    ask(page, "Two")
    [key] = (key for key in earlier if key.startswith("dunnock.chat."))
    rival = json.loads(earlier[key])
    rival["value"]["saves"]["another page"] = 100
    other = visit(page.context.new_page(), served)
    other.evaluate("([key, text]) => localStorage.setItem(key, text)", [key, json.dumps(rival)])
    expect(page.get_by_text("Both versions are kept")).to_be_visible()
    reload(page)
    expect(page.locator(QUESTION)).to_have_text(["One", "Two"])


def test_a_full_storage_is_reported_and_deleting_a_chat_makes_room(page, expect, answers):
    answers("Yes")
    old = "Old" + " world" * 200
    ask(page, old)
    button(page, "New chat").click()
    page.evaluate(FILL)
    ask(page, "New")
    message(page).fill("A draft")
    expect(page.locator("#storage-notice")).to_contain_text("storage is full")
    button(page, "New chat").click()
    expect(titles(page)).to_have_text(["New", old[:80]])
    expect(page.locator("#chats li").first).to_contain_text("Not saved")

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete Old").click()
    expect(page.locator("#storage-notice")).to_be_hidden()
    reload(page)
    expect(titles(page)).to_have_text(["New"])
    assert "A draft" in page.evaluate("localStorage['dunnock.draft']")


def test_a_blocked_storage_is_reported_and_the_chat_can_be_downloaded(
    browser, served, expect, answers
):
    answers("Yes")
    with opened(browser, served, BLOCK) as page:
        expect(page.locator("#storage-notice")).to_contain_text("does not let the page save")
        ask(page, "One")
        assert ask(page, "Two") == ["One", "Yes", "Two"]
        with page.expect_event("dialog") as asked:
            page.evaluate("setTimeout(() => location.reload())")
        assert asked.value.type == "beforeunload"
        asked.value.dismiss()
        button(page, "Chats").click()
        with page.expect_download() as download:
            button(page, "Download One").click()
        text = Path(download.value.path()).read_text(encoding="utf-8")
        assert text == "\n".join(
            f"## You\n\n{each}\n\n## talker\n\nYes\n" for each in ("One", "Two")
        )


def test_what_is_damaged_or_of_another_version_is_left_alone(page, expect, answers):
    answers("Yes")
    answer = {"model": "m", "text": "Kept", "reasoning": "", "note": ""}
    turn = {"text": "Old", "pictures": ["1-2-3"], "answers": [answer], "chosen": 0}
    chat = {"turns": [turn], "updated": 1, "saves": {"a page": 1}}
    stored = {
        "dunnock.chat.good": json.dumps({"version": 1, "value": chat}),
        "dunnock.chat.newer": json.dumps({"version": 2, "value": chat}),
        "dunnock.chat.odd": json.dumps({"version": 1, "value": chat | {"turns": [None]}}),
        "dunnock.chat.cut": '{"version": 1, "val',
    }
    values = {"open": "newer", "tab": "gone", "draft": {"text": 5}, "model.chat": "gone"}
    choices = {f"dunnock.{k}": json.dumps({"version": 1, "value": v}) for k, v in values.items()}
    page.evaluate(
        "(all) => { Object.assign(localStorage, all); sessionStorage.clear(); }", stored | choices
    )
    reload(page)
    assert ask(page, "Hi") == ["Hi"]
    expect(titles(page)).to_have_text(["Hi", "Old"])
    expect(page.get_by_text("this version cannot read")).to_have_count(3)
    page.locator("#chats .title").last.click()
    expect(page.locator(ANSWER)).to_have_text("Kept")
    expect(page.locator(".user")).to_contain_text("Picture 1 is no longer stored")
    assert stored.items() <= page.evaluate("({ ...localStorage })").items()
