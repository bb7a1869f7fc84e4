"""Installed outside the checkout, the package runs the demo job and serves the dashboard."""

import os
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest
import yaml

from tests.cluster import Daemon, find_free_port
from tests.cluster.images import HOST_SITE_PACKAGES, REPOSITORY
from tests.cluster.tools import run_command
from tests.cluster.training import EXAMPLES_DIRECTORY
from tests.e2e.workloads import TINY_MODEL_ARGS

pytestmark = pytest.mark.slow

PIP_COMMAND = (sys.executable, "-m", "pip", "--quiet")


def build_wheel(output_directory):
    run_command(*PIP_COMMAND, "wheel", "--no-deps", "--wheel-dir", output_directory, REPOSITORY)
    return next(output_directory.glob("*.whl"))


def get_git_url(output_directory):
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("get_source", [build_wheel, get_git_url])
def test_installed_package_runs_demo_and_serves_dashboard(get_source, tmp_path, monkeypatch):
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    run_command(
        *PIP_COMMAND, "--python", prefix / "bin" / "python", "install", "--no-deps", get_source(tmp_path)
    )
    # The dependencies are this environment's. Its .pth files, which name the checkout, are not read.
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    (site_packages / "dependencies.pth").write_text(str(HOST_SITE_PACKAGES))

    monkeypatch.chdir(tmp_path)
    env = {**os.environ, "PATH": f"{prefix / 'bin'}:{os.defpath}", "PYTHONPATH": ""}
    package_roots = run_command("python", "-c", "import rackline; print(*rackline.__path__)", env=env).stdout
    assert package_roots.strip() == str(site_packages / "rackline")

    examples = shutil.copytree(EXAMPLES_DIRECTORY, tmp_path / "workloads" / "examples")
    job = yaml.safe_load((examples / "char-lm.yaml").read_text())
    job["spec"]["template"]["spec"]["containers"][0]["args"] = [*TINY_MODEL_ARGS, "--steps=20"]
    job["spec"]["workers"] = 2
    Path("job.yaml").write_text(yaml.safe_dump(job))
    port = find_free_port()
    command = ["rackline", "run", "job.yaml", "--nodes", examples / "nodes.yaml", "--port", port]
    with (
        Daemon(command, tmp_path / "run.log", env) as demo,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as dashboard,
    ):
        demo.wait_until(lambda: "Dashboard:" in demo.read_log_tail(100_000))
        assert "<title>Rackline" in dashboard.get("/").text
        assert "char-lm" in dashboard.get("/api/v1/trainingjobs").text
        assets = re.findall(r'"(?:\./)?(static/[^"]+)"', dashboard.get("/").text)
        assert {dashboard.get(f"/{asset}").status_code for asset in assets} == {200}
        assert demo.process.wait(240) == 0, demo.read_log_tail()
    assert "final validation loss" in demo.read_log_tail()
    assert "Succeeded" in demo.read_log_tail()
