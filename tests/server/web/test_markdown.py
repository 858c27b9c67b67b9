"""Answers as Markdown."""

import json

import pytest

from tests.server.serving import Steps
from tests.server.web.browsing import (
    ANSWER,
    HTML,
    QUESTION,
    ask,
    button,
    finish,
    message,
    say,
)

pytestmark = pytest.mark.heavy


CODE = 'if a < b:\n\tprint("<b>&amp;</b>")'
SAMPLE = f"""# Title

Some **bold**, *slanted*, ~~struck~~ and `coded` text
on two lines, in main.py, with [a link](https://example.com/a).

3. three
   - nested

4. four

10. ten

> quoted
lazily

| Left | Right |
| --- | --: |
| a | b |

```python
{CODE}

# end
```

Underlined
---

    indented

***
The end."""
HOSTILE = [
    HTML,
    "[a](javascript:alert(1)) [b](JaVaScRiPt&#58;alert(1)) <javascript:alert(1)>",
    "[c](data:text/html,x) [d](/metrics) [e](//example.com) [f][ref]\n\n[ref]: vbscript:x",
    "![g](https://example.com/g.png) ![h](data:image/png;base64,AAAA) ![i](/health) ![j]()",
    '[![k](https://example.com/k.png)](https://example.com/k "x\\" onclick=\\"y")',
    '```"><script>\n</code><script>document.title=1</script>\n```',
]


def test_an_answer_is_drawn_as_markdown_and_can_be_copied(page, expect, answers):
    answers(SAMPLE)
    ask(page, "**Hi**")
    expect(page.locator(QUESTION)).to_have_text("**Hi**")
    answer = page.locator(ANSWER)
    expected = {
        "h3": "Title",
        "strong": "bold",
        "s": "struck",
        "p code": "coded",
        "a[href='https://example.com/a'][rel~=noreferrer]": "a link",
        "ol[start='3'] ul li": "nested",
        "td.right": "b",
    }
    for selector, text in expected.items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer.locator("a")).to_have_count(1)
    expect(page.locator("#announcement")).to_contain_text("Some bold, slanted")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    def copied(pressed):
        pressed.click()
        expect(page.locator("#announcement")).to_have_text("Copied")
        page.locator("#announcement").evaluate("(region) => region.replaceChildren()")
        message(page).fill("")
        message(page).press("ControlOrMeta+V")
        return message(page).input_value()

    assert copied(button(page, "Copy code").first) == f"{CODE}\n\n# end"
    assert copied(button(page, "Copy answer")) == SAMPLE
    page.evaluate("delete Navigator.prototype.clipboard")  # Plain HTTP on a network lacks it.
    assert copied(button(page, "Copy code").last) == "indented"


def test_no_answer_makes_markup_loads_a_picture_or_links_to_a_script(page, expect, answers):
    answers("\n\n".join(HOSTILE))
    ask(page, "Hi")
    expect(page.locator(ANSWER)).to_contain_text(HTML)
    expect(page.locator(ANSWER)).to_contain_text("[a](javascript:alert(1))")
    inside = page.locator(f"{ANSWER} *")
    tags = inside.evaluate_all("(all) => all.map((each) => each.localName)")
    assert set(tags) == {"p", "a", "span", "div", "button", "pre", "code"}
    links = inside.evaluate_all("(all) => all.flatMap((each) => each.href ?? [])")
    assert links == ["https://example.com/g.png", "https://example.com/k"]
    assert page.locator("[onclick], [onerror]").count() == 0


def test_each_stage_of_a_growing_answer_looks_as_if_it_had_come_whole(page):
    differing = page.evaluate(
        """async (texts) => {
          const { MarkdownView } = await import("./web/markdown.js");
          return texts.flatMap((text) => {
            const growing = new MarkdownView();
            const stages = [...text].map((_, end) => text.slice(0, end + 1));
            return stages.filter((stage) => {
              const whole = new MarkdownView();
              whole.finish(stage);
              growing.grow(stage);
              return !growing.root.isEqualNode(whole.root);
            });
          });
        }""",
        [SAMPLE, SAMPLE.replace("\n", "\r\n")],
    )
    assert differing == []


def test_the_work_of_drawing_grows_in_step_with_the_answer(page):
    short, long = page.evaluate(
        """async (sample) => {
          const { MarkdownView } = await import("./web/markdown.js");
          const create = document.createElement.bind(document);
          let made;
          document.createElement = (tag) => (made++, create(tag));
          return [5, 50].map((copies) => {
            const [view, text] = [new MarkdownView(), `${sample}\\n\\n`.repeat(copies)];
            made = 0;
            for (let end = 0; end < text.length; end += 16) view.grow(text.slice(0, end));
            return made;
          });
        }""",
        SAMPLE,
    )
    assert 5 * short < long < 12 * short


def test_a_flood_of_tokens_in_one_block_is_drawn_a_few_times_only(page, expect):
    def event(text):
        return f"data: {json.dumps({'model': 'm', 'choices': [{'delta': {'content': text}}]})}\n\n"

    body = event("```\n") + event("x = 1\n") * 20_000 + event("last") + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    page.evaluate(
        """() => {
          window.changes = 0;
          const observer = new MutationObserver((records) => (changes += records.length));
          observer.observe(turns, { subtree: true, childList: true, characterData: true });
        }"""
    )
    ask(page, "Hi")
    assert page.locator("pre").text_content() == "x = 1\n" * 20_000 + "last"
    assert page.evaluate("changes") < 200


def test_a_selection_survives_the_next_tokens(page, served, expect, answers):
    answers("Hello" + " world" * 100)
    with Steps(served.llm) as steps:
        say(page, "Hi")
        steps.allow(2)
        expect(page.locator(ANSWER)).to_have_text("Hello world")
        page.locator(f"{ANSWER} p").dblclick(position={"x": 10, "y": 10})
    finish(page)
    assert page.evaluate("getSelection().toString().trim()") == "Hello"
