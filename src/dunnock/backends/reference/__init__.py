"""Plain NumPy in float32: the meaning of each operation, and the oracle for other backends."""

from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.config import ModelConfig, Source
from dunnock.core.model import Model
from dunnock.core.paged import load_paged


def load(source: Source, config: ModelConfig) -> Model:
    return load_paged(source, config, ReferenceProgram)
