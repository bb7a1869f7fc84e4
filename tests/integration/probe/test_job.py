"""The probe's TrainingJob on a real API server."""

import asyncio

from rackline.cli.probe import job
from rackline.client.cluster import ClusterJobs
from rackline.kube.client import POD_RESOURCE, connect
from rackline.lifecycle import PodSlot
from rackline.lifecycle.containers import RuntimeImage
from rackline.lifecycle.pod_builder import build_pod
from rackline.spec import TrainingJob
from tests.probe_model import build_schedule

PROBE_JOB = job.build_probe_job(build_schedule(2), job.ProbeOptions("train", 2, (), 600))


async def test_probe_pods_meet_restricted_pod_security(control_plane):
    namespace = control_plane.create_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
    async with connect(str(control_plane.kubeconfig)) as kube:
        stored = TrainingJob.from_object(await ClusterJobs(kube).create(PROBE_JOB, namespace, dry_run=True))
        pod = build_pod(stored, PodSlot("worker", 0), None, RuntimeImage("rackline"))
        assert await kube.create(POD_RESOURCE.build_path(namespace), pod, {"dryRun": "All"})
    control_plane.delete_namespace(namespace)


async def test_changed_reason_is_logged_within_same_phase(control_plane, namespace):
    messages = asyncio.Queue()
    async with connect(str(control_plane.kubeconfig)) as kube:
        jobs = ClusterJobs(kube)
        await jobs.create(PROBE_JOB, namespace)
        waiting = asyncio.create_task(
            job._wait_for_completion(jobs, namespace, PROBE_JOB, 600, messages.put_nowait)
        )
        for reason in ("Admitted", "ImagePullBackOff"):
            status = {"phase": "Starting", "reason": reason, "message": reason}
            control_plane.patch("TrainingJob", PROBE_JOB.name, {"status": status}, namespace, "status")
            assert await asyncio.wait_for(messages.get(), 30) == f"Starting: {reason}"
        waiting.cancel()
