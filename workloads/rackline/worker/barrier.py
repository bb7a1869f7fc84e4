"""The startup barrier, which the first worker serves over HTTP.

No pod starts its command before all workers have arrived, so a slow image pull cannot exhaust a script's
rendezvous timeout, and a pod of another attempt or generation never starts.
"""

import contextlib
import http.client
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import quote

from rackline.plan import Plan
from rackline.worker.log import log_message

LOG_INTERVAL_SECONDS = 30.0
"""The wait has no timeout: a blocked network is indistinguishable from a pod that is pulling its image."""
_ABORT_POLL_SECONDS = 0.1
_POLL_DELAY_FRACTION = 0.05
"""The poll delay as a fraction of the elapsed wait, which bounds the latency added to a restart."""
_MAX_LOGGED_RANKS = 10
_REQUEST_TIMEOUT_SECONDS = 5


class StartupBarrier:
    """The barrier's server. A worker's `member` name is its node rank; other roles are not awaited."""

    def __init__(self, plan: Plan) -> None:
        self.path = _get_barrier_path(plan)
        self._missing = {str(node_rank) for node_rank in range(1, len(plan.workers))}
        self._unreleased = set(self._missing)
        self._condition = threading.Condition()

    def record_arrival(self, member: str) -> bool:
        """Record that `member` has arrived, and return whether all workers have."""
        with self._condition:
            self._missing.discard(member)
            return not self._missing

    def record_release(self, member: str) -> None:
        """Record that `member` has been released from the barrier."""
        with self._condition:
            self._unreleased.discard(member)
            self._condition.notify_all()

    def wait(self, should_abort: Callable[[], bool] = lambda: False) -> bool:
        """Block until all workers are released, or return False as soon as `should_abort` returns true.

        Otherwise a short command could stop the server before all workers have received their response.
        """
        logged_at = time.monotonic()
        while not should_abort():
            with self._condition:
                if self._condition.wait_for(lambda: not self._unreleased, _ABORT_POLL_SECONDS):
                    return True
                if time.monotonic() - logged_at >= LOG_INTERVAL_SECONDS:
                    logged_at = time.monotonic()
                    _log_wait_reason(self._describe_missing_workers())
        return False

    def _describe_missing_workers(self) -> str:
        ranks = sorted(self._missing or self._unreleased, key=int)
        omitted_count = len(ranks) - _MAX_LOGGED_RANKS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return (
            f"waiting for the pods of node rank {', '.join(ranks[:_MAX_LOGGED_RANKS])}{suffix}; "
            "if they are running, check their logs"
        )


def wait_at_barrier(plan: Plan, member: str, should_abort: Callable[[], bool] = lambda: False) -> bool:
    """Poll the first worker until it releases `member`: a node rank, or the name of another role.

    Returns False as soon as `should_abort` returns true.
    """
    host, port = plan.get_launcher_address(0)
    # A large gang polls less often, so that the first worker can answer every pod.
    max_delay_seconds = max(0.25, len(plan.workers) / 500)
    min_delay_seconds = max(0.01, len(plan.workers) / 1000)
    started_at = logged_at = time.monotonic()
    while not should_abort():
        if not (wait_reason := _request_release(host, port, _get_barrier_path(plan) + member)):
            return True
        if time.monotonic() - logged_at >= LOG_INTERVAL_SECONDS:
            logged_at = time.monotonic()
            _log_wait_reason(f"the first worker, {host}:{port}, {wait_reason}")
        delay_seconds = _POLL_DELAY_FRACTION * (time.monotonic() - started_at)
        time.sleep(min(max(delay_seconds, min_delay_seconds), max_delay_seconds))
    return False


def send_post_request(host: str, port: int, path: str) -> int:
    """Send an empty POST to a launcher and return the HTTP status. Raises OSError or HTTPException."""
    connection = http.client.HTTPConnection(host, port, timeout=_REQUEST_TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        connection.request("POST", path)
        return connection.getresponse().status


def _request_release(host: str, port: int, path: str) -> str | None:
    """Return None if this pod may start, and otherwise the reason to keep waiting."""
    try:
        status = send_post_request(host, port, path)
    except (OSError, http.client.HTTPException) as error:
        return f"cannot be reached ({error}); if it is running, check cluster DNS and egress policies"
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        return "is waiting for other pods, which its log lists"
    return (
        None
        if status == HTTPStatus.NO_CONTENT
        else f"returned HTTP {status}; it is in another attempt or generation"
    )


def _get_barrier_path(plan: Plan) -> str:
    # During an upgrade, pods of one attempt can run different releases, so the path must not change.
    suffix = f"@{plan.generation}" if plan.generation > plan.attempt else ""
    return f"/gate/{quote(plan.token, safe='')}{suffix}/"


def _log_wait_reason(reason: str) -> None:
    log_message(f"not started yet: {reason}")
