"""The interface of a component that runs in the launcher, and so outlives the training processes."""

from http.server import BaseHTTPRequestHandler
from typing import Protocol

from rackline.plan import Plan


class LauncherService(Protocol):
    """Serves requests on the launcher's endpoint. It must not import torch."""

    path_prefix: str

    @property
    def has_snapshot(self) -> bool:
        """Whether the service holds training state, which would be lost with the pod."""

    def handle_request(self, request: BaseHTTPRequestHandler) -> None:
        """Write the response to a GET, PUT or POST below `path_prefix`. Each request has its own thread."""

    def start_generation(self, plan: Plan, node_rank: int, generation: int) -> None:
        """Begin `generation`.

        Called after all processes have exited, before the pod arrives at the barrier.
        """

    def transfer_state(self) -> None:
        """Copy the training state to a worker that is not in `Plan.departing_indexes`."""

    def close(self) -> None:
        """Release resources before the launcher exits.

        The processes have ended, and the endpoint still serves.
        """
