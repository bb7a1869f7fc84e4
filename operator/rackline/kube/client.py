"""A thin asynchronous Kubernetes client on plain dicts.

The official client's typed methods reject unknown fields, and decode many times slower.
"""

import asyncio
import copy
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import aiohttp
import orjson
from yarl import URL

from rackline.kube.credentials import Credentials, CredentialsError
from rackline.spec.base import API_VERSION, PLURAL, Object

type Params = Mapping[str, str | int]

JSON_CONTENT_TYPE = "application/json"
MERGE_PATCH_CONTENT_TYPE = "application/merge-patch+json"
METADATA_LIST_CONTENT_TYPE = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
UNFINISHED_PODS_SELECTOR: Params = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}

_PAGE_SIZE = 250
_MAX_THROTTLED_ATTEMPTS = 6
_WATCH_TIMEOUT_SECONDS = 240
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=65)
_STREAM_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_WATCH_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=_WATCH_TIMEOUT_SECONDS + 15)


class KubernetesError(Exception):
    """A failed request. `status` is the HTTP status code, or 0 if there was no response."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message

    @classmethod
    def from_response(cls, status: int, body: bytes) -> KubernetesError:
        """Build the error from a response's status code and body."""
        try:
            details = orjson.loads(body)
            return cls(status, details.get("reason", ""), details["message"])
        except ValueError, KeyError, AttributeError:  # A proxy's error page, not a Status object.
            return cls(status, "", f"HTTP {status}: {body[:200].decode(errors='replace').strip()}")


@contextmanager
def ignore_status_codes(*status_codes: int) -> Iterator[None]:
    """Suppress a `KubernetesError` whose status is in `status_codes`."""
    try:
        yield
    except KubernetesError as error:
        if error.status not in status_codes:
            raise


@dataclass(frozen=True)
class Resource:
    """A resource type of the Kubernetes API."""

    api_version: str
    plural: str

    def build_path(self, namespace: str | None = None, name: str | None = None, subresource: str = "") -> str:
        """Return the escaped URL path. Omit `namespace` for a cluster-scoped resource or all namespaces."""
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        if namespace is not None:
            parts += ["namespaces", _escape_segment(namespace)]
        parts.append(self.plural)
        if name is not None:
            parts.append(_escape_segment(name))
        return "/".join([*parts, subresource] if subresource else parts)


def _escape_segment(name: str) -> str:
    if name in ("", ".", ".."):
        raise KubernetesError(400, "BadRequest", f"{name!r} is not a valid object name")
    return quote(name, safe="")


JOB_RESOURCE = Resource(API_VERSION, PLURAL)
POD_RESOURCE = Resource("v1", "pods")
NODE_RESOURCE = Resource("v1", "nodes")
EVENT_RESOURCE = Resource("v1", "events")
CONFIG_MAP_RESOURCE = Resource("v1", "configmaps")
SERVICE_RESOURCE = Resource("v1", "services")
NETWORK_POLICY_RESOURCE = Resource("networking.k8s.io/v1", "networkpolicies")
QUOTA_RESOURCE = Resource("v1", "resourcequotas")
LEASE_RESOURCE = Resource("coordination.k8s.io/v1", "leases")
PRIORITY_CLASS_RESOURCE = Resource("scheduling.k8s.io/v1", "priorityclasses")


