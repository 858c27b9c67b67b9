"""Libraries that only an optional backend needs."""

from importlib.util import find_spec

from dunnock.errors import InvalidRequest


def require(module: str, *, backend: str, extra: str) -> None:
    """Refuse a backend whose library is missing, saying how to install it."""
    if find_spec(module) is None:
        raise InvalidRequest(
            f"the {backend} backend needs {module}, which is not installed: "
            f'run pip install ".[{extra}]" in a clone of dunnock',
            param="backend",
        )
