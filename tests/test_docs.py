"""The README and the manual: their examples run, and their links lead somewhere.

A page's Python blocks run in order, as one program. One that cannot run here has a line
`<!-- not run: REASON -->` above it.
"""

import gc
import re
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from dunnock import ModelConfig
from dunnock.engine import request
from dunnock.models.families import gemma3
from tests.server.serving import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
SERVER = "http://127.0.0.1:8000"
MOST_TOKENS = 48
# The names that a page's excerpt takes from the file that it stands for.
GIVEN = {"adding-a-model.md": vars(gemma3)}


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def program(page):
    return "\n".join(code for mark, kind, code in blocks(page) if kind == "python" and not mark)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


@for_each(PAGES)
def test_links_and_named_files_exist(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    named = r"\b(?:benchmarks|examples|src|tests)/[\w/]+\.py\b"
    for name in re.findall(named, page.read_text(encoding="utf-8")):
        assert (ROOT / name).exists(), name


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {ROOT / link.partition("#")[0] for link in links(PAGES[0])}


@for_each(PAGES)
def test_every_example_is_python_that_is_run_or_says_why_not(page):
    for _, kind, code in blocks(page):
        assert kind != "py"
        if kind == "python":
            compile(code, page.name, "exec")


@pytest.fixture(scope="module")
def thrifty():
    """Each model loads once, and answers are short and seeded."""
    checked_params = request.checked_params

    def shortened(params):
        params = checked_params(params)
        most = MOST_TOKENS if params.max_tokens is None else min(params.max_tokens, MOST_TOKENS)
        return replace(params, max_tokens=most, seed=params.seed or 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelConfig, "load", cache(ModelConfig.load))
        patch.setattr(request, "checked_params", shortened)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.mark.heavy
@for_each([page for page in PAGES if program(page)])
def test_the_examples_run(page, thrifty, smollm):
    code, names = program(page), {**GIVEN.get(page.name, {}), "__name__": "__main__"}
    with ExitStack() as stack:
        if SERVER in code:
            served = stack.enter_context(serving({"chat": smollm}, {"backend": "cpu"}))
            code = code.replace(SERVER, served.server.url)
        assert "://" not in code or SERVER in program(page), "it would reach another host"
        exec(compile(code, page.name, "exec"), names)
        names.clear()
        gc.collect()  # which closes the page's engines
