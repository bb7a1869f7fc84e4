"""A single-user dashboard on loopback. It has the user's credentials, so it rejects other callers.

Cross-site requests are detected by their headers, and other local users by the owner of the socket.
"""

import asyncio
import os
import re
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from fastapi import Request
from starlette.exceptions import HTTPException

from rackline.local import LocalRun
from rackline.server.app import create_app
from rackline.server.backend import Session
from rackline.server.local_backend import open_local_session
from rackline.server.serving import serve_app
from rackline.worker.listening import create_listener

_LOOPBACK_ADDRESS = "127.0.0.1"
_TCP_TABLE_PATH = Path("/proc/net/tcp")
_TCP_ESTABLISHED = "01"
_SHUTDOWN_DELAY_SECONDS = 1.5
"""The delay after the run ends, in which an open page can fetch the final status."""


@dataclass(frozen=True)
class DashboardAddress:
    url: str
    key: str
    """Authenticates a browser whose socket owner is unknown: on macOS, or through a container's port."""

    def __str__(self) -> str:
        return f"{self.url}  (key, if it asks: {self.key})"


@dataclass(frozen=True)
class LoopbackAuthenticator:
    """Accepts same-origin requests that come from this OS user or that carry `key`."""

    session: Session
    key: str

    async def authenticate(self, request: Request, token: str | None) -> Session:
        _reject_cross_site_request(request)
        if token and secrets.compare_digest(token.encode(), self.key.encode()):
            return self.session
        if await asyncio.to_thread(_is_own_connection, request.scope["client"], request.scope["server"]):
            return self.session
        raise HTTPException(401, "Sign in with the key that rackline printed beside this address.")

    async def check_ready(self) -> None:
        pass


def _reject_cross_site_request(request: Request) -> None:
    host = request.headers.get("Host", "")
    # Any other host name may be a DNS rebinding attack. Any port is accepted, because ssh -L changes it.
    if not re.fullmatch(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", host):
        raise HTTPException(403, f"Open this dashboard at {_LOOPBACK_ADDRESS} or localhost.")
    is_same_origin = request.headers.get("Origin") in (None, f"http://{host}")
    if not is_same_origin or request.headers.get("Sec-Fetch-Site") not in (None, "same-origin", "none"):
        raise HTTPException(403, "This dashboard does not accept cross-site requests.")


def _is_own_connection(client: tuple[str, int] | None, server: tuple[str, int]) -> bool:
    """Return whether this OS user owns the client's socket.

    Only established sockets count, because Linux lists closed ones as owned by root.
    """
    if client is None or not _TCP_TABLE_PATH.exists():
        return False
    expected = [_format_socket_address(*client), _format_socket_address(*server), _TCP_ESTABLISHED]
    rows = map(str.split, _TCP_TABLE_PATH.read_text().splitlines())
    return any(row[1:4] == expected and int(row[7]) == os.getuid() for row in rows)


def _format_socket_address(address: str, port: int) -> str:
    return f"{int.from_bytes(socket.inet_aton(address), sys.byteorder):08X}:{port:04X}"


@asynccontextmanager
async def serve_on_loopback(session: Session, port: int = 0) -> AsyncIterator[DashboardAddress]:
    """Serve `session` until the context exits. Port 0 selects a free port."""
    key = secrets.token_hex(12)
    with create_listener(_LOOPBACK_ADDRESS, port) as listener:
        async with serve_app(create_app(LoopbackAuthenticator(session, key)), listener):
            yield DashboardAddress(f"http://{_LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/", key)


@asynccontextmanager
async def serve_local_dashboard(run: LocalRun, port: int = 0) -> AsyncIterator[DashboardAddress]:
    """Serve the dashboard of `run` until the context exits."""
    async with open_local_session(run) as session, serve_on_loopback(session, port) as address:
        yield address
        if (await session.get_job_index(None)).has_subscribers:
            await asyncio.sleep(_SHUTDOWN_DELAY_SECONDS)
