"""The quick tests that reach a dependency, on the lowest version that pyproject.toml allows."""

import re
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.other_pythons import ROOT, OtherPython

AREAS = [
    "cli formats jobs export/test_quantize.py",
    "server",
    "text sampling/test_constraints.py pooling/test_vectors.py test_interface.py test_machine.py",
]


@pytest.mark.heavy
@pytest.mark.parametrize("area", AREAS, ids=lambda area: area.split()[0])
def test_the_quick_tests_pass(area):
    paths = [f"tests/{name}" for name in area.split()]
    assert " passed" in OtherPython("oldest-python").pytest("-m", "not heavy", *paths)


@pytest.mark.heavy
def test_so_do_the_heavy_tests_of_what_subclasses_uvicorn():
    paths = "tests/server/test_command.py", "tests/server/test_connection.py"
    assert " passed" in OtherPython("oldest-python").pytest("-m", "heavy", *paths)


def test_every_dependency_is_imported():
    def plain(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    modules = set(re.findall(r"^ *(?:import|from) (\w+)", source, re.MULTILINE))
    owners = packages_distributions()
    imported = {plain(name) for module in modules for name in owners.get(module, ())}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert set(map(plain, project["dependencies"])) <= imported
