"""The API and the dashboard with 5,000 jobs on a real API server, and the start-up of `rackline --help`."""

import asyncio
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.results import Target, format_spread, publish_results
from rackline.kube.client import JOB_RESOURCE
from rackline.spec.crd import build_crd
from tests.cluster import ControlPlane, tools
from tests.integration.server import harness

JOB_COUNT = 5000
CLIENT_COUNT = 20
PAGE_SIZE = 50
DURATION_SECONDS = 6.0
"""Longer than the server's review TTL, so that each run includes uncached reviews."""
CHANGES_PER_SECOND = 20
NAMESPACE = "default"
JOBS_PATH = f"/api/v1/namespaces/{NAMESPACE}/trainingjobs"
METHOD_DESCRIPTION = f"""
{JOB_COUNT:,} jobs in one namespace of a real API server, and one `rackline serve` process.
{CLIENT_COUNT} clients each ask for {PAGE_SIZE} jobs again as soon as they have a response, with a
ServiceAccount's token, while
{CHANGES_PER_SECOND} jobs a second report progress. The clients, the service and the control plane share the
machine. The baseline is the same token on Kubernetes' own list, which sends whole objects, over TLS, where
Rackline sends summaries. The browser's delay runs from before the write to Kubernetes until the frame that
shows it, for 20 changes one after another. Times are medians, with the 10th and 90th percentiles.
"""

# Resolves with the time at which the frame that shows the text begins.
WAIT_FOR_TEXT_SCRIPT = """text => { window.shown = new Promise(done => {
    const checkFrame = () => document.querySelector('tbody').textContent.includes(text)
        ? done(Date.now()) : requestAnimationFrame(checkFrame);
    checkFrame();
}); }"""


def set_status(
    cluster: ControlPlane, name: str, step: int, message: str = "All 8 workers are running."
) -> None:
    progress = {"step": step, "stepSeconds": 0.12, "networkWait": 0.2, "loss": 2.5, "sentBytes": step << 20}
    levels = [
        {"name": "node", "codec": "bf16", "domains": 8},
        {"name": "rack", "codec": "int4", "domains": 2},
    ]
    plan = {"strategy": "hierarchical", "offload": "none", "levels": levels}
    status = {"phase": "Running", "message": message, "progress": progress, "plan": plan}
    cluster.patch("TrainingJob", name, {"status": status}, NAMESPACE, "status")


def add_job(cluster: ControlPlane, number: int) -> None:
    name = f"job-{number:04}"
    cluster.create(harness.build_manifest(name, 8, {"team": f"team-{number % 200}"}), NAMESPACE)
    if number >= JOB_COUNT - 10 * PAGE_SIZE:
        set_status(cluster, name, 1)


async def generate_load(
    url: str, headers: Mapping[str, str], cluster: ControlPlane, seconds: float
) -> list[float]:
    """Return the latencies of closed-loop clients of `url`, while running jobs report progress."""
    latencies, deadline = [], time.monotonic() + seconds

    async def run_client(session: aiohttp.ClientSession) -> None:
        while time.monotonic() < deadline:
            start_time = time.perf_counter()
            async with session.get(url) as response:
                await response.read()
            latencies.append(time.perf_counter() - start_time)

    async def report_progress() -> None:
        for step in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(2)):
            change = asyncio.to_thread(set_status, cluster, f"job-{JOB_COUNT - 1 - step % 500:04}", step)
            await asyncio.gather(change, asyncio.sleep(1 / CHANGES_PER_SECOND))

    connector = aiohttp.TCPConnector(ssl=False)
    async with aiohttp.ClientSession(headers=headers, connector=connector, raise_for_status=True) as session:
        await asyncio.gather(report_progress(), *(run_client(session) for _ in range(CLIENT_COUNT)))
    return latencies


