"""llama.cpp behind a context, for the architectures and tokenizers that dunnock lacks."""

from dunnock.backends.extras import require
from dunnock.core.model import Model, ModelConfig, Source


def load(source: Source, config: ModelConfig) -> Model:
    require("llama_cpp", backend="llamacpp", extra="llamacpp")
    from dunnock.backends.llamacpp.model import load_model

    return load_model(source, config)
