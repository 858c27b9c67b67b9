"""`/api/tags`, `/api/show`, `/api/ps` and `/api/version`. None of them loads a model."""

import json
import time
from importlib.metadata import version

from dunnock.errors import UnsupportedModel
from dunnock.library.descriptions import Description
from dunnock.library.entries import ModelEntry
from dunnock.pooling.recipe import GENERATE
from dunnock.server.answers import can_reason
from dunnock.server.body import Fields
from dunnock.server.encoding import Json
from dunnock.server.memory_plan import AGENT_TOKENS
from dunnock.server.ollama.dialect import OLLAMA, OllamaBody, timestamp
from dunnock.server.route import Exchange, Route

# Clients choose their features by this number, so it is the release of Ollama that was matched.
_VERSION = "0.24.0"
_FOR_EVER = 100 * 365 * 86400  # seconds
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}


class OllamaShowRequest(OllamaBody):
    inert = frozenset({"verbose", "options"})


async def show_version(body: Fields, exchange: Exchange) -> Json:
    """Give the `version` of Ollama whose API this is, and `dunnock`'s own."""
    return {"version": _VERSION, "dunnock": version("dunnock")}


async def tags(body: Fields, exchange: Exchange) -> Json:
    """List the models that a request may name."""
    listed = []
    for entry in await exchange.models.offered():
        about = await exchange.models.describe(entry)
        dated = {"modified_at": timestamp(about.modified), "capabilities": _capabilities(about)}
        listed.append(_summary(entry, about) | dated)
    return {"models": listed}


async def running(body: Fields, exchange: Exchange) -> Json:
    """List the models that are loaded. `size` is the most memory that each may take."""
    models, listed = exchange.models, []
    loaded = [(model.entry, model.llm.max_model_len, models.residence(model)) for model in models]
    for entry, length, (size, seconds) in loaded:
        about = await models.describe(entry)
        expiry = timestamp(time.time() + min(seconds, _FOR_EVER))
        state = {"size": size or about.size, "size_vram": 0, "context_length": length}
        listed.append(_summary(entry, about) | state | {"expires_at": expiry})
    return {"models": listed}


async def show(body: OllamaShowRequest, exchange: Exchange) -> Json:
    """Describe one model."""
    entry = await exchange.models.find(body.model)
    about = await exchange.models.describe(entry)
    if about.problem:
        raise UnsupportedModel(f"{entry.name} cannot run: {about.problem}")
    length = (await exchange.models.length(entry) if about.size else 0) or about.max_model_len
    parameters = [
        f"{_OPTION_NAMES.get(name, name):<30} {json.dumps(value, ensure_ascii=False)}"
        for name, given in ({"num_ctx": length or AGENT_TOKENS} | about.sampling).items()
        for value in (given if isinstance(given, list | tuple) else [given])
    ]
    # Some clients look for these words of Go's templates, to learn what a model can do.
    uses = ".Tools .Suffix" if about.fills_in else ".Tools"
    return {
        "modelfile": "\n".join([f"FROM {entry.name}", *(f"PARAMETER {p}" for p in parameters)]),
        "parameters": "\n".join(parameters),
        "template": f"{{# {uses} #}}{about.template}" if _generates(about) else "",
        "system": about.system,
        "details": _details(entry, about),
        "model_info": {
            "general.architecture": about.family,
            "general.basename": entry.name,
            "general.parameter_count": about.parameters,
            f"{about.family}.context_length": length,
            f"{about.family}.embedding_length": about.width,
        },
        "capabilities": _capabilities(about),
        "modified_at": timestamp(about.modified),
    }


def _summary(entry: ModelEntry, about: Description) -> Json:
    name = entry.name if ":" in entry.name else f"{entry.name}:latest"  # clients rely on a tag
    if (entry.store, about.format) == ("hub", "gguf"):
        name = f"hf.co/{name}"  # as Ollama lists what it has pulled from there
    stored = {"size": about.size, "digest": about.digest or "0" * 64}
    return {"name": name, "model": name, **stored, "details": _details(entry, about)}


def _details(entry: ModelEntry, about: Description) -> Json:
    count = about.parameters
    return {
        "parent_model": entry.parent.name if entry.parent else "",
        "format": about.format,
        "family": about.family,
        "families": [about.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": about.type,
    }


def _generates(about: Description) -> bool:
    return about.tasks[:1] in ([], [GENERATE])


def _capabilities(about: Description) -> list[str]:
    if not _generates(about):
        return ["embedding"] if "embed" in about.tasks else []
    more = {"insert": about.fills_in, "vision": about.sees, "thinking": can_reason(about.template)}
    return ["completion", "tools", *filter(more.__getitem__, more)]


ROUTES = (
    Route(OLLAMA, "GET", "/api/version", Fields, show_version),
    Route(OLLAMA, "GET", "/api/tags", Fields, tags),
    Route(OLLAMA, "GET", "/api/ps", Fields, running),
    Route(OLLAMA, "POST", "/api/show", OllamaShowRequest, show),
)
