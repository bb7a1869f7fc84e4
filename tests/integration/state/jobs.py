"""Runs a script of `scripts/` through the real lifecycle and launchers, with injected faults."""

import asyncio
import json
import re
import sys
from pathlib import Path

from rackline.local import LocalRun
from rackline.planner import Inventory
from rackline.spec.loading import load_job

SCRIPT_DIRECTORY = Path(__file__).parent / "scripts"


class FinishedJob:
    """The status and the output of a job that has succeeded."""

    def __init__(self, status, lines):
        self.status, self.output = status, "\n".join(lines)

    def list_values(self, name):
        """Return the JSON values that the script printed with `print_value(name, ...)`."""
        return [json.loads(text) for text in re.findall(rf"^{name}=(.*)", self.output, re.MULTILINE)]

    @property
    def resumed_steps(self):
        return [int(step) for step in re.findall(r"rackline: resumed at step (\d+)", self.output)]


async def run_job(directory, script, *arguments, faults=(), env=(), workers=2, **spec):
    """Run `script` to its end. Each of `faults` is [kind, point, step, rank], as `faults.py` describes."""
    variables = {
        "FAULTS": json.dumps(faults),
        "TEST_DIRECTORY": str(directory),
        "RACKLINE_PRELOAD_AT_START": "true",
        **dict(env),
    }
    container = {
        "name": "train",
        "image": "none",
        "command": [sys.executable, str(SCRIPT_DIRECTORY / script), *arguments],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    manifest = {
        "apiVersion": "rackline.dev/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "state"},
        "spec": {
            "workers": workers,
            "sync": {"fidelity": "exact"},
            "maxRestarts": len(faults),
            "template": {"spec": {"containers": [container]}},
            **spec,
        },
    }
    lines = []

    def handle_line(_, line):
        lines.append(line)
        if line == "request suspend":
            run.suspend()
        elif line.startswith("request scale-"):
            run.scale(int(line.rpartition("-")[2]))

    run = LocalRun(load_job(manifest, "job"), Inventory.create_local(), handle_line)
    running = asyncio.create_task(run.run())
    try:
        async with asyncio.timeout(400):
            while not run.job.status.finished and not running.done():
                if run.job.spec.suspend and run.job.status.phase == "Suspended":
                    run.resume()
                await asyncio.wait([running], timeout=0.05)
    finally:
        run.delete()
        await running
        print("\n".join(lines))
    assert run.job.status.phase == "Succeeded", run.job.status.message
    return FinishedJob(run.job.status, lines)
