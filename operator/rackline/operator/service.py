"""The operator's process: it serves probes and metrics, and runs consecutive leadership terms."""

import functools
import time
from dataclasses import replace

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from rackline.kube.client import KubernetesClient, connect
from rackline.operator import metrics
from rackline.operator.controller import Controller
from rackline.operator.leader_election import LeaderElector
from rackline.operator.settings import OperatorSettings
from rackline.operator.term import LeaderTerm
from rackline.spec.status import Phase

_QUEUE_STALL_TIMEOUT_SECONDS = 600
_LEASE_READ_TIMEOUT_SECONDS = 15
_RESTART_DELAY_SECONDS = 1
"""The delay between terms, in which a standby can replace a replica whose watch fails repeatedly."""


class OperatorService:
    """One replica of the operator."""

    def __init__(self, kube: KubernetesClient, settings: OperatorSettings) -> None:
        self._kube, self._settings = kube, settings
        self._elector = LeaderElector(
            kube, settings.operator_namespace, settings.lease_name, settings.identity
        )
        self._term = LeaderTerm(kube, settings, self._elector)
        metrics.IS_LEADER.set_function(lambda: self._controller is not None)
        metrics.QUEUE_DEPTH.set_function(lambda: len(self._controller.queue) if self._controller else 0)
        for phase in Phase:
            metrics.JOB_COUNT.labels(phase).set_function(functools.partial(self._count_jobs, phase))

    @property
    def _controller(self) -> Controller | None:
        return self._term.controller

    async def run(self) -> None:
        """Run until SIGTERM or SIGINT."""
        app = web.Application()
        app.router.add_get("/healthz", self._check_liveness)
        app.router.add_get("/readyz", self._check_readiness)
        app.router.add_get("/metrics", make_aiohttp_handler())
        app.on_response_prepare.append(_disable_keep_alive)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, self._settings.host or None, self._settings.port).start()
            while await self._term.run():
                self._term = LeaderTerm(self._kube, self._settings, self._elector, _RESTART_DELAY_SECONDS)
        finally:
            await runner.cleanup()

    def _count_jobs(self, phase: Phase) -> int:
        return self._controller.count_jobs(phase) if self._controller else 0

    async def _check_liveness(self, request: web.Request) -> web.Response:
        """Respond 503 if the work queue is stalled.

        An API server outage does not fail the check, because a restart cannot fix it.
        """
        controller = self._controller
        is_reconciling = controller and controller.has_synced.is_set()
        if controller and is_reconciling and controller.queue.stalled_seconds > _QUEUE_STALL_TIMEOUT_SECONDS:
            return web.Response(status=503, text="the work queue is stalled\n")
        return web.Response(text="ok\n")

    async def _check_readiness(self, request: web.Request) -> web.Response:
        response_time = self._elector.last_response_time
        if response_time is None or time.monotonic() - response_time > _LEASE_READ_TIMEOUT_SECONDS:
            return web.Response(status=503, text="cannot read the Lease\n")
        if self._controller and not self._controller.has_synced.is_set():
            return web.Response(status=503, text="still listing the cluster\n")
        return web.Response(text="leader\n" if self._controller else "standby\n")


async def _disable_keep_alive(request: web.Request, response: web.StreamResponse) -> None:
    """Close the connection after the response.

    An open connection has a task, and Kopf waits 5 s for any task at the end of a term.
    """
    response.force_close()
    response.headers["Connection"] = "close"


async def run_operator(settings: OperatorSettings) -> None:
    """Run one replica until SIGTERM or SIGINT. Raises `KubernetesError` if there are no credentials."""
    async with connect(settings.kubeconfig, settings.context) as kube:
        settings = replace(settings, operator_namespace=settings.operator_namespace or kube.namespace)
        await OperatorService(kube, settings).run()
