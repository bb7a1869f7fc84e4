"""Real Kubernetes for tests and benchmarks. docs/contributing.md describes the tiers."""

from tests.cluster.client import ApiError, Cluster
from tests.cluster.control_plane import ControlPlane
from tests.cluster.processes import Daemon, find_free_port
from tests.cluster.simulated_nodes import SimulatedNodes, get_pod_address
from tests.cluster.tools import MissingPrerequisiteError
from tests.cluster.waiting import wait_until

__all__ = [
    "ApiError",
    "Cluster",
    "ControlPlane",
    "Daemon",
    "MissingPrerequisiteError",
    "SimulatedNodes",
    "find_free_port",
    "get_pod_address",
    "wait_until",
]
