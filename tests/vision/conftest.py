from functools import cache

import pytest

from tests.seeing import tiny_seer


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    """Gives the folder of a tiny model of a kind. No test may change it."""
    return cache(lambda kind="idefics3": tiny_seer(tmp_path_factory.mktemp(kind), kind))
