"""Manifests on which the models and the API server must give the same validation result."""


def build_manifest(name="job", **spec):
    template = {"spec": {"containers": [{"name": "train", "image": "train", "command": ["python"]}]}}
    return {
        "apiVersion": "rackline.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {"workers": 2, "template": template, **spec},
    }


def _build_failure_policy(**rule):
    return {"failurePolicy": {"rules": [{"action": "FailJob", **rule}]}}


ON_EXIT_CODES = {"operator": "In", "values": [42]}

VALID_SPECS = [
    {},
    {"workers": 10_000, "processesPerWorker": 8, "port": 65533},
    {"sync": {"strategy": "parameter-server", "servers": 2, "staleness": 2, "codec": "int4"}},
    {"sync": {"strategy": "hierarchical", "stages": {"node": "server", "rack": "ring"}}},
    {"sync": {"staleness": 1, "serverResources": {"requests": {"cpu": 2, "memory": "1.5Gi"}}}},
    {"sync": {"fidelity": "exact", "codec": "none", "offload": "none", "gradientSize": "400Mi"}},
    {"sync": {"strategy": "hierarchical", "offload": "switch", "gradientSize": 1_000_000}},
    {"placement": {"within": "topology.kubernetes.io/zone", "delegate": "kueue", "queue": "team-a"}},
    {"port": 30_000, "networkPolicy": {"openPorts": [29_500, 29_999, 30_003]}},
    _build_failure_policy(onExitCodes=ON_EXIT_CODES),
    _build_failure_policy(onPodConditions=[{"type": "DisruptionTarget"}]),
]

INVALID_SPECS = [
    ({"workers": 0}, "workers"),
    ({"workers": 10_001}, "10000"),
    ({"workers": "4"}, "workers"),
    ({"worker": 4}, "unknown field"),
    ({"port": 65534}, "port"),
    ({"suspend": "true"}, "suspend"),
    ({"template": {"spec": {"containers": []}}}, "containers"),
    ({"sync": {"stratgy": "auto"}}, "unknown field"),
    ({"sync": {"codec": "zip"}}, "int8"),
    ({"sync": {"gradientSize": "400MB"}}, "gradientSize"),
    ({"sync": {"gradientSize": -1}}, "gradientSize"),
    ({"sync": {"strategy": "allreduce", "servers": 2}}, "need parameter servers"),
    ({"sync": {"strategy": "hierarchical", "staleness": 1}}, "need parameter servers"),
    ({"sync": {"fidelity": "exact", "codec": "int8"}}, "allows no codec"),
    ({"sync": {"fidelity": "exact", "offload": "nic"}}, "allows no offload"),
    ({"sync": {"strategy": "decentralized", "offload": "switch"}}, "an offload needs"),
    ({"sync": {"stages": {"rack": "ring"}}}, "stages need strategy: hierarchical"),
    ({"sync": {"staleness": 1, "offload": "nic"}}, "an offload needs"),
    ({"placement": {"queue": "team-a"}}, "set delegate"),
    ({"networkPolicy": {"openPorts": [29_500]}}, "no authentication"),
    ({"port": 6004, "networkPolicy": {"openPorts": [6006]}}, "no authentication"),
    (_build_failure_policy(), "exactly one"),
    (_build_failure_policy(onExitCodes=ON_EXIT_CODES, onPodConditions=[{"type": "Ready"}]), "exactly one"),
]
