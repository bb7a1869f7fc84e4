"""Maps the topology and bandwidth labels of cloud providers to one set of level names."""

from collections.abc import Mapping

from rackline.planner.settings import RACK_LEVEL_NAME
from rackline.spec import labels

UNKNOWN_VALUES = ("", "no-imds-data")

_SWITCH_LEVELS = (
    RACK_LEVEL_NAME,
    "block",
    "superblock",
    "fabric",
    *(f"tier-{tier}" for tier in range(4, 10)),
)
PROVIDER_LEVEL_NAMES = ("host", "accelerator", *_SWITCH_LEVELS, "zone", "region")
"""The names of all detectable levels, narrowest first."""

_LEVEL_BY_LABEL = {
    "cloud.google.com/gce-topology-host": "host",
    "nvidia.com/gpu.clique": "accelerator",
    "network.topology.nvidia.com/accelerator": "accelerator",
    "accelerator.topograph.run/domain": "accelerator",
    labels.RACK: RACK_LEVEL_NAME,
    "topology.kubernetes.io/zone": "zone",
    "topology.kubernetes.io/region": "region",
}

# Each provider's switch labels, from the rack up.
_EKS_LABELS = tuple(f"topology.k8s.aws/network-node-layer-{layer}" for layer in (4, 3, 2, 1))
_SWITCH_LABELS = (
    tuple(f"cloud.google.com/gce-topology-{tier}" for tier in ("subblock", "block")),
    _EKS_LABELS,
    ("ib/torset", "agentpool"),
    tuple(f"oci.oraclecloud.com/rdma.{tier}_id" for tier in ("local_block", "network_block", "hpc_island")),
    tuple(f"backend.coreweave.cloud/{tier}" for tier in ("leafgroup", "superpod", "fabric")),
    tuple(f"fabric.topograph.run/tier-{tier}" for tier in range(len(_SWITCH_LEVELS))),
    tuple(f"network.topology.nvidia.com/{tier}" for tier in ("leaf", "spine", "core")),
)
# Every AKS node has an agent pool, which describes the network only together with a ToR set.
_IDENTIFYING_LABELS = frozenset({*keys for keys in _SWITCH_LABELS} - {"agentpool"})

_NIC_MEGABIT_LABELS = (
    "karpenter.k8s.aws/instance-network-bandwidth",
    "eks.amazonaws.com/instance-network-bandwidth",
)
"""The instance's baseline bandwidth in Mbit/s, from Karpenter and from EKS Auto Mode."""

_PROVIDER_BY_LABEL_DOMAIN = {
    "topology.k8s.aws": "AWS",
    "karpenter.k8s.aws": "AWS",
    "eks.amazonaws.com": "AWS",
    "cloud.google.com": "Google Cloud",
}


def detect_provider(node_labels: Mapping[str, str]) -> str | None:
    """Return "AWS" or "Google Cloud" if the node has one of that provider's labels, or else None."""
    providers = (_PROVIDER_BY_LABEL_DOMAIN.get(key.partition("/")[0]) for key in node_labels)
    return next(filter(None, providers), None)


def detect_level_labels(node_labels: Mapping[str, str]) -> dict[str, str]:
    """Return the key of the label that names the node's domain, for each level at which it is known."""
    keys_by_level = {
        level: key for key, level in _LEVEL_BY_LABEL.items() if has_known_value(node_labels, key)
    }
    if present := {
        key for key in node_labels.keys() & _IDENTIFYING_LABELS if has_known_value(node_labels, key)
    }:
        switch_labels = next(keys for keys in _SWITCH_LABELS if not present.isdisjoint(keys))
        if switch_labels is _EKS_LABELS and _EKS_LABELS[0] not in node_labels:
            switch_labels = _EKS_LABELS[1:]
        pairs = zip(_SWITCH_LEVELS, switch_labels, strict=False)
        keys_by_level |= {level: key for level, key in pairs if has_known_value(node_labels, key)}
    return keys_by_level


def detect_nic_bandwidth(node_labels: Mapping[str, str]) -> float | None:
    """Return the node's bandwidth in bit/s from a provider's label, or None."""
    for key in _NIC_MEGABIT_LABELS:
        if (value := node_labels.get(key, "")).isdecimal() and int(value):
            return int(value) * 1e6
    return None


def has_known_value(node_labels: Mapping[str, str], key: str) -> bool:
    return node_labels.get(key, "") not in UNKNOWN_VALUES
