import pytest

from tests.contexts import MODELS, load, new_context


@pytest.fixture(params=MODELS, ids="-".join)
def backend_and_kind(request):
    return request.param


@pytest.fixture
def kind(backend_and_kind):
    return backend_and_kind[1]


@pytest.fixture
def model(backend_and_kind, kind):
    return load(backend_and_kind[0], kind=kind)


@pytest.fixture
def context(model):
    context = new_context(model)
    yield context
    context.sequences.audit()
