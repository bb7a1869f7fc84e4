"""A setup step that fails in a reused pod, with real launchers that hold a TrainingState."""

import os
import signal
import sys

import pytest

from tests.integration.recovery.local_job import start_job

SETUP_COMMAND = ["sh", "-c", 'mkdir "$RACKLINE_RUNTIME_DIRECTORY/clone" && exec "$@"', "sh"]
STEP_COUNT = 5
SCRIPT = f"""import os, sys, time, torch
from rackline.worker import TrainingState, report
torch.distributed.init_process_group("gloo")
rank, counter = torch.distributed.get_rank(), torch.nn.Module()
counter.register_buffer("value", torch.zeros((), dtype=torch.int64))
state = TrainingState(counter=counter)
value = int(counter.value)
sys.stdout.write(f"start pid={{os.getpid()}} rank={{rank}} step={{state.step}} value={{value}}\\n")
while state.step < {STEP_COUNT}:
    counter.value += 1 + rank
    state.commit()
    report(step=state.step)
sys.stdout.write(f"trained rank={{rank}}\\n")
time.sleep(600)"""


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [1, 2])
async def test_non_idempotent_setup_step_replaces_all_pods_and_restores_state_of_each_rank(
    worker_count, monkeypatch
):
    monkeypatch.setattr("rackline.lifecycle.failure._get_retry_time", lambda *_: None)
    container = {"env": [{"name": "RACKLINE_STATE_INTERVAL", "value": "1"}]}
    command = [*SETUP_COMMAND, sys.executable, "-c", SCRIPT]
    async with start_job(command, worker_count, container=container) as job:
        first_starts = await job.wait_for_starts(worker_count)
        await job.wait_until(lambda: len(job.list_records("trained")) == worker_count and job.status.recovery)
        first_pods = set(job.list_running_pods().values())
        os.kill(first_starts[0].pid, signal.SIGKILL)

        starts = await job.wait_for_starts(2 * worker_count)
        restored = [(starts[rank].step, starts[rank].value) for rank in range(worker_count)]
        assert restored == [(5, 5), (5, 10)][:worker_count]
        assert len(job.list_running_pods()) == worker_count
        assert first_pods.isdisjoint(job.list_running_pods().values())
        assert (job.status.attempt, job.status.restarts) == (0, 1)
