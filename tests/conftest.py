from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from dunnock.engine.policy import Policy
from dunnock.text import sandbox


@pytest.fixture(scope="session", autouse=True)
def steady_steps():
    """Step times steer the size of prompt chunks and of drafts. So that the machine's load steers
    no test, every step counts as one on a fast machine that is otherwise idle.
    """
    record = Policy.record

    def steady(policy, jobs, tokens, seconds):
        record(policy, jobs, tokens, 1e-5 * (5 + tokens))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Policy, "record", steady)
        yield record


@pytest.fixture(scope="session", autouse=True)
def one_date():
    """Some chat templates write today's date. It must steer no random model, nor turn mid-test."""
    clock = SimpleNamespace(now=lambda: datetime(2026, 12, 25))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sandbox, "datetime", clock)
        yield clock


@pytest.fixture(scope="session")
def shared_data():
    """Outside files that are not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the outside test files in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def smollm():
    """The Hub id of the real model that tests run."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
