"""The Embed and Rerank tabs."""

import re

import numpy as np
import pytest

from tests.server.serving import Steps, serving, until
from tests.server.web.browsing import HTML, button, opened, picker, posts, tab

pytestmark = pytest.mark.heavy


def run(page, name, lines):
    tab(page, name).click()
    page.get_by_label("Texts" if name == "Embed" else "Documents").fill("\n".join(lines))
    button(page, name).click()


def scores(page, panel):
    return np.float64(page.locator(f"#{panel} td:last-child").all_text_contents())


def test_of_200_lines_the_closest_comes_first_and_is_marked(page, served, expect):
    texts = [f"Line {number}" for number in range(200)]
    texts[0], texts[1], texts[150] = "Hello world", HTML, "Hello world"
    run(page, "Embed", texts)
    rows = page.locator("#embed tbody tr")
    expect(rows).to_have_count(200)
    expect(rows.nth(1)).to_contain_text("Closest line 151")
    expect(page.locator("mark")).to_be_in_viewport()
    expect(page.locator("#embed .results")).to_contain_text(HTML)
    reply = served.client.embeddings.create(model="encoder", input=texts)
    vectors = np.array([each.embedding for each in reply.data])
    np.testing.assert_allclose(
        scores(page, "embed"), np.sort(vectors @ vectors[0])[::-1], atol=1e-3
    )


def test_rerank_shows_the_servers_order_and_numbers(page, served, expect):
    texts = ["Hello world", HTML, "Once upon a time"]
    run(page, "Rerank", texts)
    query = page.get_by_label("Query").input_value()
    body = {"model": "ranker", "query": query, "documents": texts}
    results = served.http.post("/v1/rerank", json=body).json()["results"]
    expect(page.locator("#rerank td .text")).to_have_text([texts[r["index"]] for r in results])
    expect(page.locator("#rerank th").first).to_contain_text("best first")
    expected = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(scores(page, "rerank"), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["Embed", "Rerank"])
def test_a_long_line_is_named_by_its_number_and_can_be_truncated(name, page, expect):
    panel, long = page.locator(f"#{name.lower()}"), "x " * 1000
    run(page, name, ["One", "", "Two", " ", long, "Three"])
    expect(panel.locator(".error")).to_contain_text(re.compile("^Line 5 is too long.*limit is 512"))
    button(page, "Select the line").click()
    selected = "(field) => field.value.slice(field.selectionStart, field.selectionEnd)"
    assert panel.locator("textarea").evaluate(selected) == long
    button(page, "Truncate and try again").click()
    expect(panel.locator("tbody tr")).to_have_count(4)
    expect(panel.get_by_role("status")).to_contain_text("truncated")
    expect(panel.locator(".error")).to_have_count(0)

    panel.get_by_label("Truncate long lines").uncheck()
    button(page, name).click()
    expect(panel.locator(".error")).to_be_visible()
    expect(panel.locator("table")).to_have_count(0)


def test_rerank_with_only_a_chat_model_shows_the_servers_warning(browser, folders, expect):
    with serving(folders["talker"]) as served, opened(browser, served) as page:
        run(page, "Rerank", ["One", "Two"])
        expect(page.locator("#rerank .notice")).to_contain_text("not trained to embed")
        expect(page.locator("#rerank tbody tr")).to_have_count(2)
        expect(page.locator("#rerank")).not_to_contain_text("best first")


def test_three_presses_make_one_job_whose_results_stay_with_their_model(page, served, expect):
    sent, caption = posts(page), page.locator("#embed caption")
    encoder = next(model.llm for model in served.models if model.name == "encoder")
    with Steps(encoder):
        run(page, "Embed", ["One", "Two"])
        button(page, "Embed").click()
        button(page, "Embed").press("Enter")
        picker(page).select_option("other-encoder")
    expect(button(page, "Stop")).to_be_hidden()
    expect(caption).to_have_count(0)
    picker(page).select_option("encoder")
    expect(caption).to_have_text("Results from encoder")

    picker(page).select_option("other-encoder")
    expect(caption).to_have_count(0)
    button(page, "Embed").click(click_count=3, delay=100)
    expect(caption).to_have_text("Results from other-encoder")
    assert [body["model"] for body in sent] == ["encoder", "other-encoder"]


def test_escape_stops_a_job(page, served, expect):
    with Steps(next(model.llm for model in served.models if model.name == "encoder")) as steps:
        run(page, "Embed", ["One", "Two"])
        until(lambda: steps.begun)
        page.keyboard.press("Escape")
        expect(button(page, "Stop")).to_be_hidden()
        until(lambda: served.metric("dunnock_http_requests_total", status="499"))
    expect(page.locator("#embed :is(table, .error)")).to_have_count(0)
