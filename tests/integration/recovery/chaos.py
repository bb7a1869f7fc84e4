"""Seeded faults against real launchers and training processes that keep their state in memory."""

import asyncio
import contextlib
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

from tests.integration.recovery.local_job import kill_pod, start_job

SCRIPT_PATH = str(Path(__file__).with_name("train_with_state.py"))
GRACEFUL_FAULT_KINDS = ("resize", "drained pod")
FAULT_KINDS = (
    "killed process",
    "kill during commit",
    "kill during recovery",
    "lost pod",
    *GRACEFUL_FAULT_KINDS,
)
MAX_REPEATED_STEPS = 1
"""The step that rank 0 had finished, and that another rank had not committed."""
MIN_STEPS_BETWEEN_FAULTS = 4
POLL_INTERVAL_SECONDS = 0.2
"""Replaces the local run's interval, because each fault waits until the status shows progress."""


def is_process_running(record):
    """Return whether the process of a `process` record is running. A long run reuses process ids."""
    try:
        fields = Path(f"/proc/{record.pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return False
    is_zombie, start_ticks = fields[0] == "Z", int(fields[19])
    return start_ticks == record.start_ticks and not is_zombie


class ProcessChaosRun:
    """Injects `faults` in order into one job, which starts with 4 workers. A resize alternates with 2."""

    def __init__(self, directory, faults, seed):
        self.directory, self.faults, self.random = directory, faults, random.Random(seed)
        self.outcomes = []
        """Each fault, with the world size after it and the number of steps that were repeated."""

    async def run(self):
        """Inject the faults, and return the violations of each invariant.

        A job that fails or hangs is a violation too, and `outcomes` then has the faults before it.
        """
        lost_jobs = []
        with mock.patch("rackline.local.run.POLL_INTERVAL_SECONDS", POLL_INTERVAL_SECONDS):
            try:
                await self._run_job()
            except (AssertionError, TimeoutError) as error:
                lost_jobs.append(f"after {len(self.outcomes)} faults: {error}")
        return {"lost jobs": lost_jobs, **self.list_violations()}

    async def _run_job(self):
        env = {"RACKLINE_STATE_INTERVAL": "1", "RACKLINE_PRELOAD_AT_START": "true"}
        options = {
            "container": {"env": [{"name": name, "value": value} for name, value in env.items()]},
            "sync": {"fidelity": "exact"},
            "maxRestarts": 2 * len(self.faults),
        }
        async with start_job([sys.executable, SCRIPT_PATH, str(self.directory)], 4, **options) as self.job:
            starts = await self._wait_for_training(0)
            for fault in self.faults:
                generation = await self._inject_fault(fault, self.random.choice(starts))
                starts = await self._wait_for_training(generation)
                steps = self.job.list_records("step")
                last_step = max(step.number for step in steps if step.generation < starts[0].generation)
                self.outcomes.append((fault, len(starts), last_step - starts[0].step))
            (self.directory / "finish").touch()
            await self.job.wait_for_phase("Succeeded")

    async def _wait_for_training(self, min_generation):
        """Return the ranks' `start` records, once a generation has trained further than any before."""
        job = self.job

        def is_training():
            status, recovery = job.status, job.status.recovery
            assert not status.finished, "\n".join([status.message, *job.lines[-60:]])
            return (
                recovery
                and status.phase == "Running"
                and recovery.latest_step.generation == status.generation >= min_generation
                and recovery.latest_step.step > recovery.furthest_step
            )

        def list_starts():
            return [start for start in job.list_records("start") if start.generation == generation]

        def has_complete_output():
            starts, steps = list_starts(), job.list_records("step")
            return (
                starts
                and steps
                and len(starts) == starts[0].world
                and steps[-1].generation == generation
                and steps[-1].number >= starts[0].step + MIN_STEPS_BETWEEN_FAULTS
            )

        await job.wait_until(is_training)
        generation = job.status.generation
        await job.wait_until(has_complete_output)
        return list_starts()

    async def _inject_fault(self, fault, target):
        """Return the first generation that can follow the fault."""
        run, generation = self.job.run, target.generation + 1
        match fault:
            case "resize":
                run.scale(2 if target.world == 4 else 4)
            case "drained pod":
                snapshot = run.get_snapshot()
                name = run.plan.workers[target.rank].pod
                await run.delete_pods(snapshot, tuple(pod for pod in snapshot.pods if pod.name == name))
            case "lost pod":
                kill_pod(target.pid)
            case "kill during commit":
                (self.directory / f"kill-in-commit-{target.generation}-{target.rank}").touch()
            case "killed process":
                os.kill(target.pid, signal.SIGKILL)
            case "kill during recovery":
                os.kill(target.pid, signal.SIGKILL)
                process_starts = await self.job.wait_until(
                    lambda: [
                        process
                        for process in self.job.list_records("process")
                        if process.generation == generation
                    ]
                )
                await asyncio.sleep(self.random.uniform(0, 0.2))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process_starts[0].pid, signal.SIGKILL)
                generation += 1
        return generation

    def list_violations(self):
        """Return the violations of each invariant so far. A running process counts as leaked."""
        starts, steps_by_generation = self.job.list_records("start"), {}
        for start in starts:
            steps_by_generation.setdefault(start.generation, set()).add(start.step)
        return {
            "torn states": [
                start for start in starts if start.torn or len(steps_by_generation[start.generation]) > 1
            ],
            "duplicate ranks": self.job.list_records("duplicate"),
            "lost work": [
                (fault, repeated_steps)
                for fault, _, repeated_steps in self.outcomes
                if repeated_steps > (0 if fault in GRACEFUL_FAULT_KINDS else MAX_REPEATED_STEPS)
            ],
            "leaked processes": list(filter(is_process_running, self.job.list_records("process"))),
        }
