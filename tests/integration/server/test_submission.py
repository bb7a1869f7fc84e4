"""Submitting without a manifest, with code, and following a job, through the CLI and the Python client."""

import base64
import io
import json
import os
import random
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from rackline.cli.main import app
from rackline.client import ApiError, Client
from tests.cluster import wait_until
from tests.integration.server.harness import RACKLINE_COMMAND, TENANT_PERMISSIONS, build_manifest


@pytest.fixture
def code_directory(tmp_path):
    """A directory whose archive needs three ConfigMaps."""
    directory = tmp_path / "code"
    directory.mkdir()
    (directory / "train.py").write_text("print('trained')\n")
    (directory / "vocabulary.bin").write_bytes(random.Random(0).randbytes(2_500_000))
    (directory / ".env").write_text("PASSWORD=x\n")
    return directory


def invoke_cli(user, command, *arguments):
    options = ["-n", user.namespace, f"--kubeconfig={user.kubeconfig}"]
    return CliRunner().invoke(app, [command, *options, *map(str, arguments)], catch_exceptions=False)


def read_uploaded_files(control_plane, job):
    """Return the files in the ConfigMaps that `job` mounts, after checking that it owns them."""
    [sources] = [
        volume["projected"]["sources"]
        for volume in job["spec"]["template"]["spec"]["volumes"]
        if "projected" in volume
    ]
    parts = []
    for source in sources:
        config_map = control_plane.get("ConfigMap", source["configMap"]["name"], job["metadata"]["namespace"])
        assert config_map["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
        parts.append(base64.b64decode(config_map["binaryData"]["part"]))
    with tarfile.open(fileobj=io.BytesIO(b"".join(parts))) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_cli_and_client_submit_same_job_and_code(api, create_user, control_plane, namespace, code_directory):
    user = create_user(TENANT_PERMISSIONS)
    options = ["--image=train:1", "--workers=2", "--gpus=4", "--set=suspend=true", "-e", "SEED=1", "-ojson"]
    result = invoke_cli(
        user, "submit", *options, "--code", code_directory, "--", "python", "train.py", "--workers=9"
    )
    assert ".env looks like a credential" in result.stderr
    with Client(api, user.token, namespace=namespace) as client, pytest.warns(UserWarning, match=r"\.env"):
        created = client.submit(
            ["python", "train.py", "--workers=9"],
            image="train:1",
            workers=2,
            gpus=4,
            env={"SEED": "1"},
            overrides={"suspend": True},
            code=code_directory,
        )
    for name in (json.loads(result.stdout)["metadata"]["name"], created.name):
        job = control_plane.get("TrainingJob", name, namespace)
        trainer = job["spec"]["template"]["spec"]["containers"][0]
        assert (name[:6], job["spec"]["workers"], job["spec"]["suspend"]) == ("train-", 2, True)
        assert trainer["command"] == ["python", "train.py", "--workers=9"]
        assert trainer["env"] == [{"name": "SEED", "value": "1"}]
        assert trainer["resources"] == {"limits": {"nvidia.com/gpu": 4}}
        assert read_uploaded_files(control_plane, job) == {
            file_name: (code_directory / file_name).read_bytes()
            for file_name in ("train.py", "vocabulary.bin")
        }


def test_failed_code_upload_deletes_job(api, create_user, control_plane, namespace, code_directory):
    user = create_user([permission for permission in TENANT_PERMISSIONS if permission != "create configmaps"])
    options = ["--image=a", "--workers=1", "--set=suspend=true", "--code", code_directory]
    result = invoke_cli(user, "submit", *options, "--", "python", "train.py")
    assert (result.exit_code, "configmaps is forbidden" in result.stderr) == (1, True)
    with Client(api, user.token, namespace=namespace) as client, pytest.raises(ApiError, match="configmaps"):
        client.create(build_manifest(suspend=True), code=code_directory, include=[".env"])
    assert control_plane.list("TrainingJob", namespace) == []


@pytest.mark.parametrize(("final_exit_code", "expected_phase"), [(0, "Succeeded"), (3, "Failed")])
def test_follow_streams_each_attempt_once_and_reports_result(
    api,
    operator,
    create_user,
    control_plane,
    namespace,
    nodes,
    logs,
    tmp_path,
    final_exit_code,
    expected_phase,
):
    user, manifest_path, output_path = (
        create_user(TENANT_PERMISSIONS),
        tmp_path / "job.json",
        tmp_path / "output",
    )
    manifest_path.write_text(json.dumps(build_manifest()))
    logs.lines.append("step 1")
    logs.ended.set()  # Every stream is cut short, so the followers reconnect on each poll.
    command = [*RACKLINE_COMMAND, "submit", manifest_path, "--workers=1", "--set=maxRestarts=1", "--follow"]
    command += ["-n", namespace, f"--kubeconfig={user.kubeconfig}"]
    expected_lines, client_lines = [], []
    with (
        output_path.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as process,
        Client(api, user.token, namespace=namespace) as client,
        nodes.run_kubelet_loop(),
        ThreadPoolExecutor() as executor,
    ):
        try:
            wait_until(lambda: control_plane.get("TrainingJob", "train", namespace))
            with pytest.raises(TimeoutError, match="train is still"):
                client.wait("train", timeout=0.1)
            follower = executor.submit(
                lambda: [client_lines.append(line) for line in client.follow_logs("train")]
            )
            for attempt, exit_code in enumerate((1, final_exit_code)):
                selector = f"rackline.dev/attempt={attempt}"
                [pod] = wait_until(lambda selector=selector: control_plane.list("Pod", namespace, selector))
                expected_lines.extend([f"log of {namespace}/{pod['metadata']['name']}/train", "step 1"])
                wait_until(lambda: client_lines == expected_lines == output_path.read_text().splitlines()[1:])
                nodes.terminate_pod(pod, exit_code)
            assert client.wait("train", timeout=120).status.phase == expected_phase
            follower.result(120)
            status_lines = process.communicate(timeout=120)[1].splitlines()
        finally:
            process.kill()
            control_plane.delete("TrainingJob", "train", namespace)
    assert client_lines == expected_lines == output_path.read_text().splitlines()[1:]
    assert process.returncode == (1 if final_exit_code else 0)
    assert status_lines[-1].startswith(f"train is {expected_phase}.")
    assert ("| step 1" in status_lines) == (expected_phase == "Failed")


def test_wait_prints_log_of_container_that_exits_while_pod_is_pending(
    operator, create_user, control_plane, namespace, logs
):
    logs.ended.set()
    control_plane.create(build_manifest(workers=1), namespace)
    [pod] = wait_until(
        lambda: [pod for pod in control_plane.list("Pod", namespace) if "nodeName" in pod["spec"]]
    )
    container = {"name": "train", "image": "train:1", "imageID": "", "ready": False, "restartCount": 0}
    status = {
        "containerStatuses": [container | {"state": {"terminated": {"exitCode": 0, "containerID": "a://1"}}}]
    }
    control_plane.patch("Pod", pod["metadata"]["name"], {"status": status}, namespace, "status")
    wait_until(lambda: control_plane.get("TrainingJob", "train", namespace)["status"]["phase"] == "Succeeded")
    result = invoke_cli(create_user(TENANT_PERMISSIONS), "wait", "train")
    assert (result.exit_code, result.stdout) == (0, f"log of {namespace}/{pod['metadata']['name']}/train\n")


def test_last_failure_log_is_read_from_retained_pod(api, create_user, namespace, nodes, training, logs):
    user = create_user(TENANT_PERMISSIONS)
    assert "No pod of train has failed" in invoke_cli(user, "logs", "train", "--last-failure").stderr
    logs.lines += [f"line {index}" for index in range(100)]
    failed_pod = training.list_pods()[3]
    with nodes.run_kubelet_loop(), Client(api, user.token, namespace=namespace) as client:
        nodes.terminate_pod(failed_pod, 1)
        wait_until(lambda: (status := client.get("train").status).restarts and status.phase == "Running")
        expected = "".join(
            f"{line}\n"
            for line in [f"log of {namespace}/{failed_pod['metadata']['name']}/train", *logs.lines]
        )
        assert client.get_failure_log("train") == expected
        assert invoke_cli(user, "logs", "train", "--last-failure").stdout == expected
        assert "| line 99" in invoke_cli(user, "describe", "train").stdout


def test_shell_completion_lists_job_names(create_user, control_plane, namespace):
    user = create_user(TENANT_PERMISSIONS)
    for name in ("bert", "vit"):
        control_plane.create(build_manifest(name, suspend=True), namespace)
    line = f"rackline describe -n {namespace} --kubeconfig {user.kubeconfig} b"
    env = os.environ | {"_RACKLINE_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": "6"}
    assert subprocess.run(RACKLINE_COMMAND, env=env, capture_output=True, text=True).stdout.split() == [
        "bert"
    ]
