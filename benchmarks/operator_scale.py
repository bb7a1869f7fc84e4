"""The operator's memory and writes with 1,000 running jobs, 10,000 pods and 5,000 nodes."""

import asyncio
import time

import uvloop
from aiohttp import web

from benchmarks.cluster_load import build_node, get_peak_mebibytes, run_concurrently, watch_collection
from benchmarks.results import Target, publish_results
from rackline.kube.client import JOB_RESOURCE, NODE_RESOURCE, POD_RESOURCE, connect
from rackline.lifecycle import names
from rackline.plan import Progress, RankProgress, Sample, Traffic
from rackline.plan.progress import get_progress_port
from rackline.spec import TrainingJob
from tests.integration.operator.harness import (
    OperatorProcess,
    build_manifest,
    count_writes,
    start_dedicated_cluster,
)

JOB_COUNT, WORKERS_PER_JOB, NODE_COUNT = 1000, 10, 5000
POD_ADDRESS, FIRST_PORT = "127.77.0.1", 2000
IDLE_SECONDS = 12
WRITTEN_RESOURCES = ("trainingjobs", "pods", "configmaps", "services", "networkpolicies", "events")
HISTORY_SAMPLES = tuple(Sample(step, 1.7e9 + step, 0.25, 2 + 1 / step) for step in range(1, 257))


async def serve_progress(jobs):
    """Start a progress server for each of `jobs`, on one loopback address and a separate port per job."""
    responses = {
        get_progress_port(job.spec.port): Progress(
            token=names.get_attempt_token(job),
            attached=True,
            step=256,
            step_seconds=0.25,
            traffic=(Traffic("node", 10**9, 10**9), Traffic("rack", 10**9, 10**8)),
            ranks=(RankProgress(0, 256),),
            history=HISTORY_SAMPLES,
        ).to_json()
        for job in jobs
    }

    async def handle_request(request):
        return web.Response(text=responses[request.transport.get_extra_info("sockname")[1]])

    server = web.Server(handle_request)
    return [await asyncio.get_running_loop().create_server(server, POD_ADDRESS, port) for port in responses]


async def populate_cluster(cluster, kube):
    """Create the nodes and the running jobs.

    The operator creates the pods, and the benchmark simulates their kubelets.
    """
    namespace, gpus = cluster.create_namespace(), {"resources": {"limits": {"nvidia.com/gpu": 4}}}
    cluster.scheduler.kill()
    cluster.controllers.kill()
    nodes = (build_node(index, 20, {"nvidia.com/gpu": "8"}) for index in range(NODE_COUNT))
    await run_concurrently(lambda body: kube.create(NODE_RESOURCE.build_path(), body), nodes)
    jobs = []

    async def submit_job(index):
        body = build_manifest(f"job-{index}", WORKERS_PER_JOB, container=gpus, port=FIRST_PORT + 3 * index)
        jobs.append(TrainingJob.from_object(await kube.create(JOB_RESOURCE.build_path(namespace), body)))

    async def start_pod(name):
        await kube.patch(
            POD_RESOURCE.build_path(namespace, name, "status"),
            {"status": {"phase": "Running", "podIP": POD_ADDRESS}},
        )

    async with watch_collection(kube, JOB_RESOURCE.build_path(namespace)) as store:
        await run_concurrently(submit_job, range(JOB_COUNT))
        servers = await serve_progress(jobs)
        await store.wait_until(
            lambda objects: (
                sum(job.get("status", {}).get("pods", 0) for job in objects) == JOB_COUNT * WORKERS_PER_JOB
            )
        )
        await run_concurrently(
            start_pod,
            (names.get_pod_name(job, "worker", index) for job in jobs for index in range(WORKERS_PER_JOB)),
        )
        await store.wait_until(lambda objects: all(job["status"]["phase"] == "Running" for job in objects))
    return servers


async def wait_until_idle(cluster):
    before, after = None, count_writes(cluster, WRITTEN_RESOURCES)
    while before != after:
        await asyncio.sleep(3)
        before, after = after, await asyncio.to_thread(count_writes, cluster, WRITTEN_RESOURCES)
    return after


async def restart_operator(operator):
    operator.stop()
    started = time.perf_counter()
    await asyncio.to_thread(operator.start().wait_for_role, "leader")
    return time.perf_counter() - started


async def measure_operator(cluster):
    async with connect(str(cluster.kubeconfig)) as kube:
        with OperatorProcess(cluster) as operator:
            servers = await populate_cluster(cluster, kube)
            peaks = [get_peak_mebibytes(operator)]
            # A new operator immediately writes the progress that the previous one had deferred.
            await restart_operator(operator)
            async with watch_collection(kube, JOB_RESOURCE.build_path()) as store:
                await store.wait_until(lambda objects: all("progress" in job["status"] for job in objects))
            initial_write_count = await wait_until_idle(cluster)
            peaks.append(get_peak_mebibytes(operator))
            startup_seconds = await restart_operator(operator)
            await asyncio.to_thread(
                operator.wait_until,
                lambda: operator.get_metric("rackline_step_duration_seconds_count") >= JOB_COUNT,
            )
            await asyncio.sleep(IDLE_SECONDS)
            peaks.append(get_peak_mebibytes(operator))
        for server in servers:
            server.close()
        return peaks, startup_seconds, int(count_writes(cluster, WRITTEN_RESOURCES) - initial_write_count)


def main():
    with start_dedicated_cluster() as cluster:
        peaks, startup_seconds, idle_writes = uvloop.run(measure_operator(cluster))
    publish_results(
        "operator_scale",
        title="The operator on a large cluster",
        method=f"One run of {JOB_COUNT:,} jobs of {WORKERS_PER_JOB} pods on {NODE_COUNT:,} "
        "simulated nodes, on a "
        "real API server. The operator plans and creates every pod. To save time no scheduler runs: "
        "the pinned pods are marked Running without being bound. Each then responds to polls with a "
        "full, unchanging progress report. Memory is the kernel's peak resident size. Writes are "
        "the API server's own count, Lease renewals aside, from before a restart of the operator "
        f"until {IDLE_SECONDS} s after it has polled every job.",
        rows=[
            {"Measure": "Peak memory while admitting all jobs", "Value": f"{peaks[0]:.0f} MiB"},
            {"Measure": "Peak memory after a restart, polling", "Value": f"{max(peaks[1:]):.0f} MiB"},
            {"Measure": "From process start to ready", "Value": f"{startup_seconds:.1f} s"},
            {"Measure": "Writes while nothing changes", "Value": idle_writes},
        ],
        targets=[
            Target(
                "Operator's memory at 1,000 jobs", "under 300 MiB", f"{max(peaks):.0f} MiB", max(peaks) < 300
            ),
            Target("Writes for unchanged jobs", "0", str(idle_writes), idle_writes == 0),
        ],
    )


if __name__ == "__main__":
    main()
