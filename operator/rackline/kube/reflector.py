"""Lists and watches one collection across watch gaps and API server restarts. It stores no object bodies."""

import asyncio
import logging
from collections.abc import Callable

from rackline.kube.backoff import ExponentialBackoff
from rackline.kube.client import KubernetesClient, KubernetesError, Params
from rackline.spec.base import Object

logger = logging.getLogger(__name__)

_RECONNECT_BACKOFF = ExponentialBackoff(initial_seconds=0.1, max_seconds=5)
_RELIST_CODES = (410, 504)
"""The requested resource version is too old (410) or too new (504) for the server."""
_UNAVAILABLE_RETRY_SECONDS = 60


def get_object_key(body: Object) -> str:
    """Return `namespace/name`, or only the name for a cluster-scoped object."""
    metadata = body["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if "namespace" in metadata else metadata["name"]


def get_resource_version(body: Object) -> int:
    """Return the resource version of an object or a list."""
    return int(body["metadata"]["resourceVersion"])


class Reflector:
    """Calls `on_change(body)` once for each new version and `on_delete(key)` for each deletion, in order.

    A deletion during a watch gap is detected by the next list. A callback's exception is logged and ignored.
    With `optional`, a collection that is not served (404) or not permitted (403) counts as synced.
    `on_list()` is called after each complete list.
    """

    def __init__(
        self,
        kube: KubernetesClient,
        path: str,
        on_change: Callable[[Object], object],
        on_delete: Callable[[str], object],
        params: Params | None = None,
        *,
        optional: bool = False,
        on_list: Callable[[], object] = lambda: None,
    ) -> None:
        self._kube = kube
        self._path = path
        self._params = params
        self._on_change = on_change
        self._on_delete = on_delete
        self._optional = optional
        self._on_list = on_list
        self._object_versions: dict[str, int] = {}
        self._last_version = 0
        self.has_synced = asyncio.Event()
        """Set after the first complete list."""

    def __len__(self) -> int:
        return len(self._object_versions)

    async def run(self) -> None:
        """List and watch until canceled."""
        retry_count, needs_list = 0, True
        while True:
            try:
                if needs_list:
                    await self.relist()
                    needs_list = False
                await self._watch_changes()
                retry_count = 0
            except KubernetesError as error:
                if self._optional and error.status in (403, 404):
                    if not self.has_synced.is_set():
                        logger.info("Not watching %s: %s", self._path, error)
                        self.has_synced.set()
                    if needs_list and not self._object_versions:
                        await asyncio.sleep(_UNAVAILABLE_RETRY_SECONDS)
                        continue
                needs_list = needs_list or error.status in _RELIST_CODES
                level = logging.INFO if error.status == 410 else logging.WARNING
                logger.log(level, "Watch of %s failed: %s", self._path, error)
                await asyncio.sleep(_RECONNECT_BACKOFF.get_delay(retry_count))
                retry_count += 1

    def apply_response(self, body: Object) -> None:
        """Apply the response to a write, unless the watch is already past its resource version."""
        if get_resource_version(body) > self._last_version:
            self._set_object(body)

    def update_existing(self, body: Object) -> None:
        """Apply a response unless the object was deleted. For a reflector fed through `apply_event`."""
        if get_object_key(body) in self._object_versions:
            self._set_object(body)

    def apply_event(self, event: Object) -> None:
        """Apply one watch event, which may come from an external watch."""
        body = event["object"]
        if event["type"] != "BOOKMARK":
            self._set_object(body)
        if event["type"] == "DELETED":
            self.apply_deletion(body)

    def apply_deletion(self, body: Object) -> None:
        """Remove the object, unless a later version of it is known. `body` needs only its metadata."""
        self._delete_object(get_object_key(body), get_resource_version(body))

    async def relist(self) -> None:
        """List the collection and apply the differences. Raises `KubernetesError`."""
        listed_keys = set()
        async for page in self._kube.list_pages(self._path, self._params):
            list_version = get_resource_version(page)
            for item in page["items"]:
                listed_keys.add(get_object_key(item))
                self._set_object(item)
        self._last_version = list_version
        for key in self._object_versions.keys() - listed_keys:
            self._delete_object(key, list_version)
        self._on_list()
        self.has_synced.set()

    async def _watch_changes(self) -> None:
        async for event in self._kube.watch(self._path, str(self._last_version), self._params):
            self._last_version = get_resource_version(event["object"])
            self.apply_event(event)

    def _set_object(self, body: Object) -> None:
        key, version = get_object_key(body), get_resource_version(body)
        if version > self._object_versions.get(key, 0):
            self._object_versions[key] = version
            try:
                self._on_change(body)
            except Exception:
                logger.exception("Skipping %s in %s", key, self._path)

    def _delete_object(self, key: str, deletion_version: int) -> None:
        if key in self._object_versions and self._object_versions[key] <= deletion_version:
            del self._object_versions[key]
            try:
                self._on_delete(key)
            except Exception:
                logger.exception("Skipping the deletion of %s in %s", key, self._path)
