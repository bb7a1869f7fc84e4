"""The rate at which jobs become bound pods, compared with bare pods posted directly to the API server."""

import asyncio
import statistics
import time
from typing import NamedTuple

import kopf
import uvloop

from benchmarks.cluster_load import build_node, get_cpu_seconds, run_concurrently, watch_collection
from benchmarks.results import Target, format_spread, publish_results
from rackline.kube.client import JOB_RESOURCE, NODE_RESOURCE, POD_RESOURCE, connect
from rackline.kube.reflector import Reflector
from rackline.lifecycle import PodSlot
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.pod_builder import build_pod
from rackline.spec import TrainingJob
from tests.integration.operator.harness import OperatorProcess, build_manifest, start_dedicated_cluster

JOB_COUNT, WORKER_COUNT, NODE_COUNT, RACK_SIZE = 100, 8, 128, 8


class Measurement(NamedTuple):
    rate: float
    kubernetes_cpu: float
    """Milliseconds per pod."""
    operator_cpu: float


def build_jobs(device, count):
    resources = {"resources": {"requests": {"cpu": "1"}, "limits": {device: 1}}}
    return [build_manifest(f"job-{index}", WORKER_COUNT, container=resources) for index in range(count)]


async def measure_bind_rate(cluster, kube, namespace, resource, bodies, pods, operator=None):
    def read_clocks():
        kubernetes = sum(
            map(get_cpu_seconds, (cluster.etcd, cluster.api_server, cluster.scheduler, cluster.controllers))
        )
        return time.perf_counter(), kubernetes, get_cpu_seconds(operator) if operator else 0

    async with watch_collection(
        kube, POD_RESOURCE.build_path(namespace), {"fieldSelector": "spec.nodeName!="}
    ) as bound:
        before = read_clocks()
        await run_concurrently(lambda body: kube.create(resource.build_path(namespace), body), bodies)
        await bound.wait_until(lambda objects: len(objects) >= pods)
        seconds, *cpu = (end - start for start, end in zip(before, read_clocks(), strict=True))
    return Measurement(pods / seconds, *(1000 * cpu_seconds / pods for cpu_seconds in cpu))


async def measure_bare_pods(cluster, kube, device, count):
    pods = [
        {"metadata": {"name": f"{job['metadata']['name']}-{index}"}, **job["spec"]["template"]}
        for job in build_jobs(device, count)
        for index in range(WORKER_COUNT)
    ]
    return await measure_bind_rate(cluster, kube, cluster.create_namespace(), POD_RESOURCE, pods, len(pods))


async def measure_prebuilt_pods(cluster, kube, device, count):
    """Return the bind rate of the operator's pods, which are larger, posted without a job's other objects."""
    namespace, pods = cluster.create_namespace(), []
    for index, body in enumerate(build_jobs(device, count)):
        job = TrainingJob.model_validate(body | {"metadata": body["metadata"] | {"namespace": namespace}})
        slots = [PodSlot("worker", worker, f"node-{index}") for worker in range(WORKER_COUNT)]
        pods += [build_pod(job, slot, None, RuntimeImage("rackline:test")) for slot in slots]
    for pod in pods:
        del pod["metadata"]["ownerReferences"]
    return await measure_bind_rate(cluster, kube, namespace, POD_RESOURCE, pods, len(pods))


async def measure_jobs(cluster, kube, device, count):
    namespace = cluster.create_namespace()
    with OperatorProcess(cluster) as operator:
        operator.wait_for_role("leader")
        rate = await measure_bind_rate(
            cluster, kube, namespace, JOB_RESOURCE, build_jobs(device, count), count * WORKER_COUNT, operator
        )
        operator.stop()
    return rate


async def measure_watch_costs(kube):
    """Return the CPU seconds per pod that the reflector and Kopf take to call an empty handler."""
    uids, started = set(), time.process_time()
    await Reflector(
        kube, POD_RESOURCE.build_path(), lambda pod: uids.add(pod["metadata"]["uid"]), print
    ).relist()
    reflector_cost = (time.process_time() - started) / len(uids)
    registry, done, pending_uids = kopf.OperatorRegistry(), asyncio.Event(), set(uids)

    @kopf.on.login(registry=registry)
    async def create_session(**_):
        return kopf.AiohttpSession(server=kube.credentials.server, aiohttp_session=kube.create_session())

    @kopf.on.event("v1", "pods", registry=registry)
    async def handle_pod_event(uid, **_):
        pending_uids.discard(uid)
        if not pending_uids and not done.is_set():
            costs.append((time.process_time() - started) / len(uids))
            done.set()

    costs, started = [reflector_cost], time.process_time()
    await kopf.operator(registry=registry, standalone=True, clusterwide=True, stop_flag=done)
    return costs


