"""The operator's instruction to a launcher, and the request paths of an in-place restart.

JSON keys are derived from the field names, and pods outlive upgrades of the operator: never rename a field.
"""

from dataclasses import dataclass

from rackline.plan.document import Document
from rackline.plan.model import Plan

DIRECTIVE_PATH = "/directive"
"""The path to which the operator POSTs a Directive."""
NOTIFICATION_PATH = "/notifications/"
"""A path on the first worker. A POST increments a counter, after a failure or a restart in any pod. A GET,
with the last value that the caller received appended, returns the counter once it differs."""
NOTIFICATION_TIMEOUT_SECONDS = 30
"""The timeout after which a GET of NOTIFICATION_PATH returns the unchanged counter."""


@dataclass(frozen=True, kw_only=True)
class Directive(Document):
    """A request to stop all earlier generations' processes and, if `should_start`, start `generation`."""

    token: str
    """`Plan.token` of the attempt."""
    generation: int
    should_start: bool = False
    restart_count: int = 0
    is_graceful: bool = False
    """Whether no rank has failed, so that the processes can still run collectives while they stop."""
    grace_seconds: int = 30
    """The time between SIGTERM and SIGKILL."""
    plan: Plan | None = None
    """The new Plan, if it has changed since the pod was created."""
