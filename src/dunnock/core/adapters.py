"""Loading an adapter beside a network's weights."""

from dunnock.core.executor import Adapting, Program
from dunnock.core.sequences import Adapter
from dunnock.errors import ModelLoaderError, UnsupportedModel
from dunnock.models.adapters.fitting import Updates, updates_digest


def no_adapters(backend: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"the {backend} backend does not run adapters: use the cpu or torch backend, or merge one "
        "into a GGUF with `dunnock quantize --adapter`"
    )


def compile_adapter(name: str, updates: Updates, program: Program, backend: str) -> Adapter:
    if not isinstance(program, Adapting):
        raise no_adapters(backend)
    try:
        return Adapter(updates_digest(updates), program.adapter(updates))
    except (MemoryError, OSError) as error:
        raise ModelLoaderError(f"there is no memory for the adapter {name}") from error
