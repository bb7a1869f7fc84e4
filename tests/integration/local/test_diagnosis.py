"""The diagnosis of real training processes with an injected bottleneck."""

import asyncio
import sys
from pathlib import Path

import pytest

from rackline.local import LocalRun
from rackline.planner import Inventory
from rackline.spec.loading import load_job
from tests.integration.local.test_run import build_manifest
from tests.unit.planner.clusters import build_rack

pytestmark = pytest.mark.slow

SCRIPT_PATH = Path(__file__).parent / "scripts" / "with_bottleneck.py"
WINDOW_STEP_COUNT = 3


async def wait_for_diagnosis(run, running, bottleneck):
    """Return the job's progress once both ranks' timings cover only steps with `bottleneck`."""
    min_step = None
    async with asyncio.timeout(200):
        while not running.done():
            progress = run.job.status.progress
            diagnosis = progress and progress.diagnosis
            if diagnosis and len(diagnosis.ranks) == 2 and diagnosis.bottleneck == bottleneck:
                min_step = min_step or progress.step + WINDOW_STEP_COUNT
                if progress.step >= min_step or bottleneck == "Stall":
                    return progress
            await asyncio.wait([running], timeout=0.1)
    pytest.fail(run.job.status.message)


async def inject_each_bottleneck(control_path):
    inventory = Inventory()
    for node in build_rack("a", [0, 0], nic="20M"):
        inventory.set_node(node)
    command, container = (
        [sys.executable, str(SCRIPT_PATH), str(control_path)],
        {"resources": {"requests": {"cpu": 20}}},
    )
    job = load_job(build_manifest(command, container=container, sync={"fidelity": "exact"}), "job")
    run = LocalRun(job, inventory, print, emulate_links=True, restart_in_place=False)
    running, results = asyncio.create_task(run.run()), {}
    try:
        for bottleneck in ("Network", "DataLoading", "SlowRank", "Stall"):
            # An atomic replacement, so that the script never reads an empty file.
            control_path.with_suffix(".new").write_text(bottleneck)
            control_path.with_suffix(".new").replace(control_path)
            results[bottleneck] = await wait_for_diagnosis(run, running, bottleneck)
    finally:
        run.delete()
        await running
    return results


@pytest.fixture(scope="module")
def progress_by_bottleneck(tmp_path_factory):
    """The progress of one job on a slow link, under each bottleneck in turn."""
    return asyncio.run(inject_each_bottleneck(tmp_path_factory.mktemp("diagnosis") / "bottleneck"))


def test_diagnosis_reports_slow_link(progress_by_bottleneck):
    progress = progress_by_bottleneck["Network"]
    assert progress.diagnosis.rank is None
    # Each rank sends 263 kB a step, which takes 105 ms at 20 Mbit/s.
    assert progress.diagnosis.ranks[0].network_seconds > 0.05


@pytest.mark.parametrize("bottleneck", ["DataLoading", "SlowRank"])
def test_diagnosis_reports_rank_with_injected_delay(progress_by_bottleneck, bottleneck):
    progress = progress_by_bottleneck[bottleneck]
    assert progress.diagnosis.rank == 1
    assert progress.diagnosis.ranks[0].straggler_seconds > 0.25
    assert progress.network_wait < 0.5


def test_diagnosis_shows_stack_of_stalled_rank(progress_by_bottleneck):
    diagnosis = progress_by_bottleneck["Stall"].diagnosis
    assert diagnosis.rank == 1
    assert diagnosis.stack[-1].endswith("in load_batch")
