"""Writes to TrainingJobs."""

from rackline.kube.client import JOB_RESOURCE, KubernetesClient, KubernetesError, ignore_status_codes
from rackline.kube.reflector import Reflector
from rackline.spec.base import API_VERSION, KIND, Object
from rackline.spec.job import TrainingJob
from rackline.spec.status import Status

_IDENTITY_FIELDS = ("namespace", "name", "uid", "resourceVersion")


class JobWriter:
    """Writes TrainingJobs.

    Each write raises `KubernetesError` 409 if the job has changed since it was read.
    """

    def __init__(self, kube: KubernetesClient, job_reflector: Reflector) -> None:
        self._kube = kube
        self._job_reflector = job_reflector

    async def replace_status(self, metadata: Object, status: Status) -> None:
        """Store `status` on the job version that `metadata` identifies, and update the cache."""
        identity = {field: metadata[field] for field in _IDENTITY_FIELDS}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": identity, "status": status.to_object()}
        path = JOB_RESOURCE.build_path(metadata["namespace"], metadata["name"], "status")
        try:
            self._job_reflector.update_existing(await self._kube.replace(path, body))
        except KubernetesError as error:
            if error.status in (404, 409):
                await self._refresh_job(identity)
            raise

    async def delete_job(self, job: TrainingJob) -> None:
        """Delete `job`. The version precondition protects a job whose TTL was just increased."""
        preconditions = {"uid": job.metadata.uid, "resourceVersion": job.metadata.resource_version}
        with ignore_status_codes(404):
            await self._kube.delete(
                JOB_RESOURCE.build_path(job.namespace, job.name), {"preconditions": preconditions}
            )

    async def _refresh_job(self, identity: Object) -> None:
        """Read the job directly, since the watch may be disconnected."""
        with ignore_status_codes(404):
            body = await self._kube.get(JOB_RESOURCE.build_path(identity["namespace"], identity["name"]))
            self._job_reflector.update_existing(body)
            return
        self._job_reflector.apply_deletion({"metadata": identity})
