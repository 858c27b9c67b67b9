"""Phones, the keyboard, input methods and right-to-left text."""

import pytest

from tests.server.serving import Steps, serving
from tests.server.web.browsing import (
    ANSWER,
    PHONE,
    QUESTION,
    ask,
    button,
    contents,
    message,
    opened,
    posted_by,
    posts,
    tab,
)
from tests.talking import script

pytestmark = pytest.mark.heavy


HEBREW, ARABIC = "שלום עולם.", "مرحبا بالعالم."
OVERFLOWING = """[...document.querySelectorAll("html, .card, #log, #requests, .picker")]
  .filter((e) => e.scrollWidth > e.clientWidth
    || (e.matches("html") && e.scrollHeight > e.clientHeight))
  .map((e) => e.id || e.className || e.tagName)"""
# This gives the left edges of the first and the last character.
EDGES = """(node) => [0, node.textContent.length - 1].map((at) => {
  const range = new Range();
  range.setStart(node.firstChild, at);
  range.setEnd(node.firstChild, at + 1);
  return range.getBoundingClientRect().left;
})"""


@pytest.mark.parametrize("width", [320, 390])
def test_a_phone_shows_whole_names_and_nothing_overflows(
    width, browser, folders, expect, monkeypatch
):
    options = PHONE | {
        "viewport": {"width": width, "height": 640},
        "http_credentials": {"username": "", "password": "sesame"},
    }
    name = "HuggingFaceTB/SmolLM2-135M-Instruct-" + "long" * 10
    named = {name: folders["talker"], "encoder": folders["encoder"]}
    with serving(named, api_key="sesame") as served, opened(browser, served, **options) as page:
        shown = page.locator("#chat .picker .name")
        expect(shown).to_have_text(name)
        expect(shown).to_be_in_viewport(ratio=1)
        wide = "Hello" * 20
        script(monkeypatch, served.llm.tokenizer, f"{wide}\n```\n{wide}\n```\n|{wide}|\n|-|\n")
        message(page).fill("x" * 200)
        button(page, "Send").tap()
        expect(page.locator(".note")).to_contain_text("token")
        for each in ("Chat", "Embed", "Rerank", "Models"):
            tab(page, each).tap()
            assert page.evaluate(OVERFLOWING) == []
        button(page, "Engine").tap()
        expect(page.locator("#requests li")).to_contain_text("completed")
        assert page.evaluate(OVERFLOWING) == []
        tab(page, "Chat").tap()
        expect(message(page)).to_be_in_viewport(ratio=1)


def test_a_phone_on_its_side_has_a_place_to_type(browser, served, expect, answers):
    answers("Hello\n\n" * 20)
    with opened(browser, served, **PHONE | {"viewport": {"width": 844, "height": 390}}) as page:
        expect(message(page)).to_be_in_viewport(ratio=1)
        message(page).fill("Hi")
        button(page, "Send").tap()
        expect(page.locator(".note")).to_contain_text("token")
        button(page, "Settings").tap()
        message(page).fill("A line\n" * 20)
        for height in (390, 180):  # An on-screen keyboard leaves the second.
            page.set_viewport_size({"width": 844, "height": height})
            expect(message(page)).to_be_in_viewport(ratio=1)
            expect(button(page, "Send")).to_be_in_viewport(ratio=1)


def test_on_a_phone_enter_starts_a_line_and_the_button_sends(browser, served):
    with opened(browser, served, **PHONE) as page:
        message(page).tap()
        page.keyboard.type("One\nTwo")
        assert contents(posted_by(page, button(page, "Send").tap)) == ["One\nTwo"]


def test_with_a_keyboard_shift_and_enter_start_a_line(page):
    message(page).press_sequentially("One")
    page.keyboard.press("Shift+Enter")
    assert contents(posted_by(page, lambda: page.keyboard.type("Two\n"))) == ["One\nTwo"]


def test_an_input_methods_keys_neither_send_nor_stop(page, served, expect, answers):
    answers("Hello")
    sent, devtools = posts(page), page.context.new_cdp_session(page)

    def compose(text):
        devtools.send(
            "Input.imeSetComposition", {"text": text, "selectionStart": 2, "selectionEnd": 2}
        )

    def press(key, code):
        devtools.send(
            "Input.dispatchKeyEvent",
            {"type": "rawKeyDown", "key": key, "windowsVirtualKeyCode": code},
        )

    message(page).focus()
    compose("とり")
    press("Enter", 13)
    devtools.send("Input.insertText", {"text": "鳥"})
    press("Enter", 229)  # Safari sends the confirming key only now.
    expect(message(page)).to_have_value("鳥")
    with Steps(served.llm):
        posted_by(page, lambda: page.keyboard.press("Enter"))
        compose("すず")
        press("Escape", 27)
    expect(page.locator(".note")).to_contain_text("token")
    devtools.send(
        "Input.insertText", {"text": "雀"}
    )  # The answer's end has left the composition open.
    expect(message(page)).to_have_value("雀")
    assert list(map(contents, sent)) == [["鳥"]]


def test_right_to_left_text_runs_from_the_right(page, expect, answers):
    answers(f"{ARABIC}\n\nHello.\n\n- {HEBREW}\n\n```\n{HEBREW}\n```")
    message(page).fill(HEBREW)
    expect(message(page)).to_have_css("direction", "rtl")
    ask(page, HEBREW)
    directions = page.locator(f"{ANSWER} > *").evaluate_all(
        "(all) => all.map((each) => getComputedStyle(each).direction)"
    )
    assert directions == ["rtl", "ltr", "rtl", "ltr"]
    for selector in (QUESTION, f"{ANSWER} p", f"{ANSWER} li"):
        first, full_stop = page.locator(selector).first.evaluate(EDGES)
        assert full_stop < first

    tab(page, "Embed").click()
    page.get_by_label("Texts").fill(ARABIC)
    button(page, "Embed").click()
    first, full_stop = page.locator("#embed td .text").evaluate(EDGES)
    assert full_stop < first


def test_the_keyboard_reaches_everything(page, expect, answers):
    def press(key):
        page.keyboard.press(key)
        return page.evaluate(
            "((e) => e.ariaLabel || e.name || e.textContent)(document.activeElement)"
        )

    assert press("Tab") == "Chat"
    assert [press("ArrowLeft") for _ in range(3)] == ["Models", "Rerank", "Embed"]
    assert [press("Tab") for _ in range(5)] == ["Engine", "API", "Model", "texts", "run"]
    page.keyboard.press("Enter")
    expect(page.locator("#embed tbody tr")).to_have_count(3)
    assert [press("Shift+Tab") for _ in range(5)][-1] == "Embed"
    assert press("Home") == "Chat"
    answers("Hello")
    ask(page, "Hi")
    order = ["Attach a picture", "Regenerate", "Copy answer", "Edit message 1", "Conversation"]
    order += ["Settings", "Chats"]
    assert [press("Shift+Tab") for _ in order] == order
    assert [press("Enter"), press("Escape")] == ["Close", "Chats"]
