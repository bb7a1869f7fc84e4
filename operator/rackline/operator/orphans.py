"""Deletes the children that a backup restored without owner references, other than pods.

A restored job has a new UID, and so new names for its children. The garbage collector never deletes the old
ones. Orphaned pods are watched, so the lifecycle deletes those as an earlier attempt's.
"""

import asyncio
import logging
from contextlib import suppress

from rackline.kube.backoff import ExponentialBackoff
from rackline.kube.client import (
    CONFIG_MAP_RESOURCE,
    METADATA_LIST_CONTENT_TYPE,
    NETWORK_POLICY_RESOURCE,
    SERVICE_RESOURCE,
    KubernetesClient,
    KubernetesError,
    Resource,
    ignore_status_codes,
)
from rackline.lifecycle.history import build_history_config_map, read_history
from rackline.operator.cache import ClusterCache
from rackline.operator.writer import POD_GROUP_RESOURCE
from rackline.spec import labels
from rackline.spec.base import Object

logger = logging.getLogger(__name__)

_SCAN_BACKOFF = ExponentialBackoff(initial_seconds=1, max_seconds=600, factor=4)
"""The scan interval. A detected restore resets it, since objects are restored gradually, in any order."""
_IDLE_SCAN_COUNT = 5
"""The scan count at which the backoff reaches its maximum."""
_MIN_SCAN_INTERVAL_SECONDS = 1


class OrphanCollector:
    """Scans for orphans periodically, and whenever `cache.may_have_orphans` is set."""

    def __init__(self, kube: KubernetesClient, cache: ClusterCache, namespace: str | None) -> None:
        self._kube, self._cache, self._namespace = kube, cache, namespace

    async def run(self) -> None:
        """Scan until canceled."""
        scan_count = _IDLE_SCAN_COUNT
        while True:
            if self._cache.may_have_orphans.is_set():
                self._cache.may_have_orphans.clear()
                scan_count = 0
            for resource in (
                CONFIG_MAP_RESOURCE,
                SERVICE_RESOURCE,
                NETWORK_POLICY_RESOURCE,
                POD_GROUP_RESOURCE,
            ):
                try:
                    await self._scan_resource(resource)
                except KubernetesError as error:
                    if not (resource is POD_GROUP_RESOURCE and error.status in (403, 404)):
                        logger.warning("Cannot collect orphaned %s: %s", resource.plural, error)
            await asyncio.sleep(_MIN_SCAN_INTERVAL_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._cache.may_have_orphans.wait(), _SCAN_BACKOFF.get_delay(scan_count)
                )
            scan_count += 1

    async def _scan_resource(self, resource: Resource) -> None:
        selector = {"labelSelector": f"{labels.JOB},{labels.JOB_UID}"}
        async for page in self._kube.list_pages(
            resource.build_path(self._namespace), selector, METADATA_LIST_CONTENT_TYPE
        ):
            for item in page["items"] or ():
                if not item["metadata"].get("ownerReferences"):
                    with ignore_status_codes(404):
                        await self._delete_if_superseded(resource, item["metadata"])

    async def _delete_if_superseded(self, resource: Resource, metadata: Object) -> None:
        """Delete the object if a job has the name in its labels, but another UID."""
        namespace, object_labels = metadata["namespace"], metadata["labels"]
        state = self._cache.jobs.get(f"{namespace}/{object_labels[labels.JOB]}")
        if state is None or state.uid == object_labels[labels.JOB_UID]:
            return
        if resource is NETWORK_POLICY_RESOURCE and self._cache.has_orphaned_pods(state.job.key):
            return  # The NetworkPolicy protects the orphaned pods until they terminate.
        if self._cache.get_restored_status(state.job):
            return  # The reconciler has not yet copied the result to the job's status.
        path = resource.build_path(namespace, metadata["name"])
        if object_labels.get(labels.CONTENT) == "history":
            config_map = build_history_config_map(state.job, read_history(await self._kube.get(path)))
            with ignore_status_codes(409):
                await self._kube.create(CONFIG_MAP_RESOURCE.build_path(namespace), config_map)
        logger.info("Deleting orphaned %s %s/%s", resource.plural, namespace, metadata["name"])
        await self._kube.delete(path, {"preconditions": {"uid": metadata["uid"]}})