def compute_p99(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


def measure_pages(cluster: ControlPlane, url: str, token: str) -> tuple[list[dict[str, object]], Target]:
    headers = {"Authorization": f"Bearer {token}", "Accept-Encoding": "identity"}
    cases = {
        "Rackline: a page": (f"{url}{JOBS_PATH}?limit={PAGE_SIZE}", DURATION_SECONDS),
        "Rackline: a label that 25 jobs have": (
            f"{url}{JOBS_PATH}?limit={PAGE_SIZE}&labelSelector=team%3Dteam-7",
            DURATION_SECONDS,
        ),
        "Rackline: `/healthz` (the limit)": (f"{url}/healthz", DURATION_SECONDS / 3),
        "Kubernetes: a page": (
            f"{cluster.server}{JOB_RESOURCE.build_path(NAMESPACE)}?limit={PAGE_SIZE}",
            DURATION_SECONDS,
        ),
    }
    rows, p99_milliseconds = [], []
    for case, (address, seconds) in cases.items():
        latencies = uvloop.run(generate_load(address, headers, cluster, seconds))
        p99_milliseconds.append(compute_p99(latencies) * 1000)
        measurements = {"ms": format_spread(latencies, 1000, 1), "p99, ms": f"{p99_milliseconds[-1]:.1f}"}
        rows.append({"What": case, **measurements, "Requests/s": round(len(latencies) / seconds)})
    description = f"A page of {JOB_COUNT:,} jobs at p99, {CLIENT_COUNT} clients"
    return rows, Target(description, "under 50 ms", f"{p99_milliseconds[0]:.1f} ms", p99_milliseconds[0] < 50)


def measure_browser(cluster: ControlPlane, url: str, token: str) -> tuple[dict[str, object], Target]:
    delays = []
    with harness.open_browser(tools.find_chromium()) as browser:
        page = browser.new_page()
        page.goto(url)
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        name = page.locator("tbody a").first.inner_text()
        page.get_by_text("Live").wait_for()
        for step in range(20):
            page.evaluate(WAIT_FOR_TEXT_SCRIPT, message := f"Change number {step}.")
            start_time = time.time()
            set_status(cluster, name, step, message)
            delays.append(page.evaluate("window.shown") / 1000 - start_time)
    row = {"What": "A change, until Chromium shows it", "ms": format_spread(delays, 1000)}
    return row, Target(
        "A change reaches the browser", "within 1 s", f"{max(delays):.2f} s at worst", max(delays) < 1
    )


def measure_help() -> tuple[list[dict[str, object]], Target]:
    def time_command(*command: object) -> float:
        start_time = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return time.perf_counter() - start_time

    help_seconds = [time_command(Path(sys.executable).with_name("rackline"), "--help") for _ in range(10)]
    baseline_seconds = [time_command(sys.executable, "-c", "import typer") for _ in range(10)]
    rows: list[dict[str, object]] = [
        {"What": "`rackline --help`", "ms": format_spread(help_seconds, 1000)},
        {"What": "Python importing Typer (the limit)", "ms": format_spread(baseline_seconds, 1000)},
    ]
    median = statistics.median(help_seconds)
    return rows, Target("`rackline --help`", "under 0.3 s", f"{median:.2f} s", median < 0.3)


def main() -> None:
    help_rows, help_target = measure_help()
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory)) as cluster:
        cluster.install_crd(build_crd())
        token = harness.User(cluster, NAMESPACE, harness.TENANT_PERMISSIONS).token
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: add_job(cluster, number), range(JOB_COUNT)))
        with harness.start_api_service(cluster, Path(directory)) as api:
            page_rows, page_target = measure_pages(cluster, api.url, token)
            browser_row, browser_target = measure_browser(cluster, api.url, token)
    publish_results(
        "api",
        title="API, dashboard and command line",
        method=" ".join(METHOD_DESCRIPTION.split()),
        rows=[*page_rows, browser_row, *help_rows],
        targets=[page_target, browser_target, help_target],
    )


if __name__ == "__main__":
    main()
