"""Tests of the Kubernetes client and reflector against a fake server that simulates overload responses."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from rackline.kube import credentials
from rackline.kube.backoff import ExponentialBackoff
from rackline.kube.client import POD_RESOURCE, KubernetesError, connect
from rackline.kube.reflector import Reflector


@pytest.fixture
def start_fake_server(tmp_path):
    @asynccontextmanager
    async def start_server(*responses):
        """Yield a client and the list of received requests. After the last response the server hangs."""
        requests = []

        async def handle_request(request):
            requests.append(request)
            return responses[len(requests) - 1] if len(requests) <= len(responses) else await asyncio.Future()

        async with RawTestServer(handle_request) as server:
            config = {
                "current-context": "c",
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
                "clusters": [{"name": "c", "cluster": {"server": str(server.make_url("/"))}}],
                "users": [{"name": "u", "user": {"token": "own"}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            async with connect(str(tmp_path / "config")) as kube:
                yield kube, requests

    return start_server


def build_pod(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


def build_list_response(version, *items, continue_token=""):
    return web.json_response(
        {"metadata": {"resourceVersion": str(version), "continue": continue_token}, "items": items}
    )


def build_watch_response(*pairs):
    return web.Response(
        text="".join(json.dumps({"type": kind, "object": body}) + "\n" for kind, body in pairs)
    )


async def test_default_kubeconfig_takes_precedence_over_service_account(
    start_fake_server, tmp_path, monkeypatch
):
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(credentials.config, "load_incluster_config", lambda configuration: None)
    monkeypatch.setattr(credentials, "_NAMESPACE_FILE", tmp_path / "namespace")
    (tmp_path / "namespace").write_text("of-the-pod")
    assert (await credentials.Credentials.load(None, None)).namespace == "of-the-pod"
    async with start_fake_server() as (kube, _):
        (tmp_path / ".kube").mkdir()
        (tmp_path / "config").rename(tmp_path / ".kube" / "config")
        assert (await credentials.Credentials.load(None, None)).server == kube.credentials.server


async def test_throttled_write_is_retried(start_fake_server):
    throttled = web.Response(status=429, headers={"Retry-After": "0"})
    async with start_fake_server(throttled, web.json_response({"done": True})) as (kube, requests):
        assert await kube.create(POD_RESOURCE.build_path("a"), {}) == {"done": True}
        assert len(requests) == 2


async def test_non_json_error_response_raises_kubernetes_error(start_fake_server):
    async with start_fake_server(web.Response(status=502, text="<h1>Bad gateway</h1>")) as (kube, _):
        with pytest.raises(KubernetesError, match="Bad gateway") as caught:
            await kube.get(POD_RESOURCE.build_path())
    assert caught.value.status == 502


async def test_bearer_token_overrides_credentials_and_names_are_escaped(start_fake_server):
    async with start_fake_server(web.json_response({}), web.json_response({})) as (kube, requests):
        await kube.with_bearer_token("theirs").get(POD_RESOURCE.build_path("a", "../b?c"))
        await kube.get(POD_RESOURCE.build_path())
    assert [request.headers["Authorization"] for request in requests] == ["Bearer theirs", "Bearer own"]
    assert requests[0].raw_path == "/api/v1/namespaces/a/pods/..%2Fb%3Fc"


async def test_reflector_detects_deletion_in_watch_gap_and_ignores_stale_response(start_fake_server):
    responses = [
        build_list_response(5, build_pod("a", 1), continue_token="page-2"),
        build_list_response(5, build_pod("b", 2)),
        build_watch_response(("MODIFIED", build_pod("a", 6)), ("ERROR", {"code": 410, "message": "too old"})),
        build_list_response(9, build_pod("a", 6)),
    ]
    changes, removed = [], asyncio.Queue()
    async with start_fake_server(*responses) as (kube, _):
        reflector = Reflector(kube, POD_RESOURCE.build_path(), changes.append, removed.put_nowait)
        task = asyncio.create_task(reflector.run())
        assert await removed.get() == "b"
        reflector.apply_response(build_pod("b", 8))
        task.cancel()
    assert changes == [build_pod("a", 1), build_pod("b", 2), build_pod("a", 6)]


@pytest.mark.parametrize("status", [403, 404])
async def test_optional_reflector_syncs_when_collection_is_unavailable(start_fake_server, status):
    async with start_fake_server(web.json_response({}, status=status)) as (kube, requests):
        reflector = Reflector(kube, POD_RESOURCE.build_path(), print, print, optional=True)
        task = asyncio.create_task(reflector.run())
        await reflector.has_synced.wait()
        task.cancel()
    assert (len(reflector), len(requests)) == (0, 1)


def test_backoff_grows_exponentially_up_to_maximum():
    backoff = ExponentialBackoff(initial_seconds=1, max_seconds=300, factor=4)
    assert [backoff.get_delay(count) for count in (0, 1, 2, 5, 10**9)] == [1, 4, 16, 300, 300]
