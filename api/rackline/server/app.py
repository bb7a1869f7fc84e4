"""The FastAPI application factory."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from rackline.client.models import Problem
from rackline.server.backend import Authenticator
from rackline.server.errors import add_exception_handlers
from rackline.server.metrics import MetricsMiddleware
from rackline.server.routes import cluster, job_resources, jobs, logs, plans
from rackline.server.static_files import SecurityHeadersMiddleware, mount_dashboard
from rackline.server.streams import StreamAuthorizationMiddleware


def create_app(authenticator: Authenticator) -> FastAPI:
    """Return the application. Setting the event `app.state.closing` ends its open streams."""
    app = FastAPI(
        title="Rackline",
        version=version("rackline"),
        summary="TrainingJobs, with the permissions that Kubernetes grants the caller's token.",
        docs_url=None,  # FastAPI's two documentation pages load their code from a CDN.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses={code: {"model": Problem, "description": "An error."} for code in ("4XX", "5XX")},
    )
    app.state.authenticator = authenticator
    app.state.closing = asyncio.Event()
    registry = CollectorRegistry()
    for module in (jobs, job_resources, logs, cluster, plans):
        app.include_router(module.router, prefix="/api/v1")

    # Route names are the values of the `handler` metric label.
    @app.get("/healthz", name="health", include_in_schema=False)
    async def check_health() -> Response:
        return PlainTextResponse("ok")

    @app.get("/readyz", name="readiness", include_in_schema=False)
    async def check_readiness() -> Response:
        await authenticator.check_ready()
        return PlainTextResponse("ok")

    @app.get("/metrics", name="metrics", include_in_schema=False)
    async def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    mount_dashboard(app)
    add_exception_handlers(app)
    app.add_middleware(StreamAuthorizationMiddleware)
    app.add_middleware(SecurityHeadersMiddleware)
    app.add_middleware(MetricsMiddleware, registry=registry)
    return app
