"""The API grants no caller more access than kubectl would."""

import json
import re
import socket
from contextlib import ExitStack

import httpx
import pytest
from typer.testing import CliRunner

from rackline.cli.main import app
from tests.cluster import wait_until
from tests.integration.server.harness import (
    ALL_PERMISSIONS,
    TENANT_PERMISSIONS,
    build_manifest,
    start_service,
)

JOB_PATH = "/namespaces/{namespace}/trainingjobs/{name}"
REQUIRED_PERMISSIONS = {
    "GET /identity": [],
    "GET /namespaces": ["list trainingjobs *"],
    "GET /trainingjobs": ["list trainingjobs *"],
    "GET /changes": ["watch trainingjobs *"],
    "GET /topology": ["list nodes *"],
    "GET /namespaces/{namespace}/trainingjobs": ["list trainingjobs"],
    "GET /namespaces/{namespace}/changes": ["watch trainingjobs"],
    "POST /namespaces/{namespace}/trainingjobs": ["create trainingjobs"],
    "POST /namespaces/{namespace}/plans": ["create trainingjobs", "list nodes *"],
    f"GET {JOB_PATH}": ["get trainingjobs"],
    f"GET {JOB_PATH}/pods": ["get trainingjobs", "list pods"],
    f"GET {JOB_PATH}/events": ["get trainingjobs", "list events"],
    f"GET {JOB_PATH}/plan": ["get trainingjobs", "get configmaps"],
    f"GET {JOB_PATH}/history": ["get trainingjobs", "get configmaps"],
    f"GET {JOB_PATH}/logs": ["get trainingjobs", "list pods", "get pods/log"],
    f"GET {JOB_PATH}/logs/follow": ["get trainingjobs", "list pods", "get pods/log"],
    f"GET {JOB_PATH}/logs/last-failure": ["get trainingjobs", "list pods", "get pods/log"],
    f"POST {JOB_PATH}/code": ["get trainingjobs", "create configmaps"],
    f"POST {JOB_PATH}/resume": ["patch trainingjobs"],
    f"POST {JOB_PATH}/suspend": ["patch trainingjobs"],
    f"DELETE {JOB_PATH}": ["delete trainingjobs"],
}
INAPPLICABLE_ROUTES = {f"GET {JOB_PATH}/logs/last-failure": 404, f"POST {JOB_PATH}/code": 422}
"""The status of an authorized request for a job that has neither a failure nor code."""


def get_status_code(http, route, namespace):
    method, path = route.format(namespace=namespace, name="train").split()
    with http.stream(method, path, json=build_manifest("another") if method == "POST" else None) as response:
        return response.status_code


def test_permission_table_covers_every_route(api):
    paths = httpx.get(f"{api}/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path.removeprefix('/api/v1')}" for path in paths for method in paths[path]}
    assert routes == REQUIRED_PERMISSIONS.keys()


@pytest.mark.parametrize("authorization", [None, b"Bearer not-a-token", b"Bearer \xff\xfe", b"Basic YTpi"])
def test_unauthenticated_request_returns_401_on_every_route(api, authorization):
    headers = {"Authorization": authorization} if authorization else {}
    with httpx.Client(base_url=f"{api}/api/v1", headers=headers) as http:
        assert {get_status_code(http, route, "default") for route in REQUIRED_PERMISSIONS} == {401}
        rejection = http.get("/trainingjobs")
    assert rejection.headers["WWW-Authenticate"] == "Bearer"
    assert rejection.json().keys() == {"code", "reason", "message"}


def test_each_route_requires_exactly_its_permissions(api, create_user, namespace, training):
    for permission in sorted(
        {permission for permissions in REQUIRED_PERMISSIONS.values() for permission in permissions}
    ):
        http = create_user(
            [other for other in ALL_PERMISSIONS if other not in (permission, f"{permission} *")]
        ).create_http_client(api)
        for route in (
            route for route, permissions in REQUIRED_PERMISSIONS.items() if permission in permissions
        ):
            assert get_status_code(http, route, namespace) == 403, f"{route} without {permission}"
    for route, permissions in REQUIRED_PERMISSIONS.items():
        status_code = get_status_code(create_user(permissions).create_http_client(api), route, namespace)
        assert status_code < 300 or status_code == INAPPLICABLE_ROUTES.get(route), route


def test_permissions_do_not_apply_in_other_namespaces(api, create_user):
    http = create_user(TENANT_PERMISSIONS).create_http_client(api)
    assert {
        get_status_code(http, route, "default")
        for route, permissions in REQUIRED_PERMISSIONS.items()
        if permissions
    } == {403}


