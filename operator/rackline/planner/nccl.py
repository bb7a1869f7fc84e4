"""Detects NCCL's network and builds its default variables. docs/node-labels.md gives their sources."""

import re
from collections.abc import Sequence

from rackline.planner.amounts import Amounts, get_container_requests
from rackline.planner.device_claims import has_rdma_claim
from rackline.planner.nodes import Node
from rackline.planner.pods import JobPods
from rackline.planner.providers import detect_provider
from rackline.planner.resources import count_requested_gpus
from rackline.spec import labels

EFA_RESOURCE = "vpc.amazonaws.com/efa"
RDMA_LABELS = ("feature.node.kubernetes.io/rdma.available", "feature.node.kubernetes.io/custom-rdma.enabled")

_SOCKET_ENV_BY_PROVIDER = {
    "AWS": {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "8"},
    "Google Cloud": {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "1"},
}
"""NCCL's own defaults for these providers. It selects them by the NIC's PCI vendor, which a pod's virtual
interface does not have."""

_RDMA_RESOURCE_PATTERN = re.compile(
    r"rdma|roce|infiniband|mlnx|mlx|mellanox|hca|/(res)?ib([\dp_-]|$)|[_-]ib($|[\d_-])"
    r"|^nvidia\.com/(sriov|hostdev|rail)",
    re.IGNORECASE,
)


def find_bypass_network(pods: JobPods, nodes: Sequence[Node]) -> str | None:
    """Return "EFA" or "RDMA" if workers on `nodes` may send tensors over that instead of the pod network.

    An ambiguous case returns RDMA: a missing bandwidth reduces speed, but a wrong one reduces gradient
    precision.
    """
    trainer = pods.trainer
    env = {entry["name"]: entry.get("value") for entry in trainer.get("env") or ()}
    if str(env.get("NCCL_NET")).lower() == "socket":
        return None
    requests = get_container_requests(trainer)
    if requests.get(EFA_RESOURCE):
        return "EFA"
    if env.get("NCCL_IB_DISABLE") == "1":
        return None
    if _requests_rdma_device(pods, requests):
        return "RDMA"
    # Without GPUs the backend is gloo, which uses TCP.
    has_rdma = bool(nodes) and (all(map(_has_rdma, nodes)) or all(map(_has_sharp, nodes)))
    return "RDMA" if has_rdma and pods.gpu_count else None


def build_network_env(pods: JobPods, nodes: Sequence[Node]) -> tuple[dict[str, str], list[str]]:
    """Return the default variables for workers on `nodes`, and a reason for each decision."""
    if len(nodes) < 2:
        return {}, []
    requests = dict(pods.worker.requirements.amounts)
    if EFA_RESOURCE in requests:
        env = {"FI_PROVIDER": "efa"}
        if not any(name.startswith("hugepages-") for name in requests):
            env["FI_EFA_USE_HUGE_PAGE"] = "0"
        return env, ["The workers request EFA devices, so NCCL's libfabric plug-in is set to use them."]

    env, reasons = {}, []
    if all(node.allocatable.get(EFA_RESOURCE) for node in nodes):
        reasons.append(f"Every node has EFA, which NCCL uses only if the container requests {EFA_RESOURCE}.")

    rdma_count = len(list(filter(_has_rdma, nodes)))
    # A device that the pod requests is on every node, regardless of labels, and it may be a NIC.
    may_request_nic = _requests_rdma_device(pods, requests) or any(
        "/" in name and not count_requested_gpus({name: amount}) for name, amount in requests.items()
    )
    if rdma_count == len(nodes):
        env["NCCL_IB_DISABLE"] = "0"
        reasons.append("Every node has RDMA, so NCCL may use it.")
    elif rdma_count and not may_request_nic:
        env["NCCL_IB_DISABLE"] = "1"
        reasons.append(
            f"Only {rdma_count} of {len(nodes)} nodes have RDMA, so NCCL uses sockets on all of them."
        )

    sharp_count = len(list(filter(_has_sharp, nodes)))
    if sharp_count == len(nodes):
        env = {"NCCL_IB_DISABLE": "0", "NCCL_COLLNET_ENABLE": "1"}
        reasons = ["Every node's fabric has SHARP, so NCCL may reduce in the switches."]
    elif sharp_count:
        reasons.append(f"Only {sharp_count} of {len(nodes)} nodes have SHARP, so it stays off.")

    provider = detect_provider(nodes[0].labels)
    if provider and pods.gpu_count and all(detect_provider(node.labels) == provider for node in nodes):
        env |= _SOCKET_ENV_BY_PROVIDER[provider]
        reasons.append(f"{provider} limits the rate of one TCP flow, so NCCL's sockets use several.")
    return env, reasons


def _requests_rdma_device(pods: JobPods, requests: Amounts) -> bool:
    mounts_devices = any(
        (volume.get("hostPath") or {}).get("path", "").startswith("/dev/infiniband")
        for volume in pods.spec.get("volumes") or ()
    )
    return (
        mounts_devices
        or any(amount and _RDMA_RESOURCE_PATTERN.search(name) for name, amount in requests.items())
        or has_rdma_claim(pods.trainer, pods.spec, pods.job.namespace, pods.objects)
    )


def _has_rdma(node: Node) -> bool:
    return any(node.labels.get(label) == "true" for label in RDMA_LABELS) or any(
        name.startswith("rdma/") and amount for name, amount in node.allocatable.items()
    )


def _has_sharp(node: Node) -> bool:
    return node.labels.get(labels.SHARP) == "true"
