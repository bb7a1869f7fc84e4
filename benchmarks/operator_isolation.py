"""The latency of small jobs, failures, suspension and deletion during a long queue and large launches."""

import asyncio
import time

import uvloop

from benchmarks.cluster_load import build_node, run_concurrently, watch_collection
from benchmarks.results import Target, format_spread, publish_results
from rackline.kube.client import JOB_RESOURCE, NODE_RESOURCE, POD_RESOURCE, connect
from tests.integration.operator.harness import (
    OperatorProcess,
    build_manifest,
    count_writes,
    get_label,
    get_name,
    start_dedicated_cluster,
)

QUEUE_LENGTHS = (100, 1000)
LAUNCH_SIZES = (10_000, 10_000, *[2000] * 6)
CPU_NODE_COUNT, GPU_NODE_COUNT = 320, 8
SMALL_JOB_WORKERS, ROUND_COUNT = 4, 7
IDLE_SECONDS = 1.5
WHOLE_NODE = {"resources": {"limits": {"nvidia.com/gpu": 8}}}


def get_status(job):
    return job.get("status", {})


async def count_status_writes_when_idle(cluster):
    previous_count, count = None, await asyncio.to_thread(count_writes, cluster, ["trainingjobs"], ["PUT"])
    while previous_count != count:
        await asyncio.sleep(IDLE_SECONDS)
        previous_count, count = (
            count,
            await asyncio.to_thread(count_writes, cluster, ["trainingjobs"], ["PUT"]),
        )
    return count


async def measure_status_writes(cluster, kube):
    """Fill the queue, and return the status writes that one more job causes at each of `QUEUE_LENGTHS`."""
    path, write_counts = JOB_RESOURCE.build_path(cluster.create_namespace()), {}

    async def submit_gpu_job(index):
        await kube.create(path, build_manifest(f"job-{index}", GPU_NODE_COUNT - 2, container=WHOLE_NODE))

    await submit_gpu_job("running")
    for start, length in zip((0, *QUEUE_LENGTHS), QUEUE_LENGTHS, strict=False):
        await run_concurrently(submit_gpu_job, range(start, length))
        async with watch_collection(kube, path) as jobs:
            await jobs.wait_until(lambda objects: all(get_status(job).get("phase") for job in objects))
        initial_count = await count_status_writes_when_idle(cluster)
        # Its priority puts it at the head of the queue, and it takes one of the free nodes.
        pod = {"priorityClassName": "system-cluster-critical"}
        await kube.create(path, build_manifest(f"new-{length}", 1, container=WHOLE_NODE, pod=pod))
        write_counts[length] = int(await count_status_writes_when_idle(cluster) - initial_count)
    return write_counts


async def measure_small_job(kube, namespace):
    """Return the seconds until a new job has its pods, and from a failure until its peers are deleted."""
    async with watch_collection(kube, POD_RESOURCE.build_path(namespace)) as pods:
        start_time = time.perf_counter()
        await kube.create(
            JOB_RESOURCE.build_path(namespace), build_manifest("small", SMALL_JOB_WORKERS, cpu="1")
        )
        await pods.wait_until(lambda objects: len(objects) == SMALL_JOB_WORKERS)
        launch_seconds = time.perf_counter() - start_time
        async with watch_collection(kube, JOB_RESOURCE.build_path(namespace)) as jobs:
            await jobs.wait_until(lambda objects: all(get_status(job).get("pods") for job in objects))
        failed_name = get_name(next(iter(pods.objects.values())))

        def are_peers_deleted(objects):
            peers = [
                pod for pod in objects if get_name(pod) != failed_name and get_label(pod, "attempt") == "0"
            ]
            return all("deletionTimestamp" in pod["metadata"] for pod in peers)

        start_time = time.perf_counter()
        await kube.patch(
            POD_RESOURCE.build_path(namespace, failed_name, "status"), {"status": {"phase": "Failed"}}
        )
        await pods.wait_until(are_peers_deleted)
        return launch_seconds, time.perf_counter() - start_time


async def measure_suspension(kube, namespace):
    """Return the seconds from the request until the job is Suspended."""
    async with watch_collection(kube, JOB_RESOURCE.build_path(namespace)) as jobs:
        start_time = time.perf_counter()
        await kube.patch(JOB_RESOURCE.build_path(namespace, "large"), {"spec": {"suspend": True}})
        await jobs.wait_until(lambda objects: all(get_status(job)["phase"] == "Suspended" for job in objects))
        return time.perf_counter() - start_time


