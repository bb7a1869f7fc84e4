"""Watch caches. Each starts on first use, with the widest scope that the server's credentials allow."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from rackline.client.models import PodSummary
from rackline.kube.client import (
    JOB_RESOURCE,
    NODE_RESOURCE,
    POD_RESOURCE,
    UNFINISHED_PODS_SELECTOR,
    KubernetesClient,
    Params,
    Resource,
)
from rackline.kube.reflector import Reflector, get_object_key
from rackline.planner import Inventory, TopologySettings
from rackline.server.access_reviews import AccessReviewer
from rackline.server.backend import ResourceAttributes
from rackline.server.cluster_state import ClusterState
from rackline.server.job_index import JobIndex
from rackline.spec import labels
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob

_SYNC_TIMEOUT_SECONDS = 20


class PodIndex:
    """The pods of TrainingJobs, indexed by the job's namespace and UID."""

    def __init__(self) -> None:
        self._pods_by_job: dict[tuple[str, str], dict[str, PodSummary]] = {}
        self._job_by_pod: dict[str, tuple[str, str]] = {}

    def set_pod(self, pod: Object) -> None:
        key, metadata = get_object_key(pod), pod["metadata"]
        self.remove_pod(key)
        self._job_by_pod[key] = job_key = metadata["namespace"], metadata["labels"][labels.JOB_UID]
        self._pods_by_job.setdefault(job_key, {})[key] = PodSummary.from_pod(pod)

    def remove_pod(self, key: str) -> None:
        if job_key := self._job_by_pod.pop(key, None):
            del self._pods_by_job[job_key][key]
            if not self._pods_by_job[job_key]:
                del self._pods_by_job[job_key]

    def list_pods(self, job: TrainingJob) -> list[PodSummary]:
        pods = self._pods_by_job.get((job.namespace, job.metadata.uid or ""), {})
        return sorted(pods.values(), key=lambda pod: pod.sort_key)


@dataclass(frozen=True, eq=False)
class WatchSource[S]:
    """A collection, and the handlers that apply its changes to a store of type `S`."""

    resource: Resource
    on_change: Callable[[S, Object], object]
    on_delete: Callable[[S, str], object]
    params: Params | None = None


@dataclass(frozen=True, eq=False)
class CacheSpec[S]:
    """A store factory, and the collections that populate the store."""

    create_store: Callable[[TopologySettings], S]
    sources: Sequence[WatchSource[S]]


def _create_cluster_state(settings: TopologySettings) -> ClusterState:
    return ClusterState(Inventory(settings))


_NODE_SOURCE = WatchSource(NODE_RESOURCE, ClusterState.set_node, ClusterState.remove_node)
_POD_SOURCE = WatchSource(
    POD_RESOURCE, ClusterState.set_pod, ClusterState.remove_pod, UNFINISHED_PODS_SELECTOR
)
_JOB_POD_SOURCE = WatchSource(
    POD_RESOURCE, PodIndex.set_pod, PodIndex.remove_pod, {"labelSelector": labels.JOB_UID}
)

JOB_CACHE = CacheSpec(
    lambda _: JobIndex(), [WatchSource(JOB_RESOURCE, JobIndex.set_job, JobIndex.remove_job)]
)
POD_CACHE = CacheSpec(lambda _: PodIndex(), [_JOB_POD_SOURCE])
NODE_CACHE = CacheSpec(_create_cluster_state, [_NODE_SOURCE])
CAPACITY_CACHE = CacheSpec(_create_cluster_state, [_NODE_SOURCE, _POD_SOURCE])


class _RunningCache(NamedTuple):
    store: Any
    reflectors: list[Reflector]


class CacheManager:
    """Owns the running caches. With `namespace`, it watches no other namespace."""

    def __init__(
        self,
        kube: KubernetesClient,
        reviewer: AccessReviewer,
        settings: TopologySettings,
        namespace: str | None = None,
    ) -> None:
        self._kube, self._reviewer, self._settings, self._namespace = kube, reviewer, settings, namespace
        self._caches: dict[tuple[CacheSpec[Any], str | None], _RunningCache] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def get_store[S](self, spec: CacheSpec[S], namespace: str | None) -> S | None:
        """Return a synced store that covers `namespace`, or None if the server may not watch it."""
        for scope in dict.fromkeys((None, namespace)):
            if (spec, scope) in self._caches or await self._can_watch(spec, scope):
                cache = self._caches.get((spec, scope)) or self._start_cache(spec, scope)
                await _wait_for_sync(cache)
                store: S = cache.store
                return store
        return None

    async def get_or_list_store[S](
        self, spec: CacheSpec[S], namespace: str | None, caller_client: KubernetesClient
    ) -> S:
        """Return the cached store or, without one, a store built from a LIST by `caller_client`."""
        store = await self.get_store(spec, namespace)
        if store is None:
            store = spec.create_store(self._settings)
            for source in spec.sources:
                async for item in caller_client.list_items(
                    source.resource.build_path(namespace), source.params
                ):
                    source.on_change(store, item)
        return store

    async def aclose(self) -> None:
        """Stop all watches."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _can_watch[S](self, spec: CacheSpec[S], scope: str | None) -> bool:
        if self._namespace not in (None, scope) and spec is not NODE_CACHE:
            return False
        for source in spec.sources:
            for verb in ("list", "watch"):
                if not await self._reviewer.is_allowed(
                    None, ResourceAttributes(verb, source.resource, scope)
                ):
                    return False
        return True

    def _start_cache[S](self, spec: CacheSpec[S], scope: str | None) -> _RunningCache:
        store = spec.create_store(self._settings)
        reflectors = [
            Reflector(
                self._kube,
                source.resource.build_path(scope),
                partial(source.on_change, store),
                partial(source.on_delete, store),
                source.params,
            )
            for source in spec.sources
        ]
        self._tasks += [asyncio.create_task(reflector.run()) for reflector in reflectors]
        self._caches[spec, scope] = cache = _RunningCache(store, reflectors)
        return cache


async def _wait_for_sync(cache: _RunningCache) -> None:
    for reflector in cache.reflectors:
        if not reflector.has_synced.is_set():
            try:
                await asyncio.wait_for(reflector.has_synced.wait(), _SYNC_TIMEOUT_SECONDS)
            except TimeoutError:
                raise HTTPException(
                    503,
                    f"The cache did not sync with Kubernetes within {_SYNC_TIMEOUT_SECONDS} s. "
                    "Check that the TrainingJob CRD is installed.",
                ) from None
