"""Plain NumPy in float32: the meaning of each operation, and the oracle for other backends."""

from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.model import Model, ModelConfig, Source
from dunnock.core.paged import load_paged, require_memory
from dunnock.models.network import Network


def load(source: Source, config: ModelConfig) -> Model:
    def check(network: Network) -> None:
        require_memory(sum(4 * tensor.rows * tensor.columns for tensor in network.tensors))

    return load_paged(source, config, ReferenceProgram, check)
