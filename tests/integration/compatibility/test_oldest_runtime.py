"""The code that is injected into users' images runs on Python 3.10 with torch 2.4."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.cluster.images import REPOSITORY
from tests.cluster.tools import run_command
from tests.integration.compatibility.environment import ensure_oldest_environment

pytestmark = pytest.mark.slow

WORKLOADS_DIRECTORY = REPOSITORY / "workloads"
IMPORT_SCRIPT = "import importlib, sys\nfor name in sys.argv[1:]: importlib.import_module(name); print(name)"
# A local run starts each pod's launcher with sys.executable. In a real pod that is the image's Python.
CLI_SCRIPT = """
import sys
from importlib.metadata import entry_points
main = entry_points(group="console_scripts")["rackline"].load()
sys.executable = sys.argv.pop(1)
main()
"""


@pytest.fixture(scope="module")
def oldest_python():
    return ensure_oldest_environment()


def test_every_injected_module_imports(oldest_python, tmp_path):
    module_names = [
        ".".join(path.relative_to(WORKLOADS_DIRECTORY).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted((WORKLOADS_DIRECTORY / "rackline").rglob("*.py"))
    ]
    assert "rackline.worker" in module_names
    env = {**os.environ, "PYTHONPATH": str(WORKLOADS_DIRECTORY)}
    result = run_command(oldest_python, "-c", IMPORT_SCRIPT, *module_names, env=env, cwd=tmp_path)
    assert result.stdout.split() == module_names


def test_launcher_trains_ddp_job_on_compressed_hierarchical_route(oldest_python, tmp_path):
    job = yaml.safe_load((WORKLOADS_DIRECTORY / "examples" / "char-lm.yaml").read_text())
    job["spec"] |= {"maxRestarts": 0, "sync": {"strategy": "hierarchical", "codec": "int8"}}
    command = [str(oldest_python), str(Path(__file__).with_name("train_mlp.py"))]
    job["spec"]["template"]["spec"]["containers"][0]["command"] = command
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))

    arguments = [
        "run",
        "job.yaml",
        "--nodes",
        WORKLOADS_DIRECTORY / "examples" / "nodes.yaml",
        "--no-dashboard",
    ]
    output = run_command(sys.executable, "-c", CLI_SCRIPT, oldest_python, *arguments, cwd=tmp_path).stdout

    assert "Succeeded" in output
    assert "hierarchical" in output
    results = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(4)]
    assert len({result["parameter_sum"] for result in results}) == 1
    for result in results:
        assert result["python"] == [3, 10]
        assert result["torch"].startswith("2.4.")
        assert result["launcher_executable"] == str(oldest_python.resolve())
        assert result["losses"][-1] < 0.5 * result["losses"][0]
        # Float rounding alone gives about 1e-7, so the lower bound shows that gradients were quantized.
        assert 1e-4 < result["gradient_error"] < 0.05
