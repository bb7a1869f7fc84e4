"""The REST API, through the Python client."""

import codecs
import json

import httpx
import pytest
import yaml

from rackline.client import ApiError, Client
from rackline.lifecycle.names import get_plan_config_map_name
from rackline.spec.job import TrainingJob
from tests.cluster import wait_until
from tests.integration.server.harness import ALL_PERMISSIONS, XSS_MARKUP, build_manifest


@pytest.fixture
def client(api, create_user, namespace):
    with Client(api, create_user(ALL_PERMISSIONS).token, namespace=namespace) as client:
        yield client


def get_names(jobs):
    return sorted(job.metadata.name for job in jobs)


def capture_api_error(call, *arguments, **options):
    with pytest.raises(ApiError) as raised:
        call(*arguments, **options)
    return raised.value


def test_jobs_filters_and_paginates(client):
    for index in range(7):
        client.create(
            build_manifest(f"job-{index}", labels={"team": "nlp" if index < 2 else "vision"}, suspend=True)
        )
    wait_until(lambda: len(list(client.jobs())) == 7)
    assert get_names(client.jobs(page_size=2)) == [f"job-{index}" for index in range(7)]
    assert get_names(client.jobs(selector="team=nlp", page_size=1)) == ["job-0", "job-1"]
    assert get_names(client.jobs(search="B-5", all_namespaces=True)) == ["job-5"]
    assert get_names(client.jobs(phases=["Failed", "Running"])) == []
    assert "labelSelector" in capture_api_error(next, client.jobs(selector="a b")).message


def test_job_lifecycle_is_reflected_in_watch_events(client):
    with pytest.raises(ValueError, match="one namespace"):
        next(client.watch("train", all_namespaces=True))
    changes = client.watch("train")
    assert next(changes).type == "CONNECTED"
    created = client.create(TrainingJob.model_validate(build_manifest()))
    assert client.get("train").metadata.uid == created.metadata.uid
    assert next(changes).job.metadata.uid == created.metadata.uid
    assert capture_api_error(client.create, build_manifest()).code == 409
    assert client.suspend("train").spec.suspend
    assert any(change.job.spec.suspend for change in changes)
    assert not client.resume("train").spec.suspend
    client.delete("train")
    assert any(change.type == "DELETED" for change in changes)
    assert capture_api_error(client.get, "train").reason == "NotFound"


def test_running_job_exposes_pods_plan_events_history_and_logs(client, namespace, training, logs):
    training.advance_to_step(30)
    wait_until(lambda: [pod.phase for pod in client.pods("train")] == ["Running"] * 4)
    pods = client.pods("train")
    assert client.plan("train") == training.plan
    assert [pod.node for pod in pods] == [worker.node for worker in training.plan.workers]
    assert wait_until(lambda: client.events("train"))[0].message
    assert wait_until(lambda: client.history("train"))[0].step == 1
    assert list(client.logs("train", pod=pods[2].name)) == [f"log of {namespace}/{pods[2].name}/train"]
    followed = client.logs("train", follow=True)
    assert pods[0].name in next(followed)
    logs.lines.append(XSS_MARKUP)
    assert next(followed) == XSS_MARKUP
    assert list(client.logs("train", tail=1)) == [XSS_MARKUP]
    wait_until(lambda: {node.bandwidths["rack"] for node in client.topology().nodes} == {2e9})


def test_manifest_encodings_give_same_preview(client, logs):
    text = yaml.safe_dump(build_manifest())
    encodings = [
        json.dumps(build_manifest()),
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        "---\n# A comment.\nkind: ConfigMap\n---\n"
        + text.replace("name: train", "name: &n train", 1).replace("name: train", "name: *n"),
    ]
    wait_until(lambda: sum(node.free["cpu"] for node in client.topology().nodes) == 32)
    expected = client.preview(text).plan
    assert len(expected.workers) == 4
    assert [client.preview(encoding).plan for encoding in encodings] == [expected] * 3
    assert get_names(client.jobs()) == []


def test_invalid_manifest_is_rejected_with_cause(client):
    other_namespace_manifest = build_manifest() | {"metadata": {"name": "train", "namespace": "kube-system"}}
    for send in (client.create, client.preview):
        assert "spec.wokers" in capture_api_error(send, build_manifest(wokers=2)).message
        assert "kube-system" in capture_api_error(send, other_namespace_manifest).message
        assert capture_api_error(send, b"\xff\x00{").code == 422


def test_oversized_bodies_and_alias_bombs_are_rejected(api, create_user, namespace):
    http, path = create_user(ALL_PERMISSIONS).create_http_client(api), f"/namespaces/{namespace}/trainingjobs"
    bomb = "l0: &l0 [x]\n" + "".join(f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 30))
    assert "aliases" in http.post(path, content=bomb).json()["message"]
    assert http.post(path, content="[" * 100_000).status_code == 422
    assert http.post(path, content=b"#" * 2**21).json()["code"] == 413
    assert http.post(path, content=(b"#" * 2**16 for _ in range(32))).json()["code"] == 413


def test_corrupt_plan_raises_api_error(client, control_plane, namespace):
    job = client.create(build_manifest(suspend=True))
    empty = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": get_plan_config_map_name(job)}}
    assert client.plan("train") is None
    control_plane.create(empty, namespace)
    assert "no readable" in capture_api_error(client.plan, "train").message


def test_routing_errors_return_problem_body(api):
    for response in (httpx.get(f"{api}/api/v1/nothing"), httpx.put(f"{api}/api/v1/topology")):
        assert response.json().keys() == {"code", "reason", "message"}
        assert response.json()["code"] == response.status_code
