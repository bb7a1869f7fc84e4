"""Restricts plain HTTP to loopback, so that no client can authenticate in plain text across a network."""

from http import HTTPStatus
from ipaddress import ip_address

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rackline.client.models import Problem

UNAUTHENTICATED_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})
"""The paths served to other hosts. The dashboard is excluded, since its sign-in page sends a token."""


class PlaintextRestrictionMiddleware:
    """Responds 403 to a request from another host, unless it is for a probe or for metrics.

    `kubectl port-forward` connects to the pod's loopback address, and Kubernetes encrypts the other hops.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in UNAUTHENTICATED_PATHS or _is_loopback_connection(scope):
            await self.app(scope, receive, send)
            return
        problem = Problem(
            code=HTTPStatus.FORBIDDEN.value,
            reason="Forbidden",
            message=(
                "Plain HTTP is accepted only on loopback, because it exposes bearer tokens. Use HTTPS "
                "(port 8443 of the chart's Service) or kubectl port-forward."
            ),
        )
        response = Response(problem.model_dump_json(), problem.code, media_type="application/json")
        await response(scope, receive, send)


def _is_loopback_connection(scope: Scope) -> bool:
    # Both endpoints are checked: a sidecar proxy relays remote requests from 127.0.0.6 to the pod's address.
    endpoints = (scope.get("client"), scope.get("server"))
    return all(endpoint is not None and ip_address(endpoint[0]).is_loopback for endpoint in endpoints)
