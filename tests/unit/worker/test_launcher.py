"""The launcher's environment, barrier, signals and termination message, on a Python without torch."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from rackline.plan import Progress
from rackline.worker import barrier
from rackline.worker.control import ControlChannel
from rackline.worker.endpoint import Endpoint
from rackline.worker.monitor import build_termination_message
from tests.cluster import find_free_port, wait_until
from tests.plans import build_placed_plan
from tests.unit.worker.pods import BARE_PYTHON, TOKEN

PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)) + '\\n', end='')"
DRIVER_SCRIPT = "import subprocess; subprocess.run('python train.py; echo more', shell=True)"
CLAIM_POD = """import os
from rackline.worker.context import ProcessContext
from rackline.worker.runtime_directory import RuntimeDirectory
ProcessContext(RuntimeDirectory.from_environment()).claim_pod('test')
print('claimed', os.environ['LOCAL_RANK'])"""


def test_each_process_gets_rank_variables_and_thread_count(pods):
    gang = pods.start_gang(
        ["python", "-c", PRINT_ENVIRONMENT], processes_per_worker=2, env={"RACKLINE_CPUS": "6"}
    )
    environments = [json.loads(line) for pod in gang for line in pod.wait_for_lines()]
    ranks = sorted((env["RANK"], env["LOCAL_RANK"]) for env in environments)
    assert ranks == [("0", "0"), ("1", "1"), ("2", "0"), ("3", "1")]
    assert {(env["WORLD_SIZE"], env["OMP_NUM_THREADS"]) for env in environments} == {("4", "3")}


def test_rank_references_in_command_are_resolved(pods):
    assert pods.start_pod(["echo", "$(RANK)/$(WORLD_SIZE)", "$(date)"]).wait_for_lines() == ["0/1 $(date)"]


def test_only_deferred_rank_references_in_environment_are_resolved(pods):
    env = {"SHARD": "part-$(rackline:RANK)", "SECRET": "$$(RANK)"}
    pod = pods.start_pod(["sh", "-c", 'echo "$SHARD $SECRET"'], env=env, processes_per_worker=2)
    assert sorted(pod.wait_for_lines()) == ["part-0 $$(RANK)", "part-1 $$(RANK)"]


def test_image_pythonpath_and_sitecustomize_are_preserved(pods, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image" / "sitecustomize.py").write_text("SOURCE = 'image'")
    script = "import sitecustomize, rackline.worker; print(sitecustomize.SOURCE)"
    pod = pods.start_pod(["python", "-c", script], env={"PYTHONPATH": str(tmp_path / "image")})
    assert pod.wait_for_lines() == ["image"]


def test_runtime_loads_when_shell_replaces_pythonpath(pods):
    command = ["sh", "-c", "PYTHONPATH=. python -c 'import rackline.worker; print(1)'"]
    assert pods.start_pod(command).wait_for_lines() == ["1"]


@pytest.mark.parametrize(
    "command",
    [
        ["bash", "app/launch.sh"],
        ["bash", "-c", "cd app && ./launch.sh"],
        ["bash", "-c", "bash $(echo app)/launch.sh"],
        ["sh", "-c", ": torchrun; app/launch.sh"],
    ],
)
def test_shell_script_with_launcher_runs_setup_and_cleanup_once(pods, tmp_path, command):
    (tmp_path / "app").mkdir()
    (tmp_path / "claim.py").write_text(CLAIM_POD)
    script = tmp_path / "app" / "launch.sh"
    script.write_text(f"#!/bin/sh\necho setup\npython {tmp_path}/claim.py\necho cleanup\n")
    script.chmod(0o755)
    assert pods.start_pod(command, processes_per_worker=3).wait_for_lines() == [
        "setup",
        "claimed 0",
        "cleanup",
    ]


def test_duplicate_copies_of_python_driver_are_killed_at_launcher(pods, tmp_path):
    (tmp_path / "train.py").write_text(CLAIM_POD)
    pod = pods.start_pod(["python", "-c", DRIVER_SCRIPT], processes_per_worker=3)
    assert pod.wait_for_lines() == ["claimed 0", "more"]


def test_launcher_outside_local_rank_zero_is_world_error(pods, tmp_path):
    (tmp_path / "claim.py").write_text(CLAIM_POD)
    pod = pods.start_pod(["sh", "-c", "[ $LOCAL_RANK = 0 ] || python claim.py"], processes_per_worker=2)
    assert pod.wait(60) == 1
    assert "LOCAL_RANK=1 but not for LOCAL_RANK=0" in pod.read_final_progress().world_error


def test_idle_first_copy_starts_remaining_copies(pods, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    line = "if [ $LOCAL_RANK = 0 ]; then cat pipe; else echo second > pipe; fi"
    assert pods.start_pod(["sh", "-c", line], processes_per_worker=2).wait_for_lines() == ["second"]


def test_barrier_waits_for_all_workers_and_rejects_previous_attempt(pods, tmp_path):
    def build_touch_command(name):
        return ["python", "-c", f"open('{name}', 'w')"]

    stale = pods.start_pod(build_touch_command("stale"), 1, workers=2, token="old")
    first = pods.start_pod(build_touch_command("first"), 0, workers=2)
    wait_until(pods.fetch_progress)
    with pytest.raises(subprocess.TimeoutExpired):
        first.wait(1)
    assert not (tmp_path / "first").exists()
    pods.start_pod(build_touch_command("second"), 1, workers=2).wait_for_lines()
    first.wait_for_lines()
    assert stale.poll() is None
    assert [(tmp_path / name).exists() for name in ("first", "second", "stale")] == [True, True, False]


def test_barrier_logs_reason_for_waiting(monkeypatch, capsys):
    monkeypatch.setattr(barrier, "LOG_INTERVAL_SECONDS", 0.05)
    port = find_free_port()
    plan = replace(build_placed_plan((3,)), port=port - 2, token="t")
    startup_barrier, log = barrier.StartupBarrier(plan), []

    def wait_for_log(expected):
        wait_until(lambda: log.append(capsys.readouterr().err) or expected in "".join(log), expected)

    second = threading.Thread(target=barrier.wait_at_barrier, args=(plan, "1"), daemon=True)
    second.start()
    wait_for_log(f"127.0.0.1:{port}, cannot be reached ([Errno")
    Endpoint(Progress, ControlChannel(plan), barrier=startup_barrier).start_server("127.0.0.1", port)
    first = threading.Thread(target=startup_barrier.wait, daemon=True)
    first.start()
    wait_for_log("is waiting for other pods")
    wait_for_log("node rank 2;")
    barrier.wait_at_barrier(plan, "2")
    wait_until(lambda: not first.is_alive() and not second.is_alive())


def test_failure_stops_siblings_and_omits_log_from_termination_message(pods):
    script = """import os, sys, time