def test_list_and_watch_exclude_other_namespaces(api, create_user, control_plane, namespace):
    other = control_plane.create_namespace()
    http = create_user(TENANT_PERMISSIONS).create_http_client(api)
    with http.stream("GET", f"/namespaces/{namespace}/changes") as stream:
        control_plane.create(build_manifest("theirs", suspend=True), other)
        control_plane.create(build_manifest("ours", suspend=True), namespace)
        assert '"ours"' in next(line for line in stream.iter_lines() if "CHANGED" in line)
    listing = http.get(f"/namespaces/{namespace}/trainingjobs").json()
    control_plane.delete_namespace(other)
    assert [job["metadata"]["name"] for job in listing["items"]] == ["ours"]
    assert sum(listing["counts"].values()) == 1


def test_free_capacity_requires_cluster_wide_pod_list(api, create_user, namespace, training):
    admin, tenant = (
        create_user(ALL_PERMISSIONS).create_http_client(api),
        create_user([*TENANT_PERMISSIONS, "list nodes *"]).create_http_client(api),
    )

    def list_free_cpus(http):
        nodes = http.get("/topology").json()["nodes"]
        return [(node["free"] and node["free"]["cpu"], node["jobs"]) for node in nodes]

    def get_preview(http):
        return http.post(f"/namespaces/{namespace}/plans", json=build_manifest("next")).json()

    wait_until(
        lambda: list_free_cpus(admin) == [(2, [f"{namespace}/train"])] * 4, lambda: list_free_cpus(admin)
    )
    wait_until(lambda: list_free_cpus(tenant) == [(None, [])] * 4, lambda: list_free_cpus(tenant))
    assert get_preview(admin)["plan"] is None
    assert "cpu" in get_preview(admin)["message"]
    assert len(get_preview(tenant)["plan"]["workers"]) == 4
    assert "not counted" in get_preview(tenant)["warnings"][0]


def test_preview_includes_admission_changes_if_caller_can_create_pods(
    api, create_user, control_plane, namespace, nodes
):
    taint = {"key": "accelerator", "effect": "NoSchedule"}
    nodes.add_racks(2, taints=[taint])
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": namespace}}
    control_plane.create(runtime | {"handler": "gpu", "scheduling": {"tolerations": [taint]}})
    job = build_manifest(workers=2, pod={"runtimeClassName": namespace})
    job["metadata"]["namespace"] = namespace

    def get_preview(caller):
        return caller.create_http_client(api).post(f"/namespaces/{namespace}/plans", json=job).json()

    def run_plan_command(caller):
        return CliRunner().invoke(app, ["plan", "-", f"--kubeconfig={caller.kubeconfig}"], json.dumps(job))

    pod_creator, viewer = create_user([*ALL_PERMISSIONS, "create pods"]), create_user(ALL_PERMISSIONS)
    wait_until(lambda: get_preview(pod_creator)["plan"], lambda: get_preview(pod_creator))
    assert run_plan_command(pod_creator).exit_code == 0
    assert "tainted" in get_preview(viewer)["message"]
    assert "tainted" in run_plan_command(viewer).stderr
    assert control_plane.list("Pod", namespace) == []
    control_plane.delete("RuntimeClass", namespace)


def test_log_of_unrelated_pod_returns_404(api, create_user, control_plane, namespace, training):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "database"}}
    control_plane.create(pod | {"spec": {"containers": [{"name": "main", "image": "database"}]}}, namespace)
    response = (
        create_user(TENANT_PERMISSIONS)
        .create_http_client(api)
        .get(f"/namespaces/{namespace}/trainingjobs/train/logs?pod=database")
    )
    assert response.status_code == 404


def test_streams_end_when_permission_or_token_is_revoked(
    api, create_user, control_plane, namespace, training
):
    revoked_user, deleted_user = create_user(TENANT_PERMISSIONS), create_user(TENANT_PERMISSIONS)
    paths = [
        f"/namespaces/{namespace}/changes",
        f"/namespaces/{namespace}/trainingjobs/train/logs?follow=true",
    ]
    clients = [user.create_http_client(api) for user in (revoked_user, deleted_user)]
    streams = [http.send(http.build_request("GET", path), stream=True) for http in clients for path in paths]
    revoked_user.revoke()
    control_plane.delete("ServiceAccount", deleted_user.name, namespace)
    for stream in streams:
        assert stream.status_code == 200
        if stream.url.path.endswith("/logs"):
            with pytest.raises(httpx.RemoteProtocolError):  # A part must not pass for the whole log.
                stream.read()
        else:
            assert stream.read()
    assert [http.get(paths[0]).status_code for http in clients] == [403, 401]


