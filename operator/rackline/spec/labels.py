"""Labels of pods and nodes. docs/node-labels.md describes those of nodes."""

from enum import StrEnum

from rackline.spec.base import GROUP


class PodRole(StrEnum):
    """The values of the ROLE label."""

    WORKER = "worker"
    SERVER = "server"
    AGGREGATOR = "aggregator"


JOB = f"{GROUP}/job"
ROLE = f"{GROUP}/role"
INDEX = f"{GROUP}/index"
ATTEMPT = f"{GROUP}/attempt"
GENERATION = f"{GROUP}/generation"
"""The rendezvous generation for which a pod was created. Pods of release 0.1.0 do not have it."""
JOB_UID = f"{GROUP}/job-uid"
CONTENT = f"{GROUP}/content"
CONTAINER = f"{GROUP}/container"
"""An annotation that names the training container, because a webhook may insert another one before it."""
KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"

RACK = f"{GROUP}/rack"
NIC_BANDWIDTH = f"{GROUP}/nic-bandwidth"
UPLINK_BANDWIDTH = f"{GROUP}/uplink-bandwidth"
ZONE_BANDWIDTH = f"{GROUP}/zone-bandwidth"
AGGREGATOR_MEMORY = f"{GROUP}/aggregator-memory"
NIC_OFFLOAD_CORES = f"{GROUP}/nic-offload-cores"
SHARP = f"{GROUP}/sharp"
FABRIC = f"{GROUP}/fabric"
FABRIC_COORDINATE = f"{GROUP}/fabric-coordinate"
FABRIC_INTERFACES = f"{GROUP}/fabric-interfaces"
NODE_LABELS = (
    *(RACK, NIC_BANDWIDTH, UPLINK_BANDWIDTH, ZONE_BANDWIDTH, AGGREGATOR_MEMORY, NIC_OFFLOAD_CORES, SHARP),
    *(FABRIC, FABRIC_COORDINATE, FABRIC_INTERFACES),
)


def get_bandwidth_label(level: str) -> str:
    """Return the node label that gives the bandwidth out of one domain of `level`."""
    return {"node": NIC_BANDWIDTH, "rack": UPLINK_BANDWIDTH}.get(level, f"{GROUP}/{level}-bandwidth")
