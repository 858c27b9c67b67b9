from pathlib import Path

import pytest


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
