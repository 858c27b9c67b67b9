"""The routes and their guards, as one ASGI application."""

from collections.abc import Awaitable, Callable, Sequence

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp

from dunnock.checks import shown
from dunnock.server import guards, openapi
from dunnock.server.errors import ApiError
from dunnock.server.metrics import CONTENT_TYPE, Metrics
from dunnock.server.models import Models
from dunnock.server.page import add_page
from dunnock.server.route import Route
from dunnock.server.routes import ROUTES
from dunnock.server.settings import Settings
from dunnock.server.transport import RouteResponse, error_response


def build_app(
    models: Models, settings: Settings, *, on_loopback: bool, routes: Sequence[Route] = ROUTES
) -> ASGIApp:
    metrics = Metrics(models)
    # From the inside out. A browser's preflight carries no key, so CORS comes before that check.
    api = _api(models, settings, metrics, routes)
    app: ASGIApp = guards.OpenLimit(api, settings.max_open_requests)
    if settings.api_key is not None:
        app = guards.KeyCheck(app, settings.api_key)
    if settings.cors_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("Retry-After", "X-Request-Id"),
        )
    if on_loopback or settings.allowed_hosts:
        app = guards.HostCheck(app, (*settings.allowed_hosts, settings.host))
    return guards.Logged(app, metrics)


def _api(models: Models, settings: Settings, metrics: Metrics, routes: Sequence[Route]) -> FastAPI:
    api = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
    document = openapi.document(routes, needs_key=settings.api_key is not None)
    page = openapi.page(document)

    def endpoint(route: Route) -> Callable[[], Awaitable[Response]]:
        async def respond() -> Response:
            return RouteResponse(route, models, settings)

        return respond

    for route in routes:
        methods = ["GET", "HEAD"] if route.method == "GET" else [route.method]
        api.add_api_route(route.path, endpoint(route), methods=methods)

    @api.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE)

    @api.get("/openapi.json")
    async def show_document() -> Response:
        return JSONResponse(document)

    @api.get("/docs")
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": openapi.PAGE_POLICY})

    add_page(api)
    return api


async def _no_route(request: Request, error: HTTPException) -> Response:
    why = f"there is no route {request.method:.16} {shown(request.scope['path'])}; /docs lists them"
    code = "method_not_allowed" if error.status_code == 405 else "route_not_found"
    return error_response(request.scope, ApiError(error.status_code, code, why), error.headers)
