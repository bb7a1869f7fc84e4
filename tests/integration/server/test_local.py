"""The dashboard of `rackline run`, with real worker processes."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.cluster import Daemon
from tests.integration.server.browser import locate_card, locate_phase
from tests.integration.server.harness import RACKLINE_COMMAND

pytestmark = pytest.mark.slow

NODE_FILE = Path(__file__).parents[3] / "workloads" / "examples" / "nodes.yaml"
CPU_OPTIONS = ["--set", "template.spec.containers[0].resources.requests.cpu=100m"]
WORKER_SCRIPT = """
import pathlib, time, rackline.worker
for step in range(1, 21):
    rackline.worker.report(loss=1 / step, step=step)
print("trained", flush=True)
while not pathlib.Path("{done}").exists():
    time.sleep(0.1)
"""


@contextmanager
def start_local_run(directory, script, *options):
    """Start `rackline run` without a manifest, and yield its process with the dashboard's `.url`."""
    command = [
        *RACKLINE_COMMAND,
        "run",
        "--workers=2",
        "--nodes",
        NODE_FILE,
        *options,
        "--",
        sys.executable,
        "-c",
        script,
    ]
    with Daemon(command, directory / "run.log") as run:
        address_pattern = re.compile(r"Dashboard: (\S+) ")
        run.wait_until(lambda: address_pattern.search(run.read_log_tail()))
        run.url = address_pattern.search(run.read_log_tail())[1]
        try:
            yield run
        finally:
            run.process.terminate()
            run.process.wait(60)


def test_local_dashboard_tracks_training_to_success(page, tmp_path):
    with start_local_run(tmp_path, WORKER_SCRIPT.format(done=tmp_path / "done"), *CPU_OPTIONS) as run:
        page.goto(run.url)
        expect(page.get_by_role("region", name="Log", exact=True)).to_contain_text("trained", timeout=300_000)
        expect(page.get_by_role("region", name="Loss")).to_contain_text("at step 20")
        expect(page.get_by_role("link", name="Submit")).to_have_count(0)
        page.get_by_role("link", name="Cluster").click()
        page.get_by_role("link", name="job", exact=True).first.click()
        expect(page.get_by_text("Live", exact=True)).to_be_visible()
        (tmp_path / "done").touch()
        assert run.process.wait(120) == 0
    expect(page.locator("h1 + .pill")).to_have_text("Succeeded")
    expect(page.get_by_text("The run has ended")).to_be_visible()
    expect(page.get_by_role("region", name="Why this plan")).to_contain_text("The job has 2 workers")


def test_hidden_tab_reports_unknown_outcome_after_run_ends(page, tmp_path):
    script = (
        f"import os, sys, time\nwhile not os.path.exists('{tmp_path}/fail'): time.sleep(0.1)\nsys.exit(3)"
    )
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with start_local_run(tmp_path, script, "--set", "maxRestarts=0") as run:
        page.goto(run.url)
        expect(locate_phase(page)).to_have_text("Running")
        expect(page.get_by_text("Live", exact=True)).to_be_visible()
        with page.expect_event("requestfailed", lambda request: "/changes" in request.url):
            page.evaluate(set_hidden, True)
        # A reload that was queued before the tab was hidden could otherwise fetch the final status.
        page.route("**/api/**", lambda route: route.abort())
        (tmp_path / "fail").touch()
        assert run.process.wait(120) == 1
    page.evaluate(set_hidden, False)
    expect(locate_phase(page)).to_have_text("Unknown")
    expect(page.get_by_text("its outcome is unknown")).to_be_visible()
    expect(locate_card(page, "Pods").locator(".pill")).to_have_text(["Unknown"] * 2)
    expect(page.locator(".tiles")).not_to_contain_text("running")
