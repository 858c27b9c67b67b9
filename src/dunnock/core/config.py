"""How a model is loaded, and by which backend."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dunnock.checks import one_of, whole
from dunnock.errors import InvalidPath, InvalidRequest
from dunnock.formats.quants import PRECISIONS

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from dunnock.core.model import Model

Source = str | os.PathLike[str]

_MOST_THREADS = 1024
_backends: "dict[str, EntryPoint]" = {}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The settings that a model is loaded with.

    A backend is a function `load(source, config) -> Model`, registered under its name in the
    entry-point group `dunnock.backends`.
    """

    backend: str = "cpu"
    device: str | None = None
    precision: str = "auto"
    threads: int | None = None  # by default, every core that the process may use
    max_model_len: int | None = None  # by default, the model's own limit

    def __post_init__(self) -> None:
        one_of("precision", self.precision, PRECISIONS, InvalidRequest)
        for name, high in (("threads", _MOST_THREADS), ("max_model_len", 2**31 - 1)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole(name, value, 1, high, InvalidRequest))

    def load(self, source: Source) -> "Model":
        """Load a GGUF file, a Hugging Face folder or a model on the Hub."""
        if not isinstance(source, str | os.PathLike):
            raise InvalidPath(f"a model source is a path or a Hub id, not {type(source).__name__}")
        model: Model = find_backend(self.backend).load()(source, self)
        return model

    def load_gguf(self, path: Source) -> "Model":
        """Load a GGUF file, or a split one by any of its shards."""
        return self.load(path)


def find_backend(name: str) -> "EntryPoint":
    from importlib.metadata import entry_points

    if not (isinstance(name, str) and name in _backends):  # this reads every package's metadata
        _backends.update({each.name: each for each in entry_points(group="dunnock.backends")})
    one_of("backend", name, sorted(_backends), InvalidRequest)
    return _backends[name]
