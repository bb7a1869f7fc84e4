"""`rackline run`, as a user calls it."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rackline.local import LocalRun
from rackline.planner import Inventory
from rackline.spec.loading import load_job
from tests.cluster import wait_until
from tests.unit.planner.clusters import build_node

REPOSITORY_ROOT = Path(__file__).parents[3]
NODE_FILE = REPOSITORY_ROOT / "workloads/examples/nodes.yaml"
SLEEP_SCRIPT = "import os, time; os.write(1, b'pid %d\\n' % os.getpid()); time.sleep(600)"


def build_manifest(command, workers=2, container=None, **spec):
    main = {"name": "train", "image": "none", "command": command, **(container or {})}
    spec = {"workers": workers, "template": {"spec": {"containers": [main]}}, **spec}
    return {
        "apiVersion": "rackline.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "j"},
        "spec": spec,
    }


@pytest.fixture
def start_run(tmp_path):
    processes = []

    def start_run(job, *options):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        command = [sys.executable, "-m", "rackline.cli", "run", "job.yaml", "--no-dashboard", *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return processes[-1]

    yield start_run
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()


def wait_for_exit(process):
    output = process.communicate(timeout=300)[0]
    return process.returncode, output


def read_pids(process, count):
    pids = []
    while len(pids) < count:
        line = process.stdout.readline()
        assert line
        pids += map(int, re.findall(r"\| pid (\d+)", line))
    return pids


def have_exited(pids):
    return not any(Path(f"/proc/{pid}/exe").exists() for pid in pids)


@pytest.mark.slow
def test_example_trains_across_two_racks_with_runtime_attached(start_run):
    job = yaml.safe_load((REPOSITORY_ROOT / "workloads/examples/char-lm.yaml").read_text())
    script = str(REPOSITORY_ROOT / "workloads/examples/char_lm.py")
    options = ["--width", "64", "--layers", "1", "--context", "16", "--steps", "40"]
    job["spec"]["template"]["spec"]["containers"][0]["command"] = ["python", script, *options]
    code, output = wait_for_exit(start_run(job, "--nodes", NODE_FILE))
    assert code == 0, output
    losses = [float(loss) for loss in re.findall(r"\| step \d+ loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] - 0.5
    assert re.search(r"The ranks average .* by hierarchical, .*\w+ between racks", output)
    assert output.splitlines()[-1] == "Succeeded: 4 workers finished."


def test_baseline_is_timed_first_and_only_relayed_runs_are_labeled_as_emulated(start_run):
    script = """import os, time
from rackline.worker import report
for step in range(1, 4):
    time.sleep(0.2 if os.environ.get('RACKLINE_COMPARE_VARIANT') == 'baseline' else 0.01)
    report(step=step)"""
    job = build_manifest(["python", "-c", script], container={"resources": {"requests": {"memory": "1Gi"}}})
    code, output = wait_for_exit(
        start_run(job, "--nodes", NODE_FILE, "--emulate-links", "--baseline-steps=5")
    )
    assert code == 0, output
    assert output.startswith("Starting the baseline run, of 5 steps.")
    assert "no gloo traffic crossed the emulated links" in output
    assert "Step time on this machine, over loopback" in output
    assert float(re.search(r"Rackline is (\S+)x as fast as plain DDP\.\n$", output)[1]) > 1


def test_args_and_env_references_are_expanded(start_run):
    env = [{"name": "A", "value": "[bold]x"}, {"name": "B", "value": "$(A) y"}]
    env.append({"name": "OUTPUT", "value": "rank-$(RANK)"})
    env.append({"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}})
    code, output = wait_for_exit(
        start_run(build_manifest(["echo"], container={"args": ["$(B)", "$(RANK)", "$(OUTPUT)"], "env": env}))
    )
    assert code == 0
    assert "worker-1 | [bold]x y 1 rank-1" in output
    assert "leaves out valueFrom of KEY" in output


def test_failure_restarts_job_until_max_restarts(start_run):
    script = "import os, sys, time; time.sleep(600) if os.environ['RANK'] == '0' else sys.exit(3)"
    code, output = wait_for_exit(start_run(build_manifest(["python", "-c", script], maxRestarts=1)))
    assert code == 1
    assert "Restart 1 of 1" in output
    assert re.match(r"Failed: Pod \S+worker-1-0 on \S+ exited with code 3", output.splitlines()[-1])


def test_stall_message_reports_stopped_rank(start_run):
    script = """import os, signal, time
