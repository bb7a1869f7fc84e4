"""The commands, as a certificate user with permissions in one namespace and no Rackline server."""

import json
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from rackline.cli.main import app
from rackline.kube.client import Resource
from tests.cluster import find_free_port, wait_until
from tests.integration.server.harness import RACKLINE_COMMAND, TENANT_PERMISSIONS, build_manifest


@pytest.fixture
def kubeconfig(create_user, namespace):
    """Its current context is in the test's namespace, and the context `elsewhere` is not."""
    path = create_user(TENANT_PERMISSIONS, certificate=True).kubeconfig
    config = yaml.safe_load(path.read_text())
    context = config["contexts"][0]["context"]
    config["contexts"].append({"name": "elsewhere", "context": dict(context)})
    context["namespace"] = namespace
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture
def run_cli(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))

    def run_command(line, code=0, input=None):
        result = CliRunner().invoke(app, line.split(), input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run_command


def test_submit_list_suspend_resume_and_delete_update_jobs(run_cli, tmp_path):
    file = tmp_path / "jobs.yaml"
    file.write_text(
        yaml.safe_dump_all(
            [build_manifest("a", labels={"team": "nlp"}), {"kind": "Secret"}, build_manifest("b")]
        )
    )
    assert "dry run" in run_cli(f"submit -f {file} --dry-run").stdout
    assert "No jobs found" in run_cli("list").stderr
    submitted = run_cli(f"submit -f {file}")
    assert submitted.stdout == "trainingjob.rackline.dev/a created\ntrainingjob.rackline.dev/b created\n"
    assert "skipped Secret" in submitted.stderr
    piped = run_cli("submit -f - -o json", input=json.dumps(build_manifest("c")))
    assert json.loads(piped.stdout)["metadata"]["uid"]
    assert [line.split()[0] for line in run_cli("list").stdout.splitlines()] == ["NAME", "a", "b", "c"]
    assert run_cli("list -l team=nlp -o name").stdout == "trainingjob.rackline.dev/a\n"
    run_cli("suspend a trainingjob.rackline.dev/b")
    run_cli("resume b")
    listed = yaml.safe_load(run_cli("list -o yaml").stdout)["items"]
    assert [job["spec"]["suspend"] for job in listed] == [True, False, False]
    run_cli(f"delete -f {file}")
    partial_result = run_cli("delete a c", code=1)
    assert ('"a" not found' in partial_result.stderr, partial_result.stdout) == (
        True,
        "trainingjob.rackline.dev/c deleted\n",
    )
    assert json.loads(run_cli("list -o json").stdout)["items"] == []


def test_job_exported_by_kubectl_can_be_resubmitted(run_cli, control_plane, namespace):
    run_cli("submit -f -", input=json.dumps(build_manifest("a")))
    saved = control_plane.kubectl("get", "tj/a", "-n", namespace, "-o=yaml", "--show-managed-fields").stdout
    run_cli("delete a")
    assert "a created" in run_cli("submit -f -", input=saved).stdout


def test_dry_run_validates_pod_template(run_cli, control_plane, namespace):
    invalid_resources = build_manifest(
        container={"resources": {"requests": {"cpu": "2"}, "limits": {"cpu": "1"}}}
    )
    jobs = yaml.safe_dump_all(
        [invalid_resources, build_manifest("b", pod={"priorityClassName": "misspelt"}), build_manifest("c")]
    )
    line = f"submit -f - --dry-run -n {namespace} --kubeconfig {control_plane.kubeconfig}"
    result = run_cli(line, code=1, input=jobs)
    assert "less than or equal to cpu limit" in result.stderr and "misspelt" in result.stderr
    assert result.stdout == "trainingjob.rackline.dev/c created (dry run)\n"


def test_user_errors_print_one_message(run_cli, kubeconfig):
    both = yaml.safe_dump_all([build_manifest("good"), build_manifest("bad", wokers=1)])
    elsewhere = json.dumps(build_manifest() | {"metadata": {"name": "train", "namespace": "other"}})
    for line, text, expected in [
        ("list -A", None, "forbidden"),
        ("list --context elsewhere", None, 'namespace "default"'),
        ("list --context absent", None, "kubeconfig"),
        (f"serve --port {find_free_port()} --tls-cert {kubeconfig}", None, "PEM certificate"),
        ("describe absent", None, "not found"),
        ("submit -f absent.yaml", None, "absent.yaml"),
        ("submit -f -", both, "spec.wokers"),
        ("submit -f - -n default", elsewhere, "metadata.namespace is other"),
    ]:
        message = run_cli(line, code=1, input=text).stderr
        assert expected in message
        assert message.count("\n") == 1
    assert run_cli("list -o name").stdout == ""


def test_missing_crd_is_reported(run_cli, control_plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(control_plane.kubeconfig))
    monkeypatch.setattr(
        "rackline.cli.job_actions.JOB_RESOURCE", Resource("absent.example/v1", "trainingjobs")
    )
    assert "no TrainingJob CRD" in run_cli("list", code=1).stderr


def test_describe_and_logs_show_running_job(run_cli, create_user, namespace, training, logs):
    training.advance_to_step(12)
    wait_until(lambda: "Normal" in run_cli("describe train").stdout, "an event")
    described = run_cli("describe train").stdout
    third_pod_name = training.list_pods()[2]["metadata"]["name"]
    for expected in ("Running", "120ms", training.plan.strategy, training.plan.reasons[0], third_pod_name):
        assert expected in described
    assert "120ms" in run_cli("list -o wide").stdout
    assert run_cli("logs train -i 2").stdout == f"log of {namespace}/{third_pod_name}/train\n"
    assert "no pod for worker 9" in run_cli("logs train -i 9 -f", code=1).stderr
    limited = create_user(["get trainingjobs"]).kubeconfig
    assert "pods is forbidden" in run_cli(f"describe train -n {namespace} --kubeconfig {limited}").stdout


def test_logs_follow_waits_for_pod_to_start(kubeconfig, control_plane, operator, namespace, nodes, logs):
    control_plane.create(build_manifest(), namespace)
    command = [*RACKLINE_COMMAND, "logs", "train", "-f", f"--kubeconfig={kubeconfig}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        assert "train is" in follower.stderr.readline()
        with nodes.run_kubelet_loop():
            assert follower.stdout.readline().startswith("log of")
        logs.lines.append("the end")
        logs.ended.set()
        assert follower.stdout.read() == "the end\n"
    assert follower.returncode == 0


def test_list_imports_no_planner_or_other_http_client(create_user, namespace):
    arguments = ["list", "-n", namespace, f"--kubeconfig={create_user(TENANT_PERMISSIONS).kubeconfig}"]
    script = "import sys; from rackline.cli.main import app; app(standalone_mode=False); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert "No jobs found" in result.stderr
    assert "aiohttp" in result.stdout.split()
    assert not {"rackline.planner.inventory", "httpx", "requests"} & set(result.stdout.split())


def test_help_imports_no_heavy_library():
    script = "import sys, rackline.cli.main; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "typer" in imported
    assert not {"pydantic", "fastapi", "aiohttp", "kubernetes", "torch", "yaml", "asyncio"} & set(imported)
