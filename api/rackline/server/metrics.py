"""The API's own metrics. They are served without a token, so they name no user, namespace or job."""

import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class MetricsMiddleware:
    """Records request counts and latencies. The `handler` label is a route name, never a path."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "rackline_api_requests", "Completed requests.", ["handler", "method", "code"], registry=registry
        )
        self._durations = Histogram(
            "rackline_api_request_duration_seconds",
            "Time from a request to the start of its response.",
            ["handler"],
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
            registry=registry,
        )
        self._in_flight = Gauge(
            "rackline_api_requests_in_flight", "Open requests, including streams.", registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                handler = getattr(scope.get("route"), "name", None) or "other"
                method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
                self._requests.labels(handler, method, message["status"]).inc()
                self._durations.labels(handler).observe(time.perf_counter() - start_time)
            await send(message)

        with self._in_flight.track_inprogress():
            await self._app(scope, receive, send_and_record)
