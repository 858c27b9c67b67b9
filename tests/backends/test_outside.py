"""The backend in docs/contributing/writing-a-backend.md, installed as that page says."""

import re
import tomllib
from pathlib import Path

import pytest

from dunnock import LLM, SamplingParams, errors
from tests.contexts import tiny_folder

PAGE = Path(__file__).parents[2] / "docs" / "contributing" / "writing-a-backend.md"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The files that an installer makes of the page's module and pyproject.toml."""
    guide = PAGE.read_text()
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL)))
    project = tomllib.loads(blocks["toml"])["project"]
    [(group, entries)] = project["entry-points"].items()
    [(name, target)] = entries.items()
    (tmp_path / f"{target.partition(':')[0]}.py").write_text(blocks["python"])
    info = tmp_path / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    return name


def test_it_serves_requests(installed):
    answers, params = [], SamplingParams(max_tokens=8, seed=1)
    for backend in (installed, "reference"):
        with LLM(tiny_folder(), backend=backend) as llm:
            answers.append([each.token_ids for each in llm.generate(["Hello", "Once"], params)])
            counted = getattr(llm.model, "passes", None)
        assert bool(counted) == (backend == installed)
    assert answers[0] == answers[1]


def test_what_it_declares_that_it_cannot_do_is_refused(installed):
    with pytest.raises(errors.ContextBuilderError, match=f"{installed} backend, kv_type"):
        LLM(tiny_folder(kind="wide"), backend=installed, kv_type="q8_0")
    with pytest.raises(errors.ContextBuilderError, match="from 1 to 64"):
        LLM(tiny_folder(), backend=installed, max_concurrent=65)
