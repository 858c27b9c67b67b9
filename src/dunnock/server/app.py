"""The routes, the pages and their guards, as one ASGI application."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from starlette import routing
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dunnock.checks import shown
from dunnock.server import guards, openapi
from dunnock.server.errors import ApiError
from dunnock.server.metrics import CONTENT_TYPE, Metrics
from dunnock.server.ollama.dialect import OLLAMA
from dunnock.server.openai.dialect import OPENAI
from dunnock.server.route import ApiDialect, Respond
from dunnock.server.routes import ROUTES
from dunnock.server.settings import LOCAL_ORIGINS, ServerSettings
from dunnock.server.transport import RECORD, WARNING_HEADER, RouteApp, send_error
from dunnock.server.web_page import web_files


def build_app(
    respond: Respond, metrics: Metrics, settings: ServerSettings, *, on_loopback: bool
) -> ASGIApp:
    endpoints = [_Endpoint(r.path, RouteApp(r, respond, settings), r.method) for r in ROUTES]
    endpoints += _pages(metrics, needs_key=settings.api_key is not None)
    router = routing.Router(
        [routing.Route(each.path, each) for each in endpoints], default=_no_route
    )
    # From the inside out. A browser's preflight carries no key, so CORS comes before that check.
    app = guards.limiting_posts(router, settings)
    if settings.api_key is not None:
        app = guards.checking_key(app, settings.api_key)
    app = _with_cors(app, settings.cors_origins)
    if on_loopback or settings.allowed_hosts:
        app = guards.checking_host(app, (*settings.allowed_hosts, settings.host))
    dialects = [(routing.compile_path(route.path)[0], route.dialect) for route in ROUTES]

    def dialect_of(path: str) -> ApiDialect:
        """Even a guard refuses a request in its route's dialect."""
        usual = OLLAMA if path.startswith("/api/") else OPENAI
        return next((dialect for pattern, dialect in dialects if pattern.match(path)), usual)

    return guards.logged(app, metrics, dialect_of)


def _with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    allowing = partial(
        CORSMiddleware,
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=("Retry-After", "X-Request-Id", WARNING_HEADER),
    )
    usual, local = (
        allowing() if origins else app,
        allowing(allow_origin_regex=LOCAL_ORIGINS.pattern),
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        await (local if scope["path"].startswith("/api/") else usual)(scope, receive, send)

    return choose


@dataclass(frozen=True)
class _Endpoint:
    path: str
    app: ASGIApp
    method: str = "GET"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[RECORD].route = self.path.replace(":path}", "}")
        allowed = ("GET", "HEAD") if self.method == "GET" else (self.method,)
        if scope["method"] in allowed:
            return await self.app(scope, receive, send)
        headers = {"Allow": ", ".join(allowed)}
        error = ApiError(405, "method_not_allowed", _unknown(scope), headers=headers)
        await send_error(error, scope, receive, send)


def _pages(metrics: Metrics, *, needs_key: bool) -> Iterator[_Endpoint]:
    async def show_metrics(scope: Scope, receive: Receive, send: Send) -> None:
        await Response(metrics.text(), media_type=CONTENT_TYPE)(scope, receive, send)

    yield _Endpoint("/metrics", show_metrics)
    document = openapi.document(ROUTES, needs_key=needs_key)
    yield _Endpoint("/openapi.json", JSONResponse(document))
    headers = {"Content-Security-Policy": openapi.PAGE_POLICY}
    yield _Endpoint("/docs", HTMLResponse(openapi.page(document), headers=headers))
    for path, reply in web_files():
        yield _Endpoint(path, reply)


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    await send_error(ApiError(404, "route_not_found", _unknown(scope)), scope, receive, send)


def _unknown(scope: Scope) -> str:
    return f"there is no route {scope['method']:.16} {shown(scope['path'])}; /docs lists them"
