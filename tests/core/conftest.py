import pytest

from tests.contexts import BACKENDS, STATEFUL, load, new_context


@pytest.fixture(params=["plain", *STATEFUL])
def kind(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def model(request, kind):
    return load(request.param, kind=kind)


@pytest.fixture
def context(model):
    context = new_context(model)
    yield context
    context.sequences.audit()