async def measure_deletion(kube, namespace):
    """Return the seconds from the request until its response, or the job's last new pod if that is later."""
    async with watch_collection(kube, POD_RESOURCE.build_path(namespace)) as pods:
        known_keys, start_time = set(pods.objects), time.perf_counter()
        await kube.delete(JOB_RESOURCE.build_path(namespace, "large"), {"propagationPolicy": "Background"})
        while True:
            end_time = time.perf_counter()
            known_keys.update(pods.objects)
            try:
                await asyncio.wait_for(pods.wait_until(lambda _: pods.objects.keys() - known_keys), 3)
            except TimeoutError:
                return end_time - start_time


async def run_scenario(cluster):
    launch_namespaces = [cluster.create_namespace() for _ in LAUNCH_SIZES]
    small_namespaces = [cluster.create_namespace() for _ in range(ROUND_COUNT)]
    async with connect(str(cluster.kubeconfig)) as kube:
        nodes = [build_node(index, 8, {"nvidia.com/gpu": "8"}) for index in range(GPU_NODE_COUNT)]
        nodes += [build_node(GPU_NODE_COUNT + index, 8, {}) for index in range(CPU_NODE_COUNT)]
        await run_concurrently(lambda body: kube.create(NODE_RESOURCE.build_path(), body), nodes)
        write_counts = await measure_status_writes(cluster, kube)
        phase_seconds = []
        for namespace, size in zip(launch_namespaces, LAUNCH_SIZES, strict=True):
            async with watch_collection(kube, JOB_RESOURCE.build_path(namespace)) as jobs:
                start_time = time.perf_counter()
                await kube.create(
                    JOB_RESOURCE.build_path(namespace), build_manifest("large", size, cpu="100m")
                )
                await jobs.wait_until(
                    lambda objects: any(get_status(job).get("phase") == "Starting" for job in objects)
                )
                phase_seconds.append(time.perf_counter() - start_time)
        timings = [await measure_small_job(kube, namespace) for namespace in small_namespaces]
        for namespace in launch_namespaces:
            if get_status(await kube.get(JOB_RESOURCE.build_path(namespace, "large")))["pods"]:
                raise RuntimeError("a large launch finished before the measurements; increase LAUNCH_SIZES")
        latencies = {
            "A small job gets its pods": [launch_seconds for launch_seconds, _ in timings],
            "A failure is handled": [failure_seconds for _, failure_seconds in timings],
            "Suspend during a launch of 10,000": [await measure_suspension(kube, launch_namespaces[0])],
            "Delete during a launch of 10,000": [await measure_deletion(kube, launch_namespaces[1])],
        }
    return latencies, phase_seconds, write_counts


def main():
    with start_dedicated_cluster() as cluster, OperatorProcess(cluster, "--progress-seconds=0.5") as operator:
        operator.wait_for_role("leader")
        latencies, phase_seconds, write_counts = uvloop.run(run_scenario(cluster))
    short_count, long_count = write_counts.values()
    publish_results(
        "operator_isolation",
        title="Isolation under load",
        method=f"A real control plane with {CPU_NODE_COUNT + GPU_NODE_COUNT} simulated nodes, on the same "
        f"machine. {QUEUE_LENGTHS[-1]:,} jobs are queued for GPUs, and eight other namespaces each launch a "
        f"job: two of 10,000 workers and six of 2,000. Then {ROUND_COUNT} jobs of "
        f"{SMALL_JOB_WORKERS} workers "
        "are submitted in turn, and one pod of each is marked Failed. A failure is handled when its peers "
        "are being deleted. Suspension ends with the phase Suspended, and deletion with the last pod "
        "creation; each is timed once. Times are the median and range, and the targets apply to the "
        "maximum. Status writes are counted by the API server before the launches, for a new job of a "
        "higher priority that takes a free GPU node.",
        rows=[
            *(
                {"Measure": name, "Value": f"{format_spread(values, 1000)} ms"}
                for name, values in latencies.items()
            ),
            {"Measure": "A large job reaches Starting", "Value": f"{format_spread(phase_seconds, 1000)} ms"},
            *(
                {"Measure": f"Status writes for one new job, {length:,} queued", "Value": count}
                for length, count in write_counts.items()
            ),
        ],
        targets=[
            *(
                Target(f"Under load: {name.lower()}", "within 1 s", f"{max(values):.2f} s", max(values) < 1)
                for name, values in latencies.items()
            ),
            Target(
                "Status writes for one new job, at ten times the queue length",
                "no more",
                f"{long_count} against {short_count}",
                long_count <= short_count,
            ),
        ],
    )


if __name__ == "__main__":
    main()