from rackline.worker import report
for step in range(6000):
    report(step=step); time.sleep(0.1)
    if step == 5 and os.environ['RANK'] == '1':
        os.kill(os.getpid(), signal.SIGSTOP)"""
    job = build_manifest(["python", "-c", script], maxRestarts=0, stallTimeoutSeconds=4)
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 1
    code, output = wait_for_exit(start_run(job))
    assert code == 1
    assert "rank 1 has been frozen" in output


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_terminates_all_worker_processes(start_run, signal_number):
    process = start_run(build_manifest(["sh", "-c", 'setsid python -c "$0"; true', SLEEP_SCRIPT]))
    pids = read_pids(process, 2)
    process.send_signal(signal_number)
    assert process.wait(60) in (128 + signal_number, -signal_number)
    wait_until(lambda: have_exited(pids))


def test_second_sigint_kills_workers_that_ignore_sigterm(start_run):
    job = build_manifest(
        ["python", "-c", f"import signal; signal.signal(15, signal.SIG_IGN); {SLEEP_SCRIPT}"]
    )
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 600
    process = start_run(job)
    pids = read_pids(process, 2)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline()
    assert not have_exited(pids)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    wait_until(lambda: have_exited(pids))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (build_manifest(None), "give the container a command"),
        (build_manifest(["true"], processesPerWorker=200), "at most 256 processes"),
        (build_manifest(["true"], 9, {"resources": {"requests": {"cpu": "4"}}}), "cannot be placed"),
    ],
)
def test_unsupported_job_prints_one_error_line(start_run, job, message):
    code, output = wait_for_exit(start_run(job, "--nodes", NODE_FILE))
    assert (code, len(output.splitlines())) == (1, 1)
    assert message in output


async def test_suspend_stops_processes_and_resume_restarts_them():
    pids = []
    job = load_job(build_manifest([sys.executable, "-c", SLEEP_SCRIPT]), "job")
    run = LocalRun(
        job, Inventory.create_local(), lambda _, line: pids.extend(map(int, re.findall(r"^pid (\d+)", line)))
    )
    running = asyncio.create_task(run.run())

    async def wait_for(condition):
        async with asyncio.timeout(60):
            while not condition():
                await run.changed.wait()

    try:
        await wait_for(lambda: len(pids) == 2)
        run.suspend()
        await wait_for(lambda: run.job.status.phase == "Suspended" and not run.list_pods())
        assert have_exited(pids)
        run.resume()
        await wait_for(lambda: len(pids) == 4)
        os.kill(pids[-1], signal.SIGKILL)
        await wait_for(lambda: len(pids) == 6)
        assert (run.job.status.restarts, run.job.status.last_failure.exit_code) == (1, 137)
        failed_pod_log = [line async for line in run.read_log(run.job.status.last_failure.pod, follow=False)]
        assert failed_pod_log[:2] == [
            f"pid {pids[3]}",
            "rackline: restarting in place: generation 2, world size 2",
        ]
    finally:
        run.delete()
        await running
    assert have_exited(pids)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_framework_script_trains_unchanged_with_compression(start_run, script):
    job = build_manifest(["python", str(Path(__file__).parent / "scripts" / script)], sync={"codec": "int8"})
    code, output = wait_for_exit(start_run(job))
    assert code == 0, output
    assert re.search(r"The ranks average .* int8", output), output
    (first, last, weights), (*_, other_weights) = re.findall(r"\| result (\S+) (\S+) (\S+)", output)
    assert float(last) < float(first) / 2
    assert weights == other_weights


def write_node_file(path, get_labels):
    nodes = [build_node(f"n{index}", "r", 0, nic="100M", labels=get_labels(index)) for index in range(4)]
    path.write_text(yaml.safe_dump({"kind": "List", "items": nodes}))
    return path


def get_fabric_labels(index):
    labels = {
        "fabric": "bcube",
        "fabric-coordinate": f"{index // 2}.{index % 2}",
        "fabric-interfaces": "eth8_eth9",
    }
    return {f"rackline.dev/{key}": value for key, value in labels.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sync", "get_labels", "expected_output"),
    [
        ({"strategy": "parameter-server", "servers": 1}, lambda _: {}, "by parameter-server"),
        ({"strategy": "decentralized"}, lambda _: {}, "by decentralized"),
        ({"offload": "switch"}, lambda _: {"rackline.dev/aggregator-memory": "16Mi"}, "by .* switch offload"),
        ({"offload": "nic"}, lambda _: {"rackline.dev/nic-offload-cores": "1"}, "by .* nic offload"),
        ({"strategy": "hierarchical", "fidelity": "exact"}, get_fabric_labels, "grid of the bcube"),
    ],
    ids=["servers", "peers", "switch", "nic", "fabric"],
)
def test_each_strategy_and_offload_runs_locally(start_run, tmp_path, sync, get_labels, expected_output):
    options = ["--width=32", "--layers=1", "--context=16", "--steps=3"]
    command = ["python", str(REPOSITORY_ROOT / "workloads/examples/char_lm.py"), *options]
    job = build_manifest(
        command, container={"resources": {"requests": {"cpu": 20}}}, sync=sync, maxRestarts=0
    )
    if get_labels is get_fabric_labels:
        job["spec"]["workers"], job["spec"]["template"]["spec"]["hostNetwork"] = 4, True
    run_options = ["--nodes", write_node_file(tmp_path / "nodes.yaml", get_labels)]
    if "servers" in sync:  # A server creates its gloo groups in the launcher's process.
        run_options.append("--emulate-links")
    code, output = wait_for_exit(start_run(job, *run_options))
    assert code == 0, output
    assert re.search(expected_output, output), output
