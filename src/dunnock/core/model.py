"""Loading a model on a backend, and making contexts for it."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from dunnock.checks import one_of
from dunnock.core.builder import ContextBuilder
from dunnock.core.loaded import LoadedModel, LoadOptions
from dunnock.errors import InvalidPath, InvalidRequest
from dunnock.machine import release_freed_memory

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Source = str | os.PathLike[str]

_backends: "dict[str, EntryPoint]" = {}


@dataclass(frozen=True, kw_only=True)
class ModelConfig(LoadOptions):
    """The settings that a model is loaded with.

    A backend is a function `load(source, config) -> Model`, registered under its name in the
    entry-point group `dunnock.backends`.
    """

    def load(self, source: Source) -> "Model":
        """Load a GGUF file, a Hugging Face folder or a model on the Hub."""
        if not isinstance(source, str | os.PathLike):
            raise InvalidPath(f"a model source is a path or a Hub id, not {type(source).__name__}")
        if self.backend == "cpu":  # finding its entry point would take 30 ms
            load = import_module("dunnock.backends.cpu").load
        else:
            load = find_backend(self.backend).load()
        model: Model = load(source, self)
        release_freed_memory()  # building a large tokenizer leaves tens of megabytes
        return model

    def load_gguf(self, path: Source) -> "Model":
        """Load a GGUF file, or a split one by any of its shards."""
        return self.load(path)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(LoadedModel):
    """Weights and tokenizer. It is immutable, and any number of contexts share it.

    A backend subclasses it. What only backends and the engine use is provisional, like `Sequences`.
    """

    config: ModelConfig

    def context(self) -> ContextBuilder:
        return ContextBuilder(self)


def find_backend(name: str) -> "EntryPoint":
    from importlib.metadata import entry_points

    if not (isinstance(name, str) and name in _backends):  # this reads every package's metadata
        _backends.update({each.name: each for each in entry_points(group="dunnock.backends")})
    one_of("backend", name, sorted(_backends), InvalidRequest)
    return _backends[name]
