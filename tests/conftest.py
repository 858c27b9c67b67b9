import gc
import logging
import signal
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from dunnock import warning
from dunnock.engine.policy import Policy
from dunnock.text.jinja import sandbox
from tests import mock_hub, templates

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

# Python's collector would otherwise walk the test runner's own objects again and again.
gc.set_threshold(20_000)
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="session", autouse=True)
def none_of_the_users_models(tmp_path_factory):
    """No test reads the config file or the Ollama store of whoever runs it."""
    folder = tmp_path_factory.mktemp("user")
    (folder / "models.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUNNOCK_CONFIG", str(folder / "models.toml"))
        patch.setenv("OLLAMA_MODELS", str(folder))
        yield


@pytest.fixture(autouse=True)
def no_warning_yet():
    """A process logs each kind of warning once, and `serve` turns on the log of requests. No test
    may depend on those before it.
    """
    warning._logged.clear()
    logging.getLogger("dunnock.server").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def no_hub(request, monkeypatch):
    """Any word may be a Hub id, and no quick test may reach the real Hub."""
    if not request.node.get_closest_marker("heavy"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def shared_data():
    """Outside files that are not part of the project. Only heavy tests may need them."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the outside test files in ../shared/data")
    return SHARED_DATA


@pytest.fixture(params=["ours", pytest.param("published", marks=pytest.mark.heavy)])
def template(request):
    """Gives a model's chat template by name: our imitation of it, and then the published one."""
    if request.param == "ours":
        return templates.IMITATIONS.__getitem__
    data = request.getfixturevalue("shared_data")
    paths = {name: data / "templates" / file for name, file in templates.PUBLISHED.items()}
    paths |= {name: data.parent / "cases/templates" / f for name, f in templates.IN_CASES.items()}
    return lambda name: Path(f"{paths[name]}.jinja").read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def smollm():
    """The Hub id of the real model that tests run."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def granite():
    """The Hub id of the real mixture of experts, which was trained to call tools."""
    return "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store of Ollama's."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def own_hub(tmp_path, monkeypatch):
    """A Hub on loopback, with an empty cache."""
    with mock_hub.serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub
