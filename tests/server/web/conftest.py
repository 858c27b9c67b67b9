"""Headless Chromium, and a real server with tiny models for it to visit."""

import os
import shutil

import pytest

from tests.server.serving import PATIENCE, serving
from tests.server.web.browsing import opened
from tests.talking import THINKER, script, talker
from tests.tiny import tiny_model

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
    """It lasts for one module only, because its event loop would get in other tests' way."""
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


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "relevant"}}
    return {
        "talker": talker(root / "talker", FUSSY),
        "<i>second</i>": tiny_model(root / "second"),
        "encoder": tiny_model(root / "encoder", "bert"),
        "other-encoder": tiny_model(root / "other", "bert"),
        "ranker": tiny_model(root / "ranker", "bert", **head),
    }


@pytest.fixture
def served(folders):
    with serving(folders, {"max_concurrent": 1, "speculate": "off"}) as served:
        yield served


@pytest.fixture
def page(browser, served):
    with opened(browser, served) as page:
        yield page


@pytest.fixture
def answers(served, monkeypatch):
    """Call it with the text that the talker is to give from now on."""
    return lambda text: script(monkeypatch, served.llm.tokenizer, text)
