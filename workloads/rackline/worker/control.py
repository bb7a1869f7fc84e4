"""The state that a launcher's main thread shares with the requests of the operator and of other pods."""

import contextlib
import http.client
import threading
import time
from collections.abc import Callable

from rackline.plan import Plan
from rackline.plan.directive import NOTIFICATION_PATH, NOTIFICATION_TIMEOUT_SECONDS, Directive
from rackline.worker.barrier import send_post_request

FIRST_CONTACT_TIMEOUT_SECONDS = 10.0
"""A failed pod that the operator has never reached exits after this long, and is restarted with new pods."""
CONTACT_TIMEOUT_SECONDS = 300.0
"""The same timeout once the operator has reached the pod. It exceeds a failover or an upgrade."""


class ControlChannel:
    """Holds the latest Directive and the notification counter. `on_directive` is called for each new one."""

    def __init__(self, plan: Plan, on_directive: Callable[[], None] = lambda: None) -> None:
        self.directive = Directive(
            token=plan.token, generation=plan.generation, should_start=True, restart_count=plan.restart_count
        )
        self._on_directive = on_directive
        self._notification_count = 0
        self._contacted_at: float | None = None
        self._condition = threading.Condition()

    def submit_directive(self, directive: Directive) -> bool:
        """Store `directive` unless it is a duplicate or stale. Return False if its token differs."""
        with self._condition:
            latest = self.directive
            if directive.token != latest.token:
                return False
            if (directive.generation, directive.should_start) > (latest.generation, latest.should_start):
                self.directive = directive
                self._on_directive()
        return True

    def record_contact(self) -> None:
        """Record a request from the operator."""
        self._contacted_at = time.monotonic()

    def has_contact_expired(self, since: float) -> bool:
        """Return whether the operator contact timeout has elapsed since the monotonic time `since`."""
        if self._contacted_at is None:
            return time.monotonic() >= since + FIRST_CONTACT_TIMEOUT_SECONDS
        return time.monotonic() >= max(since, self._contacted_at) + CONTACT_TIMEOUT_SECONDS

    def add_notification(self) -> None:
        """Increment the counter, which makes the operator poll every worker."""
        with self._condition:
            self._notification_count += 1
            self._condition.notify_all()

    def wait_for_notification(self, previous_count: str) -> str:
        """Return the counter once it differs from `previous_count`, or after NOTIFICATION_TIMEOUT_SECONDS."""
        with self._condition:
            self._condition.wait_for(
                lambda: str(self._notification_count) != previous_count, NOTIFICATION_TIMEOUT_SECONDS
            )
            return str(self._notification_count)


def notify_first_worker(plan: Plan) -> None:
    """Add a notification on the first worker, in the background. If it is lost, a periodic poll follows."""

    def send_notification() -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            send_post_request(*plan.get_launcher_address(0), NOTIFICATION_PATH)

    threading.Thread(target=send_notification, daemon=True).start()
