"""The writer's requests, concurrent with other clients of a real API server."""

import asyncio
import itertools
from contextlib import suppress
from types import SimpleNamespace

from rackline.kube.client import POD_RESOURCE, QUOTA_RESOURCE, KubernetesError, connect
from rackline.kube.reflector import Reflector
from rackline.lifecycle import Pod, PodSlot
from rackline.lifecycle.containers import RuntimeImage
from rackline.operator.writer import ChildWriter
from rackline.spec import TrainingJob
from tests.integration.operator.harness import build_manifest, enforce_quota


def build_writer(kube):
    settings = SimpleNamespace(runtime_image=RuntimeImage("rackline:test"), operator_namespace="default")
    return ChildWriter(kube, settings, Reflector(kube, POD_RESOURCE.build_path(), id, id))


def create_job(cluster, namespace, name="job"):
    return TrainingJob.from_object(cluster.create(build_manifest(name, workers=1), namespace))


async def test_concurrent_pod_deletions_succeed(control_plane, namespace):
    """For about half of these pods, one request marks the pod as deleted and then finds it removed."""
    job, spec = create_job(control_plane, namespace), {"containers": [{"name": "train", "image": "train:1"}]}
    async with connect(str(control_plane.kubeconfig)) as kube:
        for index in range(40):
            pod = Pod(f"worker-{index}", "worker", index, attempt=0)
            await kube.create(
                POD_RESOURCE.build_path(namespace), {"metadata": {"name": pod.name}, "spec": spec}
            )
            await build_writer(kube).delete_pods(job, [pod] * 4, should_stop=lambda: False)
    assert control_plane.list("Pod", namespace) == []


async def test_quota_conflict_does_not_skip_service_creation(control_plane, namespace):
    enforce_quota(control_plane, namespace, "busy", {"services": "100"})
    jobs = [create_job(control_plane, namespace, f"job-{index}") for index in range(10)]
    async with connect(str(control_plane.kubeconfig)) as kube:

        async def patch_quota_repeatedly(label_key):
            for count in itertools.count():
                patch = {"metadata": {"labels": {label_key: str(count)}}}
                await kube.patch(QUOTA_RESOURCE.build_path(namespace, "busy"), patch)

        async def try_launch(job):
            writer = build_writer(kube)
            with suppress(KubernetesError):
                await writer.ensure_shared_children(job)
                await writer.create_pods(job, [PodSlot("worker", 0)], None, should_stop=lambda: False)

        patch_tasks = [asyncio.create_task(patch_quota_repeatedly(label_key)) for label_key in "ab"]
        for job in jobs:
            await try_launch(job)
        for task in patch_tasks:
            task.cancel()
        await try_launch(jobs[0])
    services = {service["metadata"]["name"] for service in control_plane.list("Service", namespace)}
    assert {pod["spec"]["subdomain"] for pod in control_plane.list("Pod", namespace)} == services != set()
