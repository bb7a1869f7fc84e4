"""The HTTP client for the launchers in a job's pods. Responses are untrusted, so their size is limited."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping
from functools import cache, partial
from http import HTTPStatus

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from rackline.kube.backoff import ExponentialBackoff
from rackline.plan.directive import DIRECTIVE_PATH, NOTIFICATION_PATH, NOTIFICATION_TIMEOUT_SECONDS, Directive
from rackline.plan.progress import PROGRESS_PATH

type Address = tuple[str, int]

_MAX_CONCURRENT_REQUESTS = 128
_MAX_COUNTER_BYTES = 20
_REQUEST_TIMEOUT_SECONDS = 5
_REQUEST_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)
_DIRECTIVE_BACKOFF = ExponentialBackoff(initial_seconds=0.1, max_seconds=5)
_WATCH_BACKOFF = ExponentialBackoff(initial_seconds=0.02, max_seconds=30)
"""The backoff after errors and consecutive fast responses, which prevents a busy loop."""
_FAST_RESPONSE_SECONDS = 1


class LauncherClient:
    """A connection pool for any number of jobs. Create it in a running event loop."""

    def __init__(self) -> None:
        self._request_slots = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def close(self) -> None:
        """Close the connections."""
        await self._session.close()

    async def fetch_progress(self, address: Address, max_bytes: int) -> bytes:
        """Return the response body, which is empty after an error, a timeout or an oversized response."""
        async with self._request_slots:
            return await self._fetch_body(address, PROGRESS_PATH, max_bytes, _REQUEST_TIMEOUT_SECONDS)

    async def fetch_notification_count(self, address: Address, seen_count: str) -> str | None:
        """Wait until the launcher's counter differs from `seen_count`, and return it. None after an error."""
        timeout_seconds = NOTIFICATION_TIMEOUT_SECONDS + _REQUEST_TIMEOUT_SECONDS
        path = NOTIFICATION_PATH + seen_count
        body = await self._fetch_body(address, path, _MAX_COUNTER_BYTES, timeout_seconds)
        return body.decode() if body.isdigit() else None

    async def post_directive(self, address: Address, body: bytes) -> bool:
        """Return whether the launcher has accepted the serialized Directive `body`."""
        url = _build_url(address, DIRECTIVE_PATH)
        with contextlib.suppress(*_REQUEST_ERRORS):
            async with (
                self._request_slots,
                asyncio.timeout(_REQUEST_TIMEOUT_SECONDS),
                self._session.post(url, data=body, allow_redirects=False) as response,
            ):
                return response.status == HTTPStatus.NO_CONTENT
        return False

    async def _fetch_body(self, address: Address, path: str, max_bytes: int, timeout_seconds: float) -> bytes:
        url, body = _build_url(address, path), b""
        try:
            async with (
                asyncio.timeout(timeout_seconds),
                self._session.get(url, allow_redirects=False) as response,
            ):
                async for chunk in response.content.iter_any():
                    if len(body := body + chunk) > max_bytes:
                        return b""
        except _REQUEST_ERRORS:
            return b""
        return body


class GangConnection:
    """Delivers one job's latest Directive, and watches its first worker for notifications."""

    def __init__(self, client: LauncherClient) -> None:
        self._client = client
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._is_notified = asyncio.Event()

    def update_targets(
        self, first_worker: Address | None, directive: Directive | None, recipients: Mapping[str, Address]
    ) -> None:
        """Watch `first_worker`, and post `directive` to each pod in `recipients` until it is accepted."""
        operations: dict[Hashable, Callable[[], Coroutine[None, None, None]]] = {}
        if directive:
            get_body = cache(lambda: directive.to_json().encode())
            version = (directive.token, directive.generation, directive.should_start)
            for name, address in recipients.items():
                operations[name, address, version] = partial(self._deliver_directive, address, get_body)
        if first_worker:
            operations[first_worker] = partial(self._watch_notifications, first_worker)
        for key in self._tasks.keys() - operations.keys():
            self._tasks.pop(key).cancel()
        for key in operations.keys() - self._tasks.keys():
            self._tasks[key] = asyncio.create_task(operations[key]())

    def close(self) -> None:
        """Cancel all requests."""
        self.update_targets(None, None, {})

    async def wait_for_notification(self, timeout_seconds: float) -> bool:
        """Return whether a pod has failed or restarted since the last call, waiting up to the timeout."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_notified.wait(), timeout_seconds)
        is_notified = self._is_notified.is_set()
        self._is_notified.clear()
        return is_notified

    async def _deliver_directive(self, address: Address, get_body: Callable[[], bytes]) -> None:
        retry_count = 0
        while not await self._client.post_directive(address, get_body()):
            await asyncio.sleep(_DIRECTIVE_BACKOFF.get_delay(retry_count))
            retry_count += 1

    async def _watch_notifications(self, address: Address) -> None:
        seen_count, retry_count = "", 0
        while True:
            started_at = time.monotonic()
            count = await self._client.fetch_notification_count(address, seen_count)
            is_fast_response = time.monotonic() - started_at < _FAST_RESPONSE_SECONDS
            retry_count = retry_count + 1 if not count or (is_fast_response and seen_count) else 0
            if count and count != seen_count:
                seen_count = count
                self._is_notified.set()
            await asyncio.sleep(_WATCH_BACKOFF.get_delay(retry_count))


def _build_url(address: Address, path: str) -> URL:
    return URL.build(scheme="http", host=address[0], port=address[1], path=path)
