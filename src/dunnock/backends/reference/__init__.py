"""Plain NumPy in float32: the meaning of each operation, and the oracle for other backends."""

from dataclasses import replace
from typing import get_args

from dunnock.backends.reference.executor import ReferenceProgram
from dunnock.core.loaded import Capabilities
from dunnock.core.model import Model, ModelConfig, Source
from dunnock.core.paged import load_paged, require_memory
from dunnock.core.sequences import KvType
from dunnock.models.network import Network


def load(source: Source, config: ModelConfig) -> Model:
    def check(network: Network) -> None:
        require_memory(sum(4 * tensor.rows * tensor.columns for tensor in network.tensors))

    capabilities = Capabilities(kv_types=get_args(KvType))
    return replace(load_paged(source, config, ReferenceProgram, check), capabilities=capabilities)
