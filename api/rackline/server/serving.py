"""Runs the application on uvicorn, inside the caller's event loop."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
from fastapi import FastAPI

from rackline.server.plaintext import PlaintextRestrictionMiddleware

_SHUTDOWN_TIMEOUT_SECONDS = 5
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
"""The idle timeout. It exceeds ingress-nginx's 60 s, so that the proxy never reuses a closed connection."""


class _EmbeddedServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Install no signal handlers: the command that embeds the server owns them."""
        return nullcontext()


@asynccontextmanager
async def serve_app(
    app: FastAPI, listener: socket.socket, tls_context: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """Serve `app` on `listener` until the context exits.

    With `tls_context` the protocol is HTTPS. Without it, other hosts reach only the probes and metrics.
    """
    # asyncio sets TCP_NODELAY only on sockets created with IPPROTO_TCP. Without it, responses stall 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app if tls_context else PlaintextRestrictionMiddleware(app),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        # X-Forwarded-For must not replace the client address that the plain-text restriction checks.
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_context_factory=(lambda _config, _default_factory: tls_context) if tls_context else None,
    )
    config.load()
    server = _EmbeddedServer(config)
    server_task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        app.state.closing.set()
        server.should_exit = True
        await server_task
