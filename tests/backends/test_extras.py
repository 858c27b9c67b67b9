import sys

import pytest

from dunnock import ModelConfig, errors
from tests.contexts import tiny_folder


@pytest.mark.parametrize(
    ("backend", "module", "extra"),
    [("torch", "torch", "gpu"), ("llamacpp", "llama_cpp", "llamacpp")],
)
def test_a_backend_that_is_not_installed_says_how_to_get_it(backend, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.InvalidRequest, match=rf'pip install "\.\[{extra}\]"'):
        ModelConfig(backend=backend).load(tiny_folder())
