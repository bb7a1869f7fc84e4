"""The TrainingJob that measures the flows, with one worker on each node."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rackline.cli.probe.schedule import ProbeSchedule
from rackline.client.cluster import ClusterJobs, parse_stored_job
from rackline.kube.client import NODE_RESOURCE, KubernetesClient, KubernetesError
from rackline.lifecycle.containers import NONROOT_UID, RESTRICTED_SECURITY_CONTEXT
from rackline.planner import Inventory, TopologySettings
from rackline.planner.constraints import REQUIRED_DURING_SCHEDULING
from rackline.planner.selectors import HOSTNAME_LABEL
from rackline.spec import TrainingJob, labels
from rackline.spec.loading import InputError, load_job
from rackline.worker.probe_format import NODE_VARIABLE, RESULT_PREFIX, STREAM_COUNTS, FlowMeasurement

MAX_NODES = 256
"""The node limit, since the schedule is passed as one argument, which Linux limits to 128 KiB."""
GPU_TAINTS = ("nvidia.com/gpu", "amd.com/gpu")
_CONTAINER_NAME = "probe"
_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class ProbeOptions:
    image: str
    seconds: float
    tolerated_taints: Sequence[str]
    timeout_seconds: int
    """Seconds to wait for the job to start."""


async def build_schedule(
    kube: KubernetesClient,
    settings: TopologySettings,
    selector: str,
    tolerated_taints: Sequence[str],
    log: Callable[[str], None],
) -> ProbeSchedule:
    """Return the schedule for the usable nodes that match `selector`, in the whole cluster's topology.

    Raise InputError unless there are 2 to MAX_NODES of them.
    """
    inventory = Inventory.from_objects(
        [node async for node in kube.list_items(NODE_RESOURCE.build_path())], settings
    )
    node_names = []
    async for manifest in kube.list_items(NODE_RESOURCE.build_path(), {"labelSelector": selector}):
        node = inventory.nodes.get(manifest["metadata"]["name"])
        taints = [taint.key for taint in node.taints if taint.key not in tolerated_taints] if node else []
        if node and node.is_schedulable and not taints:
            node_names.append(node.name)
        elif node:
            reason = (
                f"--tolerate {taints[0]} includes it"
                if node.is_schedulable
                else "it is cordoned or not ready"
            )
            log(f"Skipping {node.name}: {reason}.")
    if not 2 <= len(node_names) <= MAX_NODES:
        raise InputError(
            f"a probe takes 2 to {MAX_NODES} nodes, and found {len(node_names)}: choose them with --selector"
        )
    return ProbeSchedule(inventory.topology, node_names)


def estimate_duration(schedule: ProbeSchedule, seconds: float) -> int:
    """Return the approximate run time in seconds, including warm-up and connection setup."""
    return round(len(schedule.rounds) * len(STREAM_COUNTS) * (1.4 * seconds + 0.3))


def build_probe_job(schedule: ProbeSchedule, options: ProbeOptions) -> TrainingJob:
    """Return the TrainingJob that runs `schedule`."""
    name = f"probe-{secrets.token_hex(3)}"
    argument = json.dumps(
        {"nodes": schedule.node_names, "rounds": schedule.flows_by_round, "seconds": options.seconds},
        separators=(",", ":"),
    )
    container = {
        "name": _CONTAINER_NAME,
        "image": options.image,
        "command": ["python", "-m", "rackline.worker.probe", argument],
        "env": [
            {"name": NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            # The image has no passwd entry for this UID, and parts of torch look up its name and home.
            {"name": "USER", "value": "probe"},
            {"name": "HOME", "value": "/tmp"},
        ],
        "securityContext": RESTRICTED_SECURITY_CONTEXT | {"runAsUser": NONROOT_UID},
        "resources": {"requests": {"cpu": "500m", "memory": "512Mi"}},
    }
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        for node in schedule.node_names
    ]
    anti_affinity_term = {"topologyKey": HOSTNAME_LABEL, "labelSelector": {"matchLabels": {labels.JOB: name}}}
    pod = {
        "containers": [container],
        "automountServiceAccountToken": False,
        "tolerations": [{"key": key, "operator": "Exists"} for key in options.tolerated_taints],
        "affinity": {
            "nodeAffinity": {REQUIRED_DURING_SCHEDULING: {"nodeSelectorTerms": terms}},
            "podAntiAffinity": {REQUIRED_DURING_SCHEDULING: [anti_affinity_term]},
        },
    }
    spec = {
        "workers": len(schedule.node_names),
        "template": {"spec": pod},
        "sync": {"strategy": "allreduce", "fidelity": "exact", "offload": "none"},
        "maxRestarts": 0,
        # These two fields delete the job if the command is killed.
        "activeDeadlineSeconds": options.timeout_seconds + 3 * estimate_duration(schedule, options.seconds),
        "ttlSecondsAfterFinished": 600,
    }
    manifest = {
        "apiVersion": "rackline.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": spec,
    }
    return load_job(manifest, "the probe")


async def run_probe_job(
    kube: KubernetesClient, namespace: str, job: TrainingJob, timeout_seconds: int, log: Callable[[str], None]
) -> list[list[FlowMeasurement]]:
    """Create `job`, return its measurements, and delete it. Raise InputError if it fails or times out."""
    jobs = ClusterJobs(kube)
    await jobs.create(job, namespace)
    try:
        return await _read_measurements(
            jobs, await _wait_for_completion(jobs, namespace, job, timeout_seconds, log)
        )
    finally:
        with suppress(KubernetesError):
            await jobs.delete(namespace, job.name)


async def _wait_for_completion(
    jobs: ClusterJobs, namespace: str, job: TrainingJob, timeout_seconds: int, log: Callable[[str], None]
) -> TrainingJob:
    start_time, last_state = time.monotonic(), None
    while True:
        current = parse_stored_job(await jobs.get(namespace, job.name))
        status = current.status
        if status.phase == "Succeeded":
            return current
        if status.phase == "Failed":
            raise InputError(f"the probe failed (its image needs `python` with torch): {status.message}")
        if status.phase and (status.phase, status.reason) != last_state:
            log(f"{status.phase}: {status.message}")
        last_state = status.phase, status.reason
        deadline_seconds = job.spec.active_deadline_seconds if status.phase == "Running" else None
        if time.monotonic() - start_time > (deadline_seconds or timeout_seconds):
            raise InputError(f"the probe timed out: {status.message or 'no operator reconciled its job'}")
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _read_measurements(jobs: ClusterJobs, job: TrainingJob) -> list[list[FlowMeasurement]]:
    for pod in await jobs.list_pods(job):
        async with jobs.open_log(job.namespace, pod.name, _CONTAINER_NAME, follow=False, tail=None) as chunks:
            output = b"".join([chunk async for chunk in chunks]).decode(errors="replace")
        for line in output.splitlines():
            if line.startswith(RESULT_PREFIX):
                return [
                    [FlowMeasurement(*values) for values in run]
                    for run in json.loads(line.removeprefix(RESULT_PREFIX))
                ]
    raise InputError("the probe's pods left no result: is the operator of the same release as this command?")