def test_unread_streams_are_closed_when_permission_is_revoked(api, create_user, namespace, training, logs):
    def count_open_requests():
        metrics = httpx.get(f"{api}/metrics").text
        return float(re.search(r"^rackline_api_requests_in_flight (\S+)", metrics, re.MULTILINE)[1]) - 1

    user = create_user(TENANT_PERMISSIONS)
    wait_until(lambda: count_open_requests() == 0, "earlier streams to close")
    logs.lines += ["x" * 2**20] * 16
    paths = [
        f"/namespaces/{namespace}/changes",
        f"/namespaces/{namespace}/trainingjobs/train/logs?follow=true",
    ]
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.socket()) for _ in paths]
        for connection, path in zip(connections, paths, strict=True):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", httpx.URL(api).port))
            request = f"GET /api/v1{path} HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer {user.token}\r\n\r\n"
            connection.sendall(request.encode())
            assert connection.recv(12) == b"HTTP/1.1 200"
        # Large summaries fill the socket buffers of the event stream, so that its sends block too.
        for index in range(12):
            training.cluster.create(build_manifest(f"large-{index}", suspend=True), namespace)
            status = {"status": {"plan": {"strategy": "x" * 2**19, "offload": "none"}}}
            training.cluster.patch("TrainingJob", f"large-{index}", status, namespace, "status")
        assert count_open_requests() == 2
        user.revoke()
        wait_until(lambda: count_open_requests() == 0, "the unread streams to close", 30, 0.2)


def test_stored_failure_log_requires_pod_log_permission(api, create_user, control_plane, namespace):
    control_plane.create(build_manifest(suspend=True), namespace)
    failure = {"cause": "Error", "message": "Exited.", "pod": "deleted-pod", "log": "one\nPASSWORD=x\n"}
    control_plane.patch("TrainingJob", "train", {"status": {"lastFailure": failure}}, namespace, "status")
    reader = create_user(TENANT_PERMISSIONS)
    viewer = create_user([permission for permission in TENANT_PERMISSIONS if permission != "get pods/log"])
    path = f"/namespaces/{namespace}/trainingjobs/train"
    with reader.create_http_client(api) as http:
        wait_until(lambda: http.get(path).json().get("status", {}).get("lastFailure", {}).get("log"))
        assert http.get(f"{path}/logs/last-failure").text == failure["log"]
        assert http.get(f"{path}/logs/last-failure?tail=1").text == "PASSWORD=x\n"
    with viewer.create_http_client(api) as http:
        responses = [http.get(path), http.post(f"{path}/suspend"), http.get(path.removesuffix("/train"))]
        assert [response.status_code for response in responses] == [200] * 3
        assert responses[0].json()["status"]["lastFailure"]["pod"] == "deleted-pod"
        assert not any("PASSWORD" in response.text for response in responses)
        assert http.get(f"{path}/logs/last-failure").status_code == 403
    for command in (["describe", "train"], ["logs", "train", "--last-failure"]):
        for user in (reader, viewer):
            output = (
                CliRunner().invoke(app, [*command, "-n", namespace, f"--kubeconfig={user.kubeconfig}"]).output
            )
            assert ("PASSWORD" in output) == (user is reader)
            assert ("pods/log" in output) == (user is viewer)
    for command in (["describe", "train", "-ojson"], ["list", "-ojson"], ["list", "-oyaml"]):
        for user in (reader, viewer):
            result = CliRunner().invoke(app, [*command, "-n", namespace, f"--kubeconfig={user.kubeconfig}"])
            assert "deleted-pod" in result.output
            assert ("PASSWORD" in result.output) == (user is reader)


def test_writes_use_caller_credentials(create_user, control_plane, namespace, tmp_path):
    """The server has an administrator's certificate, and a cached review that allows the caller."""
    caller, path = create_user(TENANT_PERMISSIONS), f"/namespaces/{namespace}/trainingjobs"
    with start_service("serve", control_plane.kubeconfig, tmp_path) as server:
        http = caller.create_http_client(server.url)
        assert http.post(path, json=build_manifest(suspend=True)).status_code == 201
        caller.revoke()
        rejection = wait_until(
            lambda: (response := http.post(path, json=build_manifest())).status_code != 409 and response
        )
    assert rejection.status_code == 403
    assert f'User "{caller.subject}" cannot create' in rejection.json()["message"]


def test_namespaced_server_requires_only_role(create_user, control_plane, namespace, tmp_path):
    reviews = ["create tokenreviews *", "create subjectaccessreviews *"]
    account = create_user([*reviews, "list trainingjobs", "watch trainingjobs"])
    pair = control_plane.authority.issue_certificate("api", hosts=["IP:127.0.0.1"])
    flags = [f"--namespace={namespace}", f"--tls-cert={pair.certificate}", f"--tls-key={pair.key}"]
    control_plane.create(build_manifest(suspend=True), namespace)
    with start_service("serve", account.kubeconfig, tmp_path, *flags, scheme="https") as server:
        http = create_user(ALL_PERMISSIONS).create_http_client(server.url)
        assert http.get("/identity").json()["namespace"] == namespace
        assert len(http.get(f"/namespaces/{namespace}/trainingjobs").json()["items"]) == 1
        assert http.get("/namespaces/default/trainingjobs").json()["items"] == []
        with http.stream("GET", f"/namespaces/{namespace}/changes") as stream:
            server.process.terminate()
            assert b"CONNECTED" in stream.read()
        http.close()
        assert server.process.wait(60) == 0