if os.environ['RANK'] == '1':
    print('\\N{SNOWMAN}' * 5000, 'the cause', file=sys.stderr); sys.exit(42)
time.sleep(600)"""
    pod = pods.start_pod(["python", "-c", script], processes_per_worker=2)
    assert pod.wait(60) == 42
    progress = pod.read_final_progress()
    assert pod.read_stderr().endswith("the cause\n")
    assert progress == Progress(token=TOKEN, failed_at=progress.failed_at, exit_code=42)
    assert progress.failed_at
    assert len(pod.read_termination_message()) <= 2400


@pytest.mark.parametrize("redirect", ["", "2>&1"])
@pytest.mark.parametrize(("error", "expected"), [("Connection reset by peer", True), ("no such file", False)])
def test_output_is_relayed_untruncated_and_classified_by_tail(pods, redirect, error, expected):
    line = f"(echo Connection refused; yes x | head -500000; echo {error} >&2; echo bye; exit 3) {redirect}"
    pod = pods.start_pod(["sh", "-c", line])
    assert pod.communicate(timeout=60)[0].count("x\n") == 500000
    assert pod.read_final_progress().peer_lost is expected
    assert error not in pod.read_termination_message()


def test_log_tail_of_released_runtime_still_signals_peer_loss():
    assert Progress.from_json('{"token": "t", "logTail": "Connection closed by peer"}').has_lost_peer


def test_termination_message_fits_limit_and_keeps_world_error():
    progress = Progress(token="t", reason="r" * 600, world_error="the cause " * 100)
    message = build_termination_message(progress, 900)
    assert len(message) <= 900
    assert Progress.from_json(message).world_error.startswith("the cause " * 50)


def test_out_of_range_report_does_not_fail_pod(pods):
    script = "from rackline.worker import report; report(step=5); report(loss=1e30, step=2**63)"
    pod = pods.start_pod(["python", "-c", script])
    pod.wait_for_lines()
    assert pod.read_final_progress().step == 5


def test_missing_program_exits_127_and_is_logged(pods):
    pod = pods.start_pod(["no-such-trainer"])
    assert pod.wait(60) == 127
    assert "cannot run no-such-trainer" in pod.read_stderr()


def test_import_succeeds_when_patch_target_is_missing(pods, tmp_path):
    (tmp_path / "deepspeed" / "launcher").mkdir(parents=True)
    (tmp_path / "deepspeed" / "launcher" / "runner.py").write_text("print('imported')")
    pod = pods.start_pod(["python", "-c", "import deepspeed.launcher.runner"])
    assert pod.wait_for_lines() == ["imported"]
    assert "deepspeed.launcher.runner runs unpatched: AttributeError" in pod.read_stderr()


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "python train.py | tee log; echo more"],
        ["python", "-c", DRIVER_SCRIPT],
        ["sh", "-c", f'trap "exit 143" TERM; python -c "{DRIVER_SCRIPT}" | tee log'],
    ],
    ids=["shell", "driver", "driver in trapping shell"],
)
def test_sigterm_is_forwarded_once_to_wrapped_trainer_and_not_to_its_children(pods, tmp_path, command):
    (tmp_path / "train.py").write_text("""import signal, subprocess, sys, time
