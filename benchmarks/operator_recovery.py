"""The operator's latency during a restart, and the failover time of a standby replica."""

import statistics
import time

import uvloop

from benchmarks.cluster_load import run_concurrently, watch_collection
from benchmarks.results import Target, format_spread, publish_results
from rackline.kube.client import POD_RESOURCE, connect
from tests.cluster import SimulatedNodes
from tests.integration.operator.harness import (
    JobHandle,
    OperatorProcess,
    build_manifest,
    get_label,
    get_name,
    start_dedicated_cluster,
)

GANG_SIZES, ROUND_COUNT = (4, 64), 5


async def measure_restart(cluster, kube, nodes, workers):
    """Return the seconds until every peer is being deleted, and from the last removal to the new gang."""
    namespace = cluster.create_namespace()
    job = JobHandle(cluster, namespace, build_manifest(workers=workers, cpu="1"))
    pods = [nodes.start_pod(pod) for pod in job.wait_for_bound_pods()]
    job.wait_for_phase("Running")
    async with watch_collection(kube, POD_RESOURCE.build_path(namespace)) as store:
        failure_time = time.perf_counter()
        nodes.terminate_pod(pods[0], 137)
        # The failed pod is kept for its log.
        await store.wait_until(
            lambda objects: sum("deletionTimestamp" in pod["metadata"] for pod in objects) >= workers - 1
        )
        deletion_time = time.perf_counter()
        *paths, last = [POD_RESOURCE.build_path(namespace, get_name(pod)) for pod in pods[1:]]
        await run_concurrently(lambda path: kube.delete(path, {"gracePeriodSeconds": 0}), paths)
        termination_time = time.perf_counter()
        await kube.delete(last, {"gracePeriodSeconds": 0})
        await store.wait_until(
            lambda objects: sum(get_label(pod, "attempt") == "1" for pod in objects) == workers
        )
        created = time.perf_counter()
    job.wait_for_bound_pods(attempt=1)
    return deletion_time - failure_time, created - termination_time


async def measure_restarts(cluster, nodes):
    async with connect(str(cluster.kubeconfig)) as kube:
        return {
            size: [await measure_restart(cluster, kube, nodes, size) for _ in range(ROUND_COUNT)]
            for size in GANG_SIZES
        }


def measure_takeover(cluster, standby, stop_leader):
    """Return the seconds from `stop_leader()` until a job submitted at that time has its pods."""
    standby.wait_for_role("standby")
    namespace, started = cluster.create_namespace(), time.perf_counter()
    stop_leader()
    JobHandle(cluster, namespace, build_manifest(cpu="1")).wait_for_phase("Starting")
    return time.perf_counter() - started


def main():
    with start_dedicated_cluster() as cluster, OperatorProcess(cluster, identity="first") as first:
        nodes = SimulatedNodes(cluster)
        nodes.add_racks(*[8] * 6)
        first.wait_for_role("leader")
        timings = uvloop.run(measure_restarts(cluster, nodes))
        with OperatorProcess(cluster, identity="second") as second:
            graceful_seconds = measure_takeover(cluster, second, first.stop)
            crash_seconds = measure_takeover(cluster, first.start(), second.kill)
    totals = {size: [sum(stages) for stages in rounds] for size, rounds in timings.items()}
    publish_results(
        "operator_recovery",
        title="The operator's share of a restart",
        method="On a real API server and scheduler with simulated nodes, one worker is reported killed. "
        f"The pods' own termination is left out. Median and range of {ROUND_COUNT} jobs. Takeover is "
        "timed once each way, from the end of the leader until a job submitted at that moment has "
        "its pods.",
        rows=[
            {
                "Workers": size,
                "Failure to all peers being deleted, ms": format_spread([stop for stop, _ in rounds], 1000),
                "Last pod gone to new pods created, ms": format_spread([start for _, start in rounds], 1000),
                "Total, ms": format_spread(totals[size], 1000),
            }
            for size, rounds in timings.items()
        ],
        targets=[
            *(
                Target(
                    f"Operator's share of a restart, {size} workers",
                    "under 1 s",
                    f"{median:.2f} s",
                    median < 1,
                )
                for size in GANG_SIZES
                for median in [statistics.median(totals[size])]
            ),
            Target(
                "Takeover after `kill -9` of the leader",
                "within 20 s",
                f"{crash_seconds:.1f} s",
                crash_seconds < 20,
            ),
            Target(
                "Takeover after SIGTERM", "within 20 s", f"{graceful_seconds:.1f} s", graceful_seconds < 20
            ),
        ],
    )


if __name__ == "__main__":
    main()
