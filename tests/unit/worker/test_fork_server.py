"""The fork server's import throttle, and its request for another worker's modules."""

import socket
import time
from dataclasses import replace

import pytest

from rackline.plan import Progress
from rackline.worker.control import ControlChannel
from rackline.worker.endpoint import Endpoint
from rackline.worker.fork_server import _fetch_module_names
from rackline.worker.preload import ImportThrottle
from tests.plans import build_placed_plan


def measure_pause_seconds(connection, duty_cycle):
    """Return how long the throttle pauses after 20 ms of CPU time."""
    throttle, deadline = ImportThrottle(connection, duty_cycle), time.thread_time() + 0.02
    while time.thread_time() < deadline:
        pass
    started_at = time.monotonic()
    throttle.find_spec("module")
    return time.monotonic() - started_at


def test_import_throttle_pauses_only_until_request_arrives():
    client, server = socket.socketpair()
    with client, server:
        assert measure_pause_seconds(server, duty_cycle=0.2) >= 0.08
        client.sendall(b"{}\n")
        assert measure_pause_seconds(server, duty_cycle=0.0002) < 50


@pytest.mark.parametrize(
    ("served_names", "expected_names"),
    [(["torch", "torch._dynamo"], ["torch", "torch._dynamo"]), (["torch", "json"], []), ([], [])],
)
def test_only_preloadable_modules_are_accepted_from_peer(served_names, expected_names):
    plan = build_placed_plan((2,))
    endpoint = Endpoint(Progress, ControlChannel(plan), get_preloaded_modules=lambda: served_names)
    with endpoint.start_server("127.0.0.1", 0) as server:
        peer = replace(plan.workers[1], host="127.0.0.1", launcher_port=server.socket.getsockname()[1])
        assert _fetch_module_names(replace(plan, workers=(plan.workers[0], peer)), 0) == expected_names
        server.shutdown()
