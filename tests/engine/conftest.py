import pytest

from tests.contexts import BUILT_IN, load


@pytest.fixture(params=BUILT_IN)
def model(request):
    return load(request.param)
