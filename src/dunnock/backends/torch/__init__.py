"""PyTorch on any device that it has, with Triton kernels and CUDA graphs on NVIDIA's cards."""

from dunnock.backends.extras import require
from dunnock.core.model import Model, ModelConfig, Source


def load(source: Source, config: ModelConfig) -> Model:
    require("torch", backend="torch", extra="gpu")
    from dunnock.backends.torch.model import load_model

    return load_model(source, config)
