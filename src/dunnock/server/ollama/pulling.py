"""`/api/pull` and `/api/delete`, which act on the Hugging Face cache."""

import asyncio
import hashlib
import io
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from dunnock.checks import shown
from dunnock.core.model import ModelConfig
from dunnock.core.paged import read_network
from dunnock.errors import InvalidPath, InvalidRequest
from dunnock.formats import hub
from dunnock.formats.checkpoint import download
from dunnock.formats.hub_source import HubSource
from dunnock.formats.mmproj import fetch_for_images
from dunnock.library.entries import ModelEntry
from dunnock.library.removing import plan_removal
from dunnock.server.body import optional
from dunnock.server.encoding import Json
from dunnock.server.errors import ApiError
from dunnock.server.ollama.dialect import OLLAMA, OllamaBody, line
from dunnock.server.route import Exchange, Route, Stream
from dunnock.stopping import heed_stop

_REPORT_SECONDS = 0.25


class OllamaPullRequest(OllamaBody):
    stream: bool | None = optional("Report the progress in lines of JSON. True by default.")

    inert = frozenset({"insecure", "username", "password"})


async def pull(body: OllamaPullRequest, exchange: Exchange) -> Json | Stream:
    """Download a model from the Hugging Face Hub, such as `hf.co/org/repo:Q4_K_M`."""
    name, known = _allowed_name(body, exchange), None
    with suppress(ApiError):
        known = await exchange.models.find(name)
    source = HubSource.parse(name)
    if known and known.store != "hub" and (await exchange.models.describe(known)).size:
        source = None  # it is here already, and nothing newer can be had
    elif source is None or "/" not in source.repo:
        why = f"there is no model {shown(name)}, and dunnock pulls only from Hugging Face"
        raise ApiError(404, "model_not_found", f"{why}: name it as hf.co/org/repo:Q4_K_M", "model")
    reports = _pulled(source, known, exchange)
    if body.stream is False:
        return [report async for report in reports][-1]

    async def lines() -> AsyncGenerator[str, None]:
        async with aclosing(reports):
            async for report in reports:
                yield line(report)

    return Stream(lines(), lambda: None)


async def delete(body: OllamaBody, exchange: Exchange) -> Json:
    """Remove a model from the Hugging Face cache."""
    entry = await exchange.models.find(_allowed_name(body, exchange))
    if entry.store != "hub":
        why = f"{entry.name} is not a name in the Hugging Face cache, the only store that"
        raise InvalidRequest(f"{why} dunnock removes from", param="model")
    await exchange.models.unload(entry)
    await exchange.models.workers.run_apart(lambda: plan_removal(entry.name).execute(), "removing")
    return {"status": "success"}


def _allowed_name(body: OllamaBody, exchange: Exchange) -> str:
    if not exchange.settings.allow_pull:
        why = "pulling and deleting need --allow-pull; or run `dunnock pull` or `dunnock rm` there"
        raise ApiError(403, "pull_not_allowed", why)
    if not body.model:
        raise InvalidRequest("model is required", param="model")
    return body.model


async def _pulled(
    source: HubSource | None, known: ModelEntry | None, exchange: Exchange
) -> AsyncGenerator[Json, None]:
    yield {"status": "pulling manifest"}
    if source is not None:
        reports: dict[str, Json] = {}  # the latest for each file, until it is sent
        work = partial(_download, source, lambda report: reports.update({report["digest"]: report}))
        task = asyncio.create_task(exchange.models.workers.run_apart(work, "pulling"))
        try:
            while not task.done():
                await asyncio.wait([task], timeout=_REPORT_SECONDS)
                for digest in list(reports):
                    yield reports.pop(digest)
            path = task.result()
        except InvalidPath as error:
            raise ApiError(404, "model_not_found", str(error), "model") from None
        finally:
            task.cancel()
        if known and known.store == "hub" and path != known.source:  # a newer commit has come
            await exchange.models.unload(known)
    yield {"status": "success"}


def _download(source: HubSource, report: Callable[[Json], None]) -> str:
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Reporter(tqdm):
        def __init__(self, *given: Any, **options: Any) -> None:
            options |= {"disable": False, "file": io.StringIO()}
            super().__init__(*given, **options)  # type: ignore[no-untyped-call]

        def display(self, *given: object, **options: object) -> bool:
            digest, counts = hashlib.sha256(self.desc.encode()).hexdigest(), (self.total, self.n)
            sizes = {"total": int(counts[0] or 0), "completed": int(counts[1])}
            report({"status": f"pulling {self.desc}", "digest": f"sha256:{digest}", **sizes})
            return True

        def update(self, n: float | None = 1) -> Any:
            heed_stop()
            return super().update(n)

    hub.progress_bars.set(Reporter)
    preflight = partial(read_network, config=ModelConfig())
    path = download(source, source.repo, refresh=True, preflight=preflight)
    fetch_for_images(source, path)
    return str(path)


ROUTES = (
    Route(OLLAMA, "POST", "/api/pull", OllamaPullRequest, pull),
    Route(OLLAMA, "DELETE", "/api/delete", OllamaBody, delete),
)
