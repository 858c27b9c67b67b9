"""The default backend: kernels written in Python and compiled for this CPU."""

from dataclasses import replace
from typing import get_args

from dunnock.backends.cpu.executor import CpuProgram
from dunnock.backends.cpu.jit.isa import choose
from dunnock.backends.cpu.weights import PackedWeights, packed_size
from dunnock.core.loaded import Capabilities
from dunnock.core.model import Model, ModelConfig, Source
from dunnock.core.paged import load_paged, require_memory
from dunnock.core.sequences import KvType
from dunnock.errors import UnsupportedModel
from dunnock.models.network import Network
from dunnock.models.ops import Heads, Recurrence


def load(source: Source, config: ModelConfig) -> Model:
    isa, exact = choose(), config.precision == "f32"

    def check(network: Network) -> None:
        sizes = [heads.size for heads in network.parts(Heads)]
        sizes += [n for rule in network.parts(Recurrence) for n in (rule.key_size, rule.value_size)]
        if odd := [size for size in sizes if size % 8]:
            raise UnsupportedModel(
                f"the cpu backend needs a head size that is a multiple of 8, not {odd[0]}"
            )
        require_memory(packed_size(network, isa, exact))

    def compile(network: Network) -> CpuProgram:
        return CpuProgram(network, PackedWeights(network, isa, exact), config.threads, exact)

    capabilities = Capabilities(kv_types=get_args(KvType), rotates_kv=True)
    return replace(load_paged(source, config, compile, check), capabilities=capabilities)
