from pathlib import Path

import pytest

from dunnock.engine.policy import Policy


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
