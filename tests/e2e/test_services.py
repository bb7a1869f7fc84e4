"""The operator and the API as the chart runs them, with the permissions that it grants."""

import base64
import json
import sys

import httpx
import pytest
from playwright.sync_api import expect

from tests.cluster import Daemon, find_free_port, wait_until
from tests.cluster.tools import KUBERNETES_BUNDLE, run_command
from tests.cluster.training import (
    RELEASE_NAMESPACE,
    build_pod_template,
    build_training_job,
    run_pod,
)
from tests.e2e.workloads import SHORT_RUN_ARGS
from tests.integration.server.browser import count_painted_pixels, locate_card, sign_in
from tests.integration.server.harness import open_browser

pytestmark = pytest.mark.slow


@pytest.fixture
def api_url(cluster, tmp_path):
    port = find_free_port()
    arguments = [
        "port-forward",
        "-n",
        RELEASE_NAMESPACE,
        "service/rackline-api",
        f"{port}:8080",
        "--address=127.0.0.1",
    ]
    with Daemon(
        [KUBERNETES_BUNDLE.get_program("kubectl"), *arguments], tmp_path / "forward.log", cluster.env
    ) as daemon:
        daemon.wait_until(lambda: "Forwarding" in daemon.read_log_tail())
        yield f"http://127.0.0.1:{port}"


def assert_job_page_shows_loss_and_log(chromium, url, token):
    with open_browser(chromium) as browser:
        page = browser.new_page()
        page.set_default_timeout(60_000)
        sign_in(page, url, token)
        expect(locate_card(page, "Log")).to_contain_text("final validation loss", timeout=60_000)
        loss_card = locate_card(page, "Loss")
        expect(loss_card).to_contain_text("at step 30", timeout=60_000)
        wait_until(lambda: count_painted_pixels(loss_card) > 100, "the loss curve to be drawn")


def test_job_submitted_through_port_forward_streams_logs_to_cli(cluster, namespace, api_url, chromium):
    editor = [f"--serviceaccount={namespace}:editor", "--clusterrole=edit"]
    cluster.kubectl("create", "rolebinding", "editor", "-n", namespace, *editor)
    token = cluster.create_token("editor", namespace)
    headers = {"Authorization": f"Bearer {token}"}
    jobs_path = f"/api/v1/namespaces/{namespace}/trainingjobs"
    manifest = build_training_job(build_pod_template(cluster, ["python", *SHORT_RUN_ARGS]), workers=2)

    with httpx.Client(base_url=api_url, headers=headers, timeout=60, trust_env=False) as api:
        assert "<title>Rackline" in api.get("/").text
        assert api.get("/api/v1/namespaces/default/trainingjobs").status_code == 403
        assert api.post(jobs_path, content=json.dumps(manifest)).status_code == 201

        options = [
            "-n",
            namespace,
            "--kubeconfig",
            cluster.create_service_account_kubeconfig("editor", namespace),
        ]
        logs_result = run_command(
            sys.executable, "-m", "rackline.cli", "logs", "job", "--follow", *options, timeout=240
        )
        assert "final validation loss" in logs_result.stdout

        wait_until(lambda: api.get(f"{jobs_path}/job").json()["status"]["phase"] == "Succeeded", "the job")
        assert api.get(f"{jobs_path}/job/logs").text == logs_result.stdout
        wait_until(lambda: api.get(f"{jobs_path}/job/history").json()["samples"], "the job's history")
        assert len(api.get(f"{jobs_path}/job/plan").json()["plan"]["workers"]) == 2
        assert_job_page_shows_loss_and_log(chromium, f"{api_url}/#/jobs/{namespace}/job", token)
        assert api.delete(f"{jobs_path}/job").status_code == 204
    wait_until(lambda: not cluster.list("Pod", namespace), "the job's pods to be collected")


IN_CLUSTER_CLIENT = """
import json, ssl, sys, httpx
ca_certificate, token, *urls = sys.argv[1:]
context = ssl.create_default_context(cadata=ca_certificate)
headers = {"Authorization": f"Bearer {token}", "X-Forwarded-For": "127.0.0.1"}
with httpx.Client(verify=context, headers=headers, timeout=60) as client:
    responses = [
        client.get(url, extensions={"sni_hostname": "rackline-api.rackline.svc"}).status_code for url in urls
    ]
print(json.dumps(dict(zip(urls, responses))))
"""


def test_api_accepts_token_from_pod_network_only_over_tls(cluster, namespace):
    secret = cluster.get("Secret", "rackline-api-generated-tls", RELEASE_NAMESPACE)
    ca_certificate = base64.b64decode(secret["data"]["ca.crt"]).decode()
    api_pods = cluster.list("Pod", RELEASE_NAMESPACE, "app.kubernetes.io/component=api")
    assert len(api_pods) == 2
    expected_statuses = {}
    for host in ("rackline-api.rackline.svc", *(pod["status"]["podIP"] for pod in api_pods)):
        expected_statuses |= {
            f"https://{host}:8443/api/v1/identity": 200,
            f"http://{host}:8080/api/v1/identity": 403,
            f"http://{host}:8080/": 403,
            f"http://{host}:8080/metrics": 200,
        }
    token = cluster.create_token("caller", namespace)
    log = run_pod(cluster, ["python", "-c", IN_CLUSTER_CLIENT, ca_certificate, token, *expected_statuses])
    assert log.startswith("{"), log
    assert json.loads(log) == expected_statuses
