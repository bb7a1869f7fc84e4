"""Leader election by compare-and-swap on a Lease. It never compares the clocks of two machines."""

import asyncio
import contextlib
import logging
import math
import time
from datetime import UTC, datetime

from rackline.kube.client import LEASE_RESOURCE, KubernetesClient, KubernetesError, ignore_status_codes
from rackline.spec.base import Object

logger = logging.getLogger(__name__)

_LEASE_DURATION_SECONDS = 15
"""The time for which a standby must observe an unchanged Lease before acquiring it."""
_RENEW_DEADLINE_SECONDS = 10
"""The renewal timeout after which a leader stops. It expires before any standby acquires the Lease."""
_RENEW_INTERVAL_SECONDS = 2
_RETRY_INTERVAL_SECONDS = 0.5


class LeaderElector:
    """Acquires, renews and releases the Lease `namespace/name` as `identity`."""

    def __init__(self, kube: KubernetesClient, namespace: str, name: str, identity: str) -> None:
        self._kube = kube
        self._namespace, self._name, self._identity = namespace, name, identity
        self._path = LEASE_RESOURCE.build_path(namespace, name)
        self._observed_version = ""
        self._observed_time = self._renew_time = 0.0
        self.last_response_time: float | None = None
        """The monotonic time of the API server's last response."""

    async def acquire_lease(self) -> None:
        """Return once this replica holds the Lease."""
        while True:
            if await self._try_acquire_or_renew():
                return
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    async def renew_until_lost(self) -> None:
        """Renew the Lease periodically, and return when another replica may hold it."""
        delay: float = _RENEW_INTERVAL_SECONDS
        while (remaining_seconds := self._renew_time + _RENEW_DEADLINE_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(remaining_seconds):
                    await asyncio.sleep(delay)
                    is_renewed = await self._try_acquire_or_renew()
                    delay = _RENEW_INTERVAL_SECONDS if is_renewed else _RETRY_INTERVAL_SECONDS

    async def release_lease(self) -> None:
        """Clear the holder if it is this replica, so that a standby need not wait for the Lease to expire."""
        with contextlib.suppress(KubernetesError, TimeoutError):
            async with asyncio.timeout(_RENEW_INTERVAL_SECONDS):
                lease = await self._kube.get(self._path)
                if lease["spec"].get("holderIdentity") == self._identity:
                    lease["spec"]["holderIdentity"] = ""
                    await self._kube.replace(self._path, lease)

    async def _try_acquire_or_renew(self) -> bool:
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(_RENEW_DEADLINE_SECONDS / 2):
                with ignore_status_codes(409):
                    if await self._compare_and_swap():
                        self._renew_time = start_time
                        return True
        except (KubernetesError, TimeoutError) as error:
            logger.warning("Lease %s/%s: %s", self._namespace, self._name, str(error) or "request timed out")
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
        return False

    async def _compare_and_swap(self) -> bool:
        lease: Object = {}
        with ignore_status_codes(404):
            lease = await self._kube.get(self._path)
        now = self.last_response_time = time.monotonic()
        if not lease:
            body = {"metadata": {"name": self._name}, "spec": self._build_lease_spec({})}
            await self._kube.create(LEASE_RESOURCE.build_path(self._namespace), body)
            return True
        if (version := lease["metadata"]["resourceVersion"]) != self._observed_version:
            self._observed_version, self._observed_time = version, now
        spec = lease.get("spec", {})
        has_other_holder = spec.get("holderIdentity") not in (None, "", self._identity)
        is_expired = now - self._observed_time >= spec.get("leaseDurationSeconds", _LEASE_DURATION_SECONDS)
        if has_other_holder and not is_expired:
            self._renew_time = -math.inf
            return False
        await self._kube.replace(self._path, {**lease, "spec": self._build_lease_spec(spec)})
        return True

    def _build_lease_spec(self, spec: Object) -> Object:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if spec.get("holderIdentity") != self._identity:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        return spec | {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_DURATION_SECONDS,
            "renewTime": now,
        }