loader = subprocess.Popen(['sleep', '600'])
def save_checkpoint(*_):
    print('saving'); time.sleep(0.7); print('saved', loader.poll()); loader.kill(); sys.exit(143)
signal.signal(signal.SIGTERM, save_checkpoint)
print('ready'); time.sleep(600)""")
    pod = pods.start_pod(command)
    assert pod.stdout.readline() == "ready\n"
    pod.terminate()
    assert pod.communicate(timeout=60)[0] == "saving\nsaved None\n"
    assert pod.returncode == 143


def test_process_started_after_sigterm_runs_to_completion(pods):
    upload = "(sleep 0.7; echo uploaded) &"
    handler = f"signal.signal(signal.SIGTERM, lambda *_: sys.exit(os.system('{upload}')))"
    script = f"import os, signal, sys, time; {handler}; print('ready'); time.sleep(600)"
    pod = pods.start_pod(["python", "-c", script])
    assert pod.stdout.readline() == "ready\n"
    pod.terminate()
    assert pod.communicate(timeout=60)[0] == "uploaded\n"


@pytest.mark.parametrize(("env", "expected_code"), [({}, 0), ({"RACKLINE_FAIL_ON_STOP": "1"}, 143)])
def test_fail_on_stop_replaces_exit_code_0_only_after_sigterm(pods, env, expected_code):
    assert pods.start_pod(["true"], env=env).wait(timeout=60) == 0
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))"
    script = f"import signal, sys, time; {handler}; print('ready'); time.sleep(600)"
    pod = pods.start_pod(["python", "-c", script], env=env)
    assert pod.stdout.readline() == "ready\n"
    pod.terminate()
    assert pod.wait(timeout=60) == expected_code


def test_background_process_is_killed_when_command_exits(pods):
    (pid,) = pods.start_pod(["sh", "-c", "sleep 600 >/dev/null & echo $!"]).wait_for_lines()
    wait_until(lambda: not Path(f"/proc/{pid}/exe").exists())


def test_progress_distinguishes_stopped_process_from_active_process(pods):
    script = """import os
from rackline.worker import report
report(loss=1.5, step=7); print(f'{os.environ["RANK"]} {os.getpid()}\\n', end='')
while True: sum(range(10000))"""
    pod = pods.start_pod(["python", "-c", script], processes_per_worker=2)
    pids = dict(pod.stdout.readline().split() for _ in range(2))
    wait_until(lambda: (current := pods.fetch_progress()) and len(current.ranks) == 2 and current.step == 7)
    os.kill(int(pids["1"]), signal.SIGSTOP)
    try:
        wait_until(lambda: pods.fetch_progress().ranks[1].idle_seconds > 4)
        progress = pods.fetch_progress()
    finally:
        os.kill(int(pids["1"]), signal.SIGCONT)
    assert (progress.loss, progress.token) == (1.5, TOKEN)
    assert progress.ranks[0].idle_seconds < 4 < progress.ranks[1].silent_seconds


@pytest.mark.parametrize(
    ("env", "plan", "message"),
    [
        ({}, None, None),
        ({"WORLD_SIZE": "3"}, None, "WORLD_SIZE is 3, but the plan is for 4"),
        ({"RANK": ""}, None, "RANK must be set"),
        ({}, "workers: 4", "plan.json: not JSON"),
        ({}, json.dumps(build_placed_plan(strategy="warp").to_dict()), "strategy warp"),
    ],
)
def test_launch_command_reads_rank_from_environment(env, plan, message, tmp_path):
    (tmp_path / "plan.json").write_text(plan or build_placed_plan().to_json())
    variables = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"} | env
    command = ["launch", "--plan", "plan.json", "--", "sh", "-c", "exit $((RANK + 5))"]
    result = subprocess.run(
        [sys.executable, "-m", "rackline.cli", *command],
        env=variables,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == (1 if message else 7)
    assert (message or "") in result.stderr
    assert "Traceback" not in result.stderr


def test_unsupported_python_error_names_workaround(runtime_directory, tmp_path):
    boot = runtime_directory / "rackline" / "worker" / "boot"
    script = (
        "import runpy, sys; sys.hexversion = 0x030900F0; runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    commands = [[BARE_PYTHON, "-c", script, boot / "launch.py"]]
    if not any(Path(f"/opt/{name}/bin/python").exists() for name in ("conda", "venv")):
        commands.append(["/bin/sh", boot / "find-python.sh", "bash", "--version"])
    for command in commands:
        result = subprocess.run(command, env={"PATH": ""}, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode
        assert "or remove `command` to run without the runtime" in result.stderr
