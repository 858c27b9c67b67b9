"""From the option `adapters` to adapters that are loaded beside a model."""

import logging
import os
from collections.abc import Mapping

from dunnock.checks import must_be, shown
from dunnock.core.adapters import compile_adapter, no_adapters
from dunnock.core.context import Context
from dunnock.core.loaded import LoadedModel
from dunnock.core.paged import PagedModel
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.sequences import Adapter
from dunnock.errors import DunnockError, InvalidRequest
from dunnock.formats.adapters import AdapterFiles
from dunnock.formats.checkpoint import FolderCheckpoint, open_adapter
from dunnock.models.adapters.fitting import fit_adapter
from dunnock.models.adapters.reading import read_modules


def checked_adapters(given: object, backend: str) -> dict[str, str]:
    """Each adapter's source by its name. No file is read."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise must_be("adapters", 'a mapping such as {"name": source}', given)
    for name, source in given.items():
        if not (
            isinstance(name, str) and name and isinstance(source, str | os.PathLike) and source
        ):
            raise must_be("adapters", "a mapping from names to paths or Hub ids", {name: source})
    if given and backend == "llamacpp":
        raise no_adapters(backend)
    return {name: os.fspath(source) for name, source in given.items()}


def checked_files(source: str) -> AdapterFiles:
    """The adapter, once it is known to be of a kind that runs. Its base need not be loaded yet."""
    adapter = open_adapter(source)
    try:
        read_modules(adapter)
    finally:
        adapter.close()
    return adapter


def load_adapter(model: LoadedModel, adapter: AdapterFiles) -> Adapter:
    """Any thread may call this, while the model runs too."""
    if not isinstance(model, PagedModel):
        raise no_adapters(model.config.backend)
    updates = fit_adapter(adapter, model.network, model.name)
    if unused := _own_setting(adapter, model):
        why = (
            "%s comes with its own %s, but runs with that of %s. To use it, load the adapter alone"
        )
        logging.getLogger("dunnock").warning(why, adapter.name, unused, model.name)
    return compile_adapter(adapter.name, updates, model.program, model.config.backend)


def require_at_most_one(adapters: Mapping[str, object]) -> None:
    if len(adapters) > 1:
        why = "this command answers with one --adapter; `serve` and a file of requests take several"
        raise InvalidRequest(why, param="adapters")


def use_by_default(context: Context, adapters: Mapping[str, Adapter]) -> None:
    """For a command that answers with its one adapter, if any. The context must still be empty."""
    for adapter in adapters.values():
        if not isinstance(context.sequences, PagedSequences):
            raise InvalidRequest(f"{context.model.name} does not generate text", param="model")
        context.sequences.adapter = adapter


def named_adapter(adapters: Mapping[str, Adapter], name: object) -> Adapter | None:
    if name is None:
        return None
    if isinstance(name, str) and name in adapters:
        return adapters[name]
    known = f"there are {', '.join(adapters)}" if adapters else "give the LLM some as adapters="
    raise InvalidRequest(f"there is no adapter {shown(name)}; {known}", param="adapter")


def _own_setting(adapter: AdapterFiles, model: LoadedModel) -> str:
    """What the adapter's folder has in place of its base's, which a shared base cannot follow."""
    if adapter.is_gguf:
        return ""
    folder = FolderCheckpoint(adapter.name, {}, adapter.path)
    try:
        modules = folder.text("modules.json")
        own = folder.text("chat_template.jinja")
        own = own or (folder.json("tokenizer_config.json") or {}).get("chat_template")
    except DunnockError:  # these files are not used, so they cannot be wrong
        return ""
    if modules and (not model.recipe.methods or "Dense" in modules):
        return "pooling"
    used = model.chat_template.source(has_tools=False).strip()
    return "chat template" if isinstance(own, str) and own.strip() != used else ""
