"""Real launchers in two pods either form the planned world, or fail with the cause and the fix."""

import shutil
import sys
from pathlib import Path

import pytest

from rackline.plan import RouteRequest
from tests.cluster import find_free_port
from tests.plans import build_routed_plan
from tests.unit.worker.pods import TORCH_ENV

pytestmark = pytest.mark.slow

OPTIMIZER_STEP = (
    "import torch; torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step(); print('done')"
)
TORCHRUN_DRIVER = """from torch.distributed.run import main
main(['--nnodes=1', '--rdzv-backend=c10d', '--rdzv-endpoint=localhost:0', 'train_ddp.py'])"""


@pytest.fixture(autouse=True)
def copy_scripts(tmp_path):
    shutil.copytree(Path(__file__).parent / "scripts", tmp_path, dirs_exist_ok=True)
    (tmp_path / "Makefile").write_text("train:\n\t@echo setup\n\t@torchrun --standalone train_ddp.py\n")


def start_job(pods, command, processes=1, workers=2, **plan_fields):
    plan = build_routed_plan(
        (1,) * workers, request=RouteRequest(codec="int8"), processes_per_worker=processes, **plan_fields
    )
    return [
        pods.start_pod(
            command,
            index,
            plan=plan,
            env=TORCH_ENV | {"HOME": str(pods.directory), "LOCAL_PORT": str(find_free_port())},
        )
        for index in range(workers)
    ]


def parse_results(lines):
    """Return the rank, world size and checksum that each process printed."""
    rows = [line.split()[1:] for line in lines if line.startswith("result ")]
    return sorted((int(rank), int(world_size), checksum) for rank, world_size, checksum in rows)


def assert_one_attached_world(gang, ranks_per_pod):
    outputs = [pod.wait_for_lines() for pod in gang]
    checksum = parse_results(outputs[0])[0][2]
    for node_rank, (pod, lines) in enumerate(zip(gang, outputs, strict=True)):
        ranks = range(node_rank * ranks_per_pod, (node_rank + 1) * ranks_per_pod)
        assert parse_results(lines) == [(rank, len(gang) * ranks_per_pod, checksum) for rank in ranks]
        progress = pod.read_final_progress()
        assert progress.attached, progress.reason
        assert "int8" in progress.route.codecs
    return outputs


def wait_for_world_error(pod):
    output, _ = pod.communicate(timeout=240)
    progress = pod.read_final_progress()
    assert (pod.returncode, output) == (1, "")
    assert (progress.attached, progress.route) == (None, None)
    assert "spec.independentWorkers" in progress.world_error
    return progress.world_error


@pytest.mark.parametrize(
    ("command", "processes", "ranks_per_pod"),
    [
        pytest.param(["deepspeed", "train_ddp.py"], 1, 1, id="deepspeed-1"),
        pytest.param(["deepspeed", "train_ddp.py"], 2, 2, id="deepspeed-2"),
        pytest.param(["accelerate", "launch", "train_accelerate.py"], 1, 1, id="accelerate-1"),
        pytest.param(["accelerate", "launch", "train_accelerate.py"], 2, 2, id="accelerate-2"),
        pytest.param(["python", "train_spawn.py", "multi-node"], 1, 2, id="spawn-1"),
        pytest.param(["python", "train_spawn.py", "multi-node"], 2, 2, id="spawn-2"),
        pytest.param(["python", "-c", TORCHRUN_DRIVER], 2, 2, id="driver-2"),
        pytest.param(["python", "train_lightning.py"], 2, 2, id="lightning-2"),
    ],
)
def test_launcher_forms_planned_world_and_attaches(pods, command, processes, ranks_per_pod):
    if not shutil.which(command[0], path=TORCH_ENV["PATH"]):
        pytest.skip(f"{command[0]} is not installed; install Rackline's dev extra")
    assert_one_attached_world(start_job(pods, command, processes), ranks_per_pod)


