"""From a directory to a finished job on real kubelets, with one command."""

import random
import subprocess
import sys

import pytest

from tests.cluster import images, wait_until

pytestmark = pytest.mark.slow

TRAINING_SCRIPT = """
import os, pathlib, sys
from helpers.messages import GREETING

is_first_attempt = not pathlib.Path("/shared/failed").exists()
files = sorted(str(path) for path in pathlib.Path().rglob("*") if path.is_file() and path.suffix != ".pyc")
print(GREETING, is_first_attempt, os.environ["WORLD_SIZE"], sys.argv[1], *files, flush=True)
if is_first_attempt:
    pathlib.Path("/shared/failed").touch()
    sys.exit("first attempt fails")
"""


def test_submit_with_code_follows_job_across_restart(cluster, namespace, tmp_path):
    code_directory, shared_directory = tmp_path / "code", tmp_path / "shared"
    (code_directory / "helpers").mkdir(parents=True)
    shared_directory.mkdir()
    shared_directory.chmod(0o777)
    files = {"train.py": TRAINING_SCRIPT, "helpers/messages.py": "GREETING = 'hello'", ".gitignore": "*.pt"}
    for name, content in (files | {"model.pt": "", ".env": ""}).items():
        (code_directory / name).write_text(content)
    (code_directory / "table.bin").write_bytes(random.Random(0).randbytes(1_500_000))
    editor = [f"--serviceaccount={namespace}:editor", "--clusterrole=edit"]
    cluster.kubectl("create", "rolebinding", "editor", "-n", namespace, *editor)
    command = [sys.executable, "-m", "rackline.cli"]
    options = [
        "-n",
        namespace,
        "--kubeconfig",
        cluster.create_service_account_kubeconfig("editor", namespace),
    ]
    job_options = [
        *("--name=job", f"--image={images.TRAINING_IMAGE}", "--workers=1", f"--code={code_directory}"),
        f"--set=template.spec.volumes=[{{name: shared, hostPath: {{path: {shared_directory}}}}}]",
        "--set=template.spec.containers[0].volumeMounts=[{name: shared, mountPath: /shared}]",
    ]

    def run_command(*arguments):
        result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    result = run_command("submit", *options, *job_options, "--follow", "--", "python", "train.py", "$$")
    assert [line for line in result.stdout.splitlines() if line.startswith("hello")] == [
        f"hello {is_first_attempt} 1 $$ .gitignore helpers/messages.py table.bin train.py"
        for is_first_attempt in (True, False)
    ], result.stdout + result.stderr
    assert result.stderr.splitlines()[-1].startswith("job is Succeeded.")
    assert "first attempt fails" in run_command("logs", "job", "--last-failure", *options).stdout
    run_command("delete", "job", *options)
    wait_until(
        lambda: not any("binaryData" in config_map for config_map in cluster.list("ConfigMap", namespace)),
        "the job's code to be garbage collected",
    )
