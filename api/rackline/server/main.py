"""Entry points of `rackline serve` and `rackline dashboard`. Each runs until SIGINT or SIGTERM."""

import asyncio
import gc
import logging
import signal
import ssl
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from rackline.kube.client import KubernetesClient
from rackline.planner.files import read_settings
from rackline.server.app import create_app
from rackline.server.certificates import load_tls_context, load_tls_context_from_secret
from rackline.server.cluster_backend import open_cluster_backend
from rackline.server.loopback import DashboardAddress, serve_on_loopback
from rackline.server.serving import serve_app
from rackline.worker.listening import create_listener

logger = logging.getLogger(__name__)


class Endpoint(NamedTuple):
    """The addresses to listen on and the source of the TLS certificate, as `rackline serve` takes them."""

    host: str
    port: int
    tls_port: int | None = None
    certificate_path: Path | None = None
    key_path: Path | None = None
    tls_secret_name: str | None = None
    tls_dns_names: Sequence[str] = ()


async def serve_cluster(
    kube: KubernetesClient, endpoint: Endpoint, namespace: str | None, topology: Path | None
) -> None:
    """Serve the API and dashboard on `endpoint` until SIGINT or SIGTERM, authenticating every caller."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    tls_context = await _load_endpoint_tls_context(kube, endpoint)
    if endpoint.tls_port is None:
        tls_context_by_port = {endpoint.port: tls_context}
    else:
        tls_context_by_port = {endpoint.tls_port: tls_context, endpoint.port: None}
    async with (
        open_cluster_backend(kube, read_settings(topology), namespace) as authenticator,
        AsyncExitStack() as stack,
    ):
        app = create_app(authenticator)
        for port, context in tls_context_by_port.items():
            listener = stack.enter_context(create_listener(endpoint.host, port))
            await stack.enter_async_context(serve_app(app, listener, context))
            scheme = "https" if context else "http"
            logger.info("Serving %s on %s://%s:%d", kube.credentials.server, scheme, endpoint.host, port)
        gc.freeze()  # Full collections would otherwise traverse every module and stall requests.
        await _wait_for_shutdown_signal()


async def _load_endpoint_tls_context(kube: KubernetesClient, endpoint: Endpoint) -> ssl.SSLContext | None:
    if endpoint.certificate_path:
        return load_tls_context(endpoint.certificate_path, endpoint.key_path)
    if endpoint.tls_secret_name:
        return await load_tls_context_from_secret(kube, endpoint.tls_secret_name, endpoint.tls_dns_names)
    return None


async def serve_user_dashboard(
    kube: KubernetesClient,
    port: int,
    namespace: str | None,
    topology: Path | None,
    on_ready: Callable[[DashboardAddress], None],
) -> None:
    """Serve the dashboard on loopback with the credentials of `kube`, and call `on_ready` once listening."""
    async with (
        open_cluster_backend(kube, read_settings(topology)) as authenticator,
        serve_on_loopback(
            await authenticator.create_server_session(namespace or kube.namespace), port
        ) as address,
    ):
        on_ready(address)
        await _wait_for_shutdown_signal()


async def _wait_for_shutdown_signal() -> None:
    shutdown = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, shutdown.set)
    await shutdown.wait()