class KubernetesClient:
    """An asynchronous client of the Kubernetes API.

    Created by `connect`. Methods take paths from `Resource.build_path`, and raise `KubernetesError`.
    """

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.namespace = credentials.namespace
        """The context's default namespace, or the pod's."""
        self._request_options: dict[str, Any] = {}
        self._headers: dict[str, str] = {}
        self._ssl_context = credentials.create_ssl_context(client_certificate=True)
        self._anonymous_ssl_context = credentials.create_ssl_context(client_certificate=False)
        self._session = self.create_session()

    def create_session(self) -> aiohttp.ClientSession:
        """Return a new connection pool with this client's credentials."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._ssl_context, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "rackline", "Accept-Encoding": "identity"},
            middlewares=(self.credentials.authorize_request,),
            proxy=self.credentials.proxy,
        )

    async def close(self) -> None:
        await self._session.close()

    def with_bearer_token(self, token: str) -> KubernetesClient:
        """Return a client that authenticates with `token` only. It shares this pool, so do not close it."""
        client = copy.copy(self)
        client._request_options = {"ssl": self._anonymous_ssl_context, "middlewares": ()}
        client._headers = {"Authorization": f"Bearer {token}"}
        return client

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: object = None,
        content_type: str = JSON_CONTENT_TYPE,
        accept: str = JSON_CONTENT_TYPE,
    ) -> Object:
        """Send `body` as JSON, and return the decoded response."""
        headers = {"Accept": accept, "Content-Type": content_type}
        data = None if body is None else orjson.dumps(body)
        async with self._send_request(method, path, params, headers, data, _REQUEST_TIMEOUT) as response:
            with self._translate_connection_errors():
                result: Object = orjson.loads(await response.read())
        return result

    async def get(self, path: str, params: Params | None = None) -> Object:
        return await self.request("GET", path, params=params)

    async def create(self, path: str, body: Object, params: Params | None = None) -> Object:
        return await self.request("POST", path, body=body, params=params)

    async def replace(self, path: str, body: Object) -> Object:
        return await self.request("PUT", path, body=body)

    async def patch(self, path: str, merge_patch: Object) -> Object:
        return await self.request("PATCH", path, body=merge_patch, content_type=MERGE_PATCH_CONTENT_TYPE)

    async def delete(self, path: str, options: Object | None = None) -> Object:
        return await self.request("DELETE", path, body=options)

    async def list_pages(
        self, path: str, params: Params | None = None, accept: str = JSON_CONTENT_TYPE
    ) -> AsyncIterator[Object]:
        """Yield the pages of one consistent list, so that only one page is in memory at a time."""
        query = {"limit": _PAGE_SIZE, **(params or {})}
        while True:
            page = await self.request("GET", path, params=query, accept=accept)
            yield page
            if not (continue_token := page["metadata"].get("continue")):
                return
            query["continue"] = continue_token

    async def list_items(self, path: str, params: Params | None = None) -> AsyncIterator[Object]:
        """Yield each object of a list, adding the `kind` field that built-in types omit in lists."""
        async for page in self.list_pages(path, params):
            for item in page["items"]:
                yield {"kind": page["kind"].removesuffix("List"), **item}

    async def watch(
        self, path: str, resource_version: str, params: Params | None = None
    ) -> AsyncIterator[Object]:
        """Yield events and bookmarks until the server closes the watch. Status 410 requires a relist."""
        query = {
            **(params or {}),
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": _WATCH_TIMEOUT_SECONDS,
        }
        partial_line = b""
        async with self._send_request("GET", path, query, {}, None, _WATCH_TIMEOUT) as response:
            async for chunk in self._read_chunks(response):
                *lines, partial_line = (partial_line + chunk).split(b"\n")
                for event in map(orjson.loads, lines):
                    if event["type"] == "ERROR":
                        raise KubernetesError.from_response(
                            event["object"]["code"], orjson.dumps(event["object"])
                        )
                    yield event

    @asynccontextmanager
    async def open_stream(
        self, path: str, params: Params | None = None
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield an iterator over a response body, such as a log. An error status is raised on entry."""
        async with self._send_request("GET", path, params, {}, None, _STREAM_TIMEOUT) as response:
            yield self._read_chunks(response)

    async def _read_chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        with self._translate_connection_errors():
            async for chunk in response.content.iter_any():
                yield chunk

    @asynccontextmanager
    async def _send_request(
        self,
        method: str,
        path: str,
        params: Params | None,
        headers: dict[str, str],
        data: bytes | None,
        client_timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = URL(self.credentials.server + path, encoded=True).with_query(params)
        for remaining_attempts in reversed(range(_MAX_THROTTLED_ATTEMPTS)):
            with self._translate_connection_errors():
                response = await self._session.request(
                    method,
                    url,
                    data=data,
                    headers=headers | self._headers,
                    timeout=client_timeout,
                    allow_redirects=False,
                    server_hostname=self.credentials.server_name,
                    **self._request_options,
                )
                if response.status < 300:
                    break
                error = KubernetesError.from_response(response.status, await response.read())
            # A throttled request was not executed, so even a write is safe to retry.
            if error.status != 429 or not remaining_attempts:
                raise error
            retry_after = response.headers.get("Retry-After", "")
            await asyncio.sleep(min(int(retry_after), 10) if retry_after.isdecimal() else 1)
        async with response:
            yield response

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            cause = str(error) or type(error).__name__
            raise KubernetesError(
                0, "Unreachable", f"no response from {self.credentials.server}: {cause}"
            ) from error


@asynccontextmanager
async def connect(
    kubeconfig: str | None = None, context: str | None = None
) -> AsyncIterator[KubernetesClient]:
    """Yield a client for `context` in `kubeconfig`. Raises `KubernetesError` if no credentials load."""
    try:
        kube = KubernetesClient(await Credentials.load(kubeconfig, context))
    except (CredentialsError, ssl.SSLError) as error:
        raise KubernetesError(0, "NoCredentials", str(error)) from error
    try:
        yield kube
    finally:
        await kube.close()
