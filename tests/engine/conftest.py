import pytest

from tests.contexts import BACKENDS, load


@pytest.fixture(params=BACKENDS)
def model(request):
    return load(request.param)