def test_makefile_with_standalone_torchrun_runs_once_and_forms_planned_world(pods):
    if not shutil.which("make"):
        pytest.skip("make is not installed; install it with the system's package manager")
    outputs = assert_one_attached_world(start_job(pods, ["make", "train"], processes=2), 2)
    assert [lines.count("setup") for lines in outputs] == [1, 1]


def test_command_misclassified_as_launcher_is_relaunched_per_rank(pods):
    script = (
        "import torch.distributed as d; d.init_process_group('gloo'); print(d.get_world_size()); d.barrier()"
    )
    (pod,) = start_job(pods, ["sh", "-c", f': torchrun; python -c "{script}"'], processes=2, workers=1)
    assert "".join(pod.wait_for_lines()) == "22"


def test_single_node_spawn_in_two_pods_is_world_error(pods):
    for pod in start_job(pods, ["python", "train_spawn.py", "single-node", "spawn"]):
        assert "rank=NODE_RANK * nprocs + index" in wait_for_world_error(pod)


def test_single_node_spawn_with_independent_workers_reports_no_route(pods):
    command = ["python", "train_spawn.py", "single-node", "fork"]
    for pod in start_job(pods, command, independent_workers=True):
        assert [result[:2] for result in parse_results(pod.wait_for_lines())] == [(0, 2), (1, 2)]
        progress = pod.read_final_progress()
        assert (progress.attached, progress.route, progress.world_error) == (False, None, "")


def test_optimizer_step_without_process_group_is_world_error(pods):
    for pod in start_job(pods, ["sh", "-c", f'python -c "{OPTIMIZER_STEP}" || echo ignored']):
        assert "optimizer step with no process group" in wait_for_world_error(pod)


def test_standalone_single_node_torchrun_runs_in_each_pod(pods):
    command = ["torchrun", "--standalone", "--nnodes=1", "--no-python", "printenv", "WORLD_SIZE"]
    assert [pod.wait_for_lines() for pod in start_job(pods, command)] == [["1"], ["1"]]


def test_script_runs_unattached_when_adapter_installation_fails(pods):
    script = """import torch
del torch.nn.parallel.DistributedDataParallel
torch.distributed.init_process_group('gloo'); print('done')"""
    (pod,) = start_job(pods, ["python", "-c", script], workers=1)
    assert pod.wait_for_lines() == ["done"]
    progress = pod.read_final_progress()
    assert progress.attached is False
    assert "does not support torch" in progress.reason


def test_torchrun_waits_past_its_shutdown_timeout_when_pod_stops(pods, tmp_path):
    (tmp_path / "save.py").write_text("""import signal, sys, time
def save_checkpoint(*_):
    time.sleep(2); print('saved'); sys.exit(0)
signal.signal(signal.SIGTERM, save_checkpoint)
print('ready'); time.sleep(600)""")
    command = [sys.executable, "-m", "torch.distributed.run", "save.py"]
    pod = pods.start_pod(command, env=TORCH_ENV | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"})
    assert pod.stdout.readline() == "ready\n"
    pod.terminate()
    assert pod.communicate(timeout=120)[0] == "saved\n"


@pytest.mark.parametrize(
    ("decorator", "line"),
    [
        ("", "torchrun fail.py"),
        ("", "set -x; torchrun fail.py 2>&1"),
        ("@record", "torchrun --redirects 3 --log-dir logs fail.py"),
    ],
)
def test_peer_loss_is_detected_in_output_before_torchrun_report(pods, tmp_path, decorator, line):
    (tmp_path / "fail.py").write_text(f"""import os, time
{"from torch.distributed.elastic.multiprocessing.errors import record" if decorator else ""}
{decorator}
def train_model():
    if os.environ['RANK'] == '1':
        raise RuntimeError('Connection reset ' + 'by peer')
    time.sleep(600)
train_model()""")
    pod = pods.start_pod(["sh", "-c", line], env=TORCH_ENV, processes_per_worker=2)
    pod.communicate(timeout=120)
    assert pod.returncode == 1
    assert pod.read_final_progress().peer_lost
    assert "Connection reset" not in pod.read_termination_message()
