"""A local run of real launchers, whose processes print `KIND key=number ...` records."""

import asyncio
import contextlib
import os
import re
import signal
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from rackline.local import LocalRun
from rackline.planner import Inventory
from rackline.spec.loading import load_job
from tests.integration.local.test_run import build_manifest


class LocalJob:
    def __init__(self, command, workers=2, pod=(), **spec):
        self.lines, self._records_by_kind = [], defaultdict(list)
        manifest = build_manifest(command, workers, **spec)
        manifest["spec"]["template"]["spec"].update(pod)
        job = load_job(manifest, "job")
        self.run = LocalRun(job, Inventory.create_local(), self._record_line)

    @property
    def status(self):
        return self.run.job.status

    def list_records(self, kind):
        return list(self._records_by_kind[kind])

    def list_running_pods(self):
        """Return the name of each running pod, by index."""
        return {
            int(pod["metadata"]["labels"]["rackline.dev/index"]): pod["metadata"]["name"]
            for pod in self.run.list_pods()
            if pod["status"]["phase"] == "Running"
        }

    async def wait_until(self, predicate):
        try:
            async with asyncio.timeout(120):
                while not (result := predicate()):
                    await self.run.changed.wait()
        except TimeoutError:
            raise TimeoutError("\n".join([repr(self.status), *self.lines[-60:]])) from None
        return result

    async def wait_for_starts(self, count):
        """Return the last `start` record of each rank, once `count` have been printed in all."""
        await self.wait_until(lambda: len(self.list_records("start")) >= count)
        return {record.rank: record for record in self.list_records("start")}

    async def wait_for_phase(self, phase):
        await self.wait_until(lambda: self.status.phase == phase or self.status.finished)
        assert self.status.phase == phase, "\n".join([self.status.message, *self.lines[-60:]])

    def _record_line(self, source, line):
        self.lines.append(f"{source} | {line}")
        if match := re.fullmatch(r"(\w+)((?: \w+=\d+)+)", line):
            values = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", match[2])}
            self._records_by_kind[match[1]].append(SimpleNamespace(kind=match[1], source=source, **values))
            self.run.changed.notify()


@contextlib.asynccontextmanager
async def start_job(command, workers=2, **spec):
    job = LocalJob(command, workers, **spec)
    task = asyncio.create_task(job.run.run())
    try:
        yield job
    finally:
        job.run.delete()
        job.run.delete()
        await task


def get_parent_pid(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def kill_pod(rank_pid):
    """Kill the launcher of the process `rank_pid`, as the loss of a container does."""
    os.kill(get_parent_pid(rank_pid), signal.SIGKILL)