async def run_rounds(cluster, methods, rounds, scale):
    # Each run has a device of its own, so it starts on an empty cluster with no cleanup in the background.
    devices = [f"example.com/device-{run}" for run in range(len(methods) * (rounds + 1))]
    async with connect(str(cluster.kubeconfig)) as kube:
        nodes = (
            build_node(index, RACK_SIZE, dict.fromkeys(devices, "8")) for index in range(NODE_COUNT * scale)
        )
        await run_concurrently(lambda body: kube.create(NODE_RESOURCE.build_path(), body), nodes)
        rates = {method: [] for method in methods}
        for method in rates:
            await method(cluster, kube, devices.pop(), count=2)
        for _ in range(rounds):
            for method, measurements in rates.items():
                await asyncio.sleep(2)  # For the scheduler's rate limit to refill, and its Events to drain.
                measurements.append(await method(cluster, kube, devices.pop(), JOB_COUNT * scale))
        return rates, await measure_watch_costs(kube)


ROW_LABELS = {
    measure_bare_pods: "Bare pods (the limit)",
    measure_prebuilt_pods: "Rackline's pods, posted directly",
    measure_jobs: "TrainingJobs",
}
SCENARIOS = [
    ("default", None, (measure_bare_pods, measure_jobs), 1, 1, 0.9),
    ("500 requests/s, ten times the jobs and nodes", 500, (measure_bare_pods, measure_jobs), 1, 10, None),
    ("500 requests/s", 500, tuple(ROW_LABELS), 3, 1, 0.65),
]


def main():
    rows, targets = [], []
    for name, limit, methods, rounds, scale, goal in SCENARIOS:
        with start_dedicated_cluster(requests_per_second=limit) as cluster:
            runs, (reflector_cost, kopf_cost) = uvloop.run(run_rounds(cluster, methods, rounds, scale))
        medians = {
            method: Measurement(*map(statistics.median, zip(*runs[method], strict=True)))
            for method in methods
        }
        shares = {method: medians[method].rate / medians[measure_bare_pods].rate for method in methods}
        rows += [
            {
                "Rate limits": name,
                "Submitted": ROW_LABELS[method],
                "Pods/s": format_spread([run.rate for run in runs[method]]),
                "Share": f"{shares[method]:.0%}",
                "Kubernetes' CPU, ms a pod": f"{medians[method].kubernetes_cpu:.1f}",
                "Operator's CPU, ms a pod": f"{medians[method].operator_cpu:.1f}",
            }
            for method in methods
        ]
        if goal:
            description, share = f"Rate against bare pods, {name} limits", shares[measure_jobs]
            targets.append(Target(description, f"at least {goal:.0%}", f"{share:.0%}", share >= goal))
    publish_results(
        "control_plane",
        title="From submission to bound pods",
        method=f"{JOB_COUNT} jobs of {WORKER_COUNT} pods on {NODE_COUNT} simulated nodes in racks of "
        f"{RACK_SIZE}, with a real etcd, API server, scheduler and controller manager on the same "
        "machine. The clock stops when all pods are bound. Bare pods are the jobs' template, posted "
        "16 at a time with the operator stopped. With the scheduler's default rate limit (one "
        "round) that limit decides. With it raised (median and range of three alternating rounds) "
        "the machine's CPU does, and a job costs the API server more than its bare pods: they gain "
        "an init container and three volumes, and the job has a status, a Plan, a Service with its "
        "endpoints, a NetworkPolicy, an Event and a dry run. Kubernetes' own CPU time then caps the "
        "share, whatever the operator's. At ten times the size there is one round.",
        rows=rows,
        targets=targets,
    )
    publish_results(
        "control_plane_watch",
        title="Why pods and nodes are not watched through Kopf",
        method="CPU time to deliver each pod of the cluster above, from one listing, to a handler that "
        "does nothing.",
        rows=[
            {"Watcher": watcher, "CPU ms a pod": f"{seconds * 1000:.2f}"}
            for watcher, seconds in (("Kopf `on.event`", kopf_cost), ("Rackline's reflector", reflector_cost))
        ],
    )


if __name__ == "__main__":
    main()
