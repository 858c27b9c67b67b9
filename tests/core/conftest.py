import pytest

from tests.contexts import BACKENDS, load, new_context


@pytest.fixture(params=BACKENDS)
def model(request):
    return load(request.param)


@pytest.fixture
def context(model):
    context = new_context(model)
    yield context
    context.sequences.audit()
