"""`dunnock pull`"""

from functools import partial
from typing import Annotated

from dunnock.cli.console import notice
from dunnock.cli.options import ModelSource
from dunnock.cli.parameters import Option
from dunnock.errors import ModelLoaderError

_BACKEND = "The backend that will run it. With llamacpp, a GGUF of any architecture is downloaded."


def pull(model: ModelSource, backend: Annotated[str, Option(help=_BACKEND)] = "cpu") -> None:
    """Download a model or its newest commit, and print where it is."""
    from dunnock.core.model import ModelConfig, find_backend
    from dunnock.core.paged import read_network
    from dunnock.formats.adapters import AdapterFiles
    from dunnock.formats.checkpoint import locate, open_checkpoint, open_source
    from dunnock.formats.mmproj import fetch_for_images, on_hub

    is_ours = find_backend(backend).name in ("cpu", "reference", "torch")
    preflight = partial(read_network, config=ModelConfig()) if is_ours else None
    path = locate(model, refresh=True, preflight=preflight)
    # Opening it finds a damaged download.
    if isinstance(open_source(str(path), weights=is_ours or path.is_dir()), AdapterFiles):
        try:
            open_checkpoint(model, preflight=preflight)  # this downloads its base
        except ModelLoaderError as error:  # it can still run over another copy of the base
            notice(str(error))
    if is_ours:
        fetch_for_images(on_hub(model), path)
    print(path)
