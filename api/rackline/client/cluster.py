"""Direct Kubernetes access to TrainingJobs as one user. Both the CLI and the server use it."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from datetime import datetime

from pydantic import ValidationError

from rackline.kube.client import (
    CONFIG_MAP_RESOURCE,
    EVENT_RESOURCE,
    JOB_RESOURCE,
    POD_RESOURCE,
    KubernetesClient,
    KubernetesError,
    Resource,
    ignore_status_codes,
)
from rackline.kube.reflector import get_resource_version
from rackline.kube.rejections import RejectedError, dry_run_pod
from rackline.plan import Plan
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
lazy from rackline.client.code_volume import build_code_config_maps
lazy from rackline.client.models import EventSummary, PodSummary
lazy from rackline.lifecycle import names, quota
lazy from rackline.lifecycle.children import read_plan
lazy from rackline.lifecycle.history import History, read_history
lazy from rackline.lifecycle.pod_builder import build_dry_run_pod
lazy from rackline.planner import ObjectKind
lazy from rackline.spec.loading import InputError

SELF_ACCESS_REVIEW_RESOURCE = Resource("authorization.k8s.io/v1", "selfsubjectaccessreviews")


class ClusterJobs:
    """TrainingJob operations with the credentials of `kube`.

    Every method raises `KubernetesError` if its request fails.
    """

    def __init__(self, kube: KubernetesClient) -> None:
        self.kube = kube

    async def get(self, namespace: str, name: str) -> Object:
        """Return the stored job."""
        return await self.kube.get(JOB_RESOURCE.build_path(namespace, name))

    async def create(self, job: TrainingJob, namespace: str, *, dry_run: bool = False) -> Object:
        """Create `job` and return it as stored. An invalid pod template is rejected with status 422."""
        check_namespace(job, namespace)
        params = {"fieldValidation": "Strict", "fieldManager": "rackline"}
        path, manifest = JOB_RESOURCE.build_path(namespace), job.to_manifest()
        validated = await self.kube.create(path, manifest, params | {"dryRun": "All"})
        try:  # The CRD accepts any template.
            await self._dry_run_pod(TrainingJob.from_object(validated), namespace)
        except RejectedError as error:
            # A job waits for its quota, and only the operator needs permission to create pods.
            is_expected = (
                quota.is_quota_rejection(error.message) or 'cannot create resource "pods"' in error.message
            )
            # A created job also waits for objects that do not exist yet, such as its ServiceAccount.
            if error.permanent or (dry_run and not is_expected):
                raise _build_invalid_template_error(job, error) from None
        return validated if dry_run else await self.kube.create(path, manifest, params)

    async def can_read_log(self, namespace: str, pod: str | None) -> bool:
        """Return whether this user may get the log of `pod`, or of any pod in `namespace` if it is None."""
        attributes = {"namespace": namespace, "verb": "get", "resource": "pods", "subresource": "log"}
        spec = {"resourceAttributes": attributes | {"name": pod}}
        review = await self.kube.create(SELF_ACCESS_REVIEW_RESOURCE.build_path(), {"spec": spec})
        return bool(review["status"]["allowed"])

    async def upload_code(self, job: TrainingJob, archive: bytes) -> None:
        """Store `archive` in the ConfigMaps that the stored `job` mounts."""
        for config_map in build_code_config_maps(job, archive):
            await self.kube.create(CONFIG_MAP_RESOURCE.build_path(job.namespace), config_map)

    async def get_admitted_pod_spec(self, job: TrainingJob) -> Object | None:
        """Return the template's pod spec after admission, or None if this user's dry run is forbidden.

        An invalid template is rejected with status 422.
        """
        try:
            return await self._dry_run_pod(job, job.namespace)
        except RejectedError as error:
            if error.permanent:
                raise _build_invalid_template_error(job, error) from None
            return None

    async def list_objects(self, kind: ObjectKind, namespace: str | None = None) -> list[Object] | None:
        """Return the objects of `kind`, or None if the kind is not served or the user may not list it."""
        with ignore_status_codes(403, 404):
            path = Resource(kind.api_version, kind.plural).build_path(namespace)
            return [manifest async for manifest in self.kube.list_items(path)]
        return None

    async def set_suspended(self, namespace: str, name: str, suspended: bool) -> Object:
        """Set `spec.suspend` and return the updated job."""
        return await self.kube.patch(
            JOB_RESOURCE.build_path(namespace, name), {"spec": {"suspend": suspended}}
        )

    async def delete(self, namespace: str, name: str) -> None:
        """Delete the job. The garbage collector then deletes its dependents."""
        await self.kube.delete(JOB_RESOURCE.build_path(namespace, name), {"propagationPolicy": "Background"})

    async def list_pods(self, job: TrainingJob, selector: str = "") -> list[PodSummary]:
        """Return the job's pods that match the label `selector`, ordered by `PodSummary.sort_key`."""
        params = {"labelSelector": ",".join(filter(None, [f"{labels.JOB_UID}={job.metadata.uid}", selector]))}
        pods = [
            PodSummary.from_pod(pod)
            async for pod in self.kube.list_items(POD_RESOURCE.build_path(job.namespace), params)
        ]
        return sorted(pods, key=lambda pod: pod.sort_key)

    async def list_events(self, job: TrainingJob) -> list[EventSummary]:
        """Return the job's events, oldest first."""
        params = {"fieldSelector": f"involvedObject.uid={job.metadata.uid}"}
        events = [
            event async for event in self.kube.list_items(EVENT_RESOURCE.build_path(job.namespace), params)
        ]
        events.sort(key=get_resource_version)  # Their timestamps have a resolution of one second.
        return [EventSummary.from_event(event) for event in events]

    async def get_plan(self, job: TrainingJob) -> Plan | None:
        """Return the Plan of the current attempt, or None if it has none."""
        config_map = await self._find_config_map(job, names.get_plan_config_map_name(job))
        return read_plan(config_map) if config_map else None

    async def get_history(self, job: TrainingJob) -> History:
        """Return the job's loss and step time samples and its recoveries, oldest first."""
        config_map = await self._find_config_map(job, names.get_history_config_map_name(job))
        return read_history(config_map) if config_map else History()

    def open_log(
        self, namespace: str, pod: str, container: str, *, follow: bool, tail: int | None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Open a container's log as a stream of chunks. With `tail`, start that many lines from the end."""
        params = {"container": container, "follow": str(follow).lower()}
        if tail is not None:
            params["tailLines"] = str(tail)
        return self.kube.open_stream(POD_RESOURCE.build_path(namespace, pod, "log"), params)

    def open_timestamped_log(
        self, namespace: str, pod: PodSummary, since: datetime | None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Follow the log of the pod's main container from `since`, with a timestamp before each line."""
        params = {"container": pod.container, "follow": "true", "timestamps": "true"}
        if since:
            params["sinceTime"] = since.isoformat()
        return self.kube.open_stream(POD_RESOURCE.build_path(namespace, pod.name, "log"), params)

    async def _dry_run_pod(self, job: TrainingJob, namespace: str) -> Object:
        return await dry_run_pod(self.kube, namespace, lambda: build_dry_run_pod(job))

    async def _find_config_map(self, job: TrainingJob, name: str) -> Object | None:
        try:
            return await self.kube.get(CONFIG_MAP_RESOURCE.build_path(job.namespace, name))
        except KubernetesError as error:
            if error.status != 404:
                raise
            return None


def _build_invalid_template_error(job: TrainingJob, error: RejectedError) -> KubernetesError:
    name = job.name or job.metadata.generate_name
    return KubernetesError(422, "Invalid", f"{name}: spec.template: {error.message}")


def check_namespace(job: TrainingJob, namespace: str) -> None:
    """Raise `InputError` if the manifest names a namespace other than `namespace`."""
    if job.metadata.namespace not in (None, namespace):
        raise InputError(f"metadata.namespace is {job.namespace}, but the job was sent to {namespace}")


def parse_stored_job(body: Object) -> TrainingJob:
    """Return the model of a job from the API server, or raise `InputError` naming the invalid field."""
    try:
        return TrainingJob.from_object(body)
    except ValidationError as error:  # The CRD cannot check everything, and may be from another release.
        cause = error.errors()[0]
        field = ".".join(map(str, cause["loc"]))
        raise InputError(f"{body['metadata']['name']}: {field}: {cause['msg']}") from error
