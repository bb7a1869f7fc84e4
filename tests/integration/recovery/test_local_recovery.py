"""Restarts in place, pod replacement and resizing, with real launchers and processes."""

import os
import signal
import sys
from pathlib import Path

import pytest

from rackline.worker.processes import ProcessTable
from tests.integration.local.test_run import have_exited
from tests.integration.recovery.local_job import get_parent_pid, kill_pod, start_job

TRAIN_SCRIPT = str(Path(__file__).with_name("train.py"))
STEP_SCRIPT = """import itertools, os, sys, time
from rackline.worker import report
fields = 'rank={RANK} world={WORLD_SIZE} generation={RACKLINE_GENERATION}'.format_map(os.environ)
sys.stdout.write(f'start {fields} pid={os.getpid()}\\n')
for step in itertools.count(1):
    report(step=step); time.sleep(0.05)"""
STEP_COMMAND = [sys.executable, "-c", STEP_SCRIPT]

NO_PRELOAD_DELAY = {"env": [{"name": "RACKLINE_PRELOAD_DELAY_SECONDS", "value": "0"}]}


async def wait_for_steps(job, generation):
    def has_stepped():
        return job.status.recovery and job.status.recovery.latest_step.generation == generation

    await job.wait_until(has_stepped)


def has_fork_server(rank_pid):
    return len(ProcessTable().get_children(get_parent_pid(rank_pid))) > 1


@pytest.mark.slow
async def test_ddp_job_restarts_in_place_and_resizes_without_losing_steps(tmp_path):
    async with start_job([sys.executable, TRAIN_SCRIPT, str(tmp_path)], container=NO_PRELOAD_DELAY) as job:
        first = await job.wait_for_starts(2)
        await job.wait_until(lambda: all(has_fork_server(start.pid) for start in first.values()))
        await wait_for_steps(job, 0)
        pods = job.list_running_pods()

        os.kill(first[1].pid, signal.SIGKILL)
        second = await job.wait_for_starts(4)
        await wait_for_steps(job, 1)
        assert [(start.restarts, start.preloaded) for start in second.values()] == [(1, 1), (1, 1)]
        assert len({start.seed for start in second.values()}) == 2
        assert (job.status.last_failure.pod, job.status.last_failure.exit_code) == (pods[1], 137)
        assert (job.status.attempt, job.list_running_pods()) == (0, pods)

        for generation, worker_count in ((2, 1), (3, 2)):
            job.run.scale(worker_count)
            await wait_for_steps(job, generation)
            assert job.list_records("step")[-1].world == job.status.workers == worker_count
        assert job.list_running_pods()[0] == pods[0]
        # The added pod has forked its first process, with the modules that the surviving pod preloads.
        assert (await job.wait_for_starts(7))[1].preloaded == 1
        (tmp_path / "finish").touch()
        await job.wait_for_phase("Succeeded")

    steps = [record.number for record in job.list_records("step")]
    assert steps == list(range(1, len(steps) + 1))
    assert (job.status.restarts, job.status.progress.step) == (1, steps[-1])
    marks = [(mark.cause, mark.previous_workers, mark.workers) for mark in job.run.history.recoveries]
    assert marks == [("Error", 2, 2), ("Resized", 2, 1), ("Resized", 1, 2)]
    assert 0 < job.status.recovery.goodput < 1


@pytest.mark.slow
async def test_script_that_configures_torch_before_import_gets_new_interpreter(tmp_path):
    # The value of TORCH_HOME is unique to the test, so it differs from any that the process inherits.
    setup = """import os, sys
sys.stdout.write(f'interpreter preloaded={int("torch" in sys.modules)}\\n')
os.environ['TORCH_HOME'] = sys.argv[1]
import torch
"""
    async with start_job([sys.executable, "-c", setup + STEP_SCRIPT, str(tmp_path)], 1) as job:
        first = await job.wait_for_starts(1)
        await wait_for_steps(job, 0)
        os.kill(first[0].pid, signal.SIGKILL)
        await job.wait_until(lambda: len(job.list_records("interpreter")) == 2)
        assert job.list_records("interpreter")[1].preloaded == 0
        assert job.status.attempt == 0


async def test_only_lost_pod_is_replaced():
    async with start_job(STEP_COMMAND, 3) as job:
        first = await job.wait_for_starts(3)
        await wait_for_steps(job, 0)
        pods = job.list_running_pods()
        kill_pod(first[0].pid)
        second = await job.wait_for_starts(6)
        await job.wait_for_phase("Running")
        assert [second[rank].source for rank in range(3)] == ["worker-0", "worker-1", "worker-2"]
        assert {start.generation for start in second.values()} == {1}
        assert job.list_running_pods() == pods | {0: pods[0].removesuffix("0") + "1"}
        assert have_exited(start.pid for start in first.values())
        assert len([line async for line in job.run.read_log(pods[0], follow=False)]) == 1


async def test_restart_waits_for_exit_handlers_but_not_for_interpreter_teardown(tmp_path):
    setup = """import atexit, signal, sys, time
class SlowTeardown:
    def __del__(self, sleep=time.sleep): sleep(600)
teardown, unflushed = SlowTeardown(), open(sys.argv[1], 'a')
atexit.register(lambda: (time.sleep(0.5), unflushed.write('saved ')))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
"""
    template = {"terminationGracePeriodSeconds": 600}
    async with start_job(
        [sys.executable, "-c", setup + STEP_SCRIPT, str(tmp_path / "log")], pod=template
    ) as job:
        first = await job.wait_for_starts(2)
        await job.wait_for_phase("Running")
        os.kill(first[1].pid, signal.SIGKILL)
        await job.wait_for_starts(4)
        assert (tmp_path / "log").read_text() == "saved "


async def test_stalled_rank_restarts_in_place():
    async with start_job(STEP_COMMAND, stallTimeoutSeconds=3) as job:
        first = await job.wait_for_starts(2)
        await wait_for_steps(job, 0)
        os.kill(first[1].pid, signal.SIGSTOP)
        await wait_for_steps(job, 1)
        assert (job.status.last_failure.cause, job.status.attempt, job.status.restarts) == ("Stalled", 0, 1)
        assert job.status.recovery.lost_steps > 0


async def test_non_idempotent_setup_step_falls_back_to_new_pods():
    command = ["sh", "-c", 'mkdir "$RACKLINE_RUNTIME_DIRECTORY/clone" && exec "$@"', "sh", *STEP_COMMAND]
    async with start_job(command, maxRestarts=1) as job:
        first = await job.wait_for_starts(2)
        await wait_for_steps(job, 0)
        os.kill(first[0].pid, signal.SIGKILL)
        await wait_for_steps(job, 2)
        assert (job.status.attempt, job.status.restarts) == (1, 1)


@pytest.mark.parametrize(
    ("command", "restart_count", "ending"),
    [
        (["python", "/missing/train.py"], 0, "the script /missing/train.py does not exist."),
        (["python", "-c", "import missing.module"], 0, "the module missing is not installed."),
        (["python", "-c", "def f(:"], 0, "<string> has a syntax error."),
        (["sh", "-c", "missing-program"], 1, "the program missing-program is missing."),
        (["missing-program"], 1, "the program missing-program cannot be run (No such file or directory)."),
    ],
)
async def test_invalid_command_fails_job_without_using_all_restarts(command, restart_count, ending):
    async with start_job(command, 1) as job:
        await job.wait_for_phase("Failed")
    assert (job.status.reason, job.status.restarts) == ("InvalidCommand", restart_count)
    assert job.status.message.endswith(ending)
