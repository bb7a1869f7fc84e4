"""The time of each feature through the CLI, the Python client, REST and the dashboard, at two input sizes."""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import rackline
from benchmarks.interface_inputs import ClusterInputs, InputSize, build_log_lines, write_input_files
from benchmarks.results import publish_results
from rackline.client import Client
from rackline.spec.crd import build_crd
from tests.cluster import ControlPlane, tools, wait_until
from tests.integration.server import browser, harness

SMALL_SIZE = InputSize("small", 4, 4, 3, 5, 20, 20, 2)
LARGE_SIZE = InputSize("large", 5000, 1024, 500, 20_000, 100_000, 512, 200)
SIZES = SMALL_SIZE, LARGE_SIZE
MAX_RUN_COUNT, REPEAT_SECONDS = 3, 0.1
"""A case is repeated until it has run this often or this long."""
REPORTING_SCRIPT = "import rackline.worker\nfor step in range({}): rackline.worker.report(1 / (step + 1))"
"""It imports no torch, whose start-up would hide the time of `compare` itself."""
METHOD_DESCRIPTION = f"""
The small input is {SMALL_SIZE.describe()}. The large one is {LARGE_SIZE.describe()}.
The API server, `rackline serve` and Chromium are real. The benchmark writes the pods and statuses in place of
an operator, and simulates the kubelet's log endpoint, so `--follow` measures a job that ends at once, and
`kubectl scale` only the request. `run` has one worker that prints the log. `compare` has one worker that
reports a loss for each log line.
A command's time is that of its whole process, and a page's time runs from a navigation until its content is
shown. kubectl and tar are references. Each figure is the median of up to {MAX_RUN_COUNT} runs in
{REPEAT_SECONDS} s, so a longer one is a single run.
"""


def measure_median_seconds(function):
    durations = []
    while len(durations) < MAX_RUN_COUNT and sum(durations) < REPEAT_SECONDS:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def generate_job_name():
    return f"job-{uuid.uuid4().hex[:8]}"


def check_text(text, expected):
    """Raise if `expected` is not in `text`, so that a case that does nothing is not timed as fast."""
    if expected not in text:
        raise RuntimeError(f"expected {expected!r} in the output, which ends with {text[-2000:]!r}")


class Scenario:
    """The cases of one input size. Each `list_*_cases` returns functions by feature."""

    def __init__(self, cluster, url, size, directory, stack):
        self._cluster, self._url, self._size, self._directory = cluster, url, size, directory
        self._inputs = ClusterInputs(cluster, size)
        self._stack = stack

    def set_up(self, existing_node_count):
        """Create the inputs, and connect the clients."""
        cluster, size, stack = self._cluster, self._size, self._stack
        cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": size.name}})
        cluster.create_token("default", size.name)  # Pods need this ServiceAccount.
        with ThreadPoolExecutor() as executor:
            files_written = executor.submit(write_input_files, size, self._directory)
            executor.submit(self._inputs.create_objects, existing_node_count).result()
            files_written.result()
        logs = stack.enter_context(harness.FakeLogServer(cluster).serve_nodes([self._inputs.first_node]))
        logs.lines = build_log_lines(size)
        logs.ended.set()
        self._user = harness.User(cluster, size.name, [*harness.ALL_PERMISSIONS, "create pods"])
        self._client = stack.enter_context(Client(self._url, self._user.token, namespace=size.name))
        self._http = stack.enter_context(self._user.create_http_client(self._url))
        self._manifest = (self._directory / "job.yaml").read_text()
        wait_until(lambda: len(self._client.pods("train")) == size.worker_count, "the server's pod cache")
        wait_until(lambda: len(self._client.topology().nodes) == size.node_count, "the server's node cache")

    def list_cli_cases(self):
        def build_case(arguments, expected, env=None):
            return lambda: self._run_rackline(arguments, expected, env)

        def submit_job(options, expected="created"):
            return lambda: self._run_rackline(
                f"submit job.yaml --name={generate_job_name()} {options}", expected
            )

        def follow_job():
            self._finish_when_submitted(
                lambda name: self._run_rackline(f"submit job.yaml --name={name} --follow", "finished")
            )

        words = f"rackline describe -n {self._size.name} tr"
        completion_env = {"_RACKLINE_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "4"}
        script = REPORTING_SCRIPT.format(self._size.log_line_count)
        return {
            "Plan from a file": build_case("plan job.yaml --nodes=nodes.yaml", "Why"),
            "Plan": build_case("plan job.yaml -ojson", "workers"),
            "Validate": submit_job("--dry-run"),
            "Convert": build_case("convert kubeflow.yaml", "TrainingJob"),
            "Submit with `--set`": submit_job("--set=sync.fidelity=exact"),
            "Submit with `--code`": submit_job("--code=code"),
            "Submit with `--follow`": follow_job,
            "List": build_case("list", "train"),
            "Get": build_case("describe train", "Running"),
            "Diagnose": build_case("diagnose train", "SlowRank"),
            "Logs": build_case("logs train", "finished"),
            "Complete a name": build_case("", "train", completion_env),
            "Run": build_case("run --workers=1 -- cat train.log", "finished"),
            "Compare": build_case(
                ["compare", "--workers=1", "--", sys.executable, "-c", script], "EXACT LOSS"
            ),
        }

    def list_client_cases(self):
        client, manifest = self._client, self._manifest

        def create_job(name=None, **options):
            overrides = {"metadata.name": name or generate_job_name(), "sync.fidelity": "exact"}
            return client.create(manifest, overrides=overrides, **options)

        def follow_job(name):
            create_job(name)
            check_text(list(client.follow_logs(name))[-1], "finished")
            client.wait(name)

        return {
            "Plan": lambda: client.preview(manifest),
            "Submit with `--set`": create_job,
            "Submit with `--code`": lambda: create_job(code=self._directory / "code"),
            "Submit with `--follow`": lambda: self._finish_when_submitted(follow_job),
            "List": lambda: list(client.jobs()),
            "Get": lambda: (client.get("train"), client.pods("train"), client.plan("train")),
            "Diagnose": lambda: check_text(client.get("train").status.progress.diagnosis.bottleneck, "Slow"),
            "Logs": lambda: check_text(list(client.logs("train"))[-1], "finished"),
            "History": lambda: client.history("train"),
            "Nodes": client.topology,
        }

    def list_rest_cases(self):
        namespace_path = f"namespaces/{self._size.name}"
        job_path = f"{namespace_path}/trainingjobs/train"

        def get_paths(*paths):
            return lambda: [self._http.get(path).raise_for_status() for path in paths]

        def post_manifest(collection):
            return lambda: self._http.post(
                f"{namespace_path}/{collection}", content=self._manifest.replace("draft", generate_job_name())
            ).raise_for_status()

        return {
            "Plan": post_manifest("plans"),
            "Submit": post_manifest("trainingjobs"),
            "List": get_paths(f"{namespace_path}/trainingjobs?limit=500"),
            "Get": get_paths(job_path, f"{job_path}/pods", f"{job_path}/plan"),
            "Diagnose": get_paths(job_path),
            "Logs": get_paths(f"{job_path}/logs"),
            "History": get_paths(f"{job_path}/history"),
            "Nodes": get_paths("topology"),
        }

    def list_dashboard_cases(self, page):
        namespace = self._size.name

        def open_page(fragment, *selectors):
            # An unknown route first removes the previous page, whose elements could match `selectors`.
            for route, route_selectors in (("unknown", ["main > .empty"]), (fragment, selectors)):
                page.evaluate("route => { location.hash = `#/${route}`; }", route)
                wait_for_selectors(*route_selectors)

        def wait_for_selectors(*selectors):
            # Playwright's own waits back off to 500 ms, whereas this polls in every frame.
            script = "selectors => selectors.every(selector => document.querySelector(selector))"
            page.wait_for_function(script, arg=selectors)

        def post_manifest(button, selector):
            open_page(f"submit?namespace={namespace}", "textarea")
            page.get_by_label("Manifest text").fill(self._manifest.replace("draft", generate_job_name()))
            page.get_by_role("button", name=button, exact=True).dispatch_event("click")
            wait_for_selectors(selector)

        browser.sign_in(page, self._url, self._user.token)
        wait_for_selectors("header.top")
        job_selectors = "canvas", "[aria-label=Diagnosis]", ".domain button", "pre.log"
        return {
            "Plan": lambda: post_manifest("Preview", ".domain"),
            "Submit": lambda: post_manifest("Submit", "h1 + .pill"),
            "List": lambda: open_page(f"jobs?namespace={namespace}", "tbody a"),
            "Get": lambda: open_page(f"jobs/{namespace}/train", *job_selectors),
            "History": lambda: open_page(f"compare?jobs={namespace}/train", "canvas"),
            "Nodes": lambda: open_page("cluster", ".domain"),
        }

    def list_kubectl_cases(self):
        def build_case(arguments):
            return lambda: self._cluster.kubectl("-n", self._size.name, *arguments.split())

        first_pod = self._client.pods("train")[0].name
        return {
            "List": build_case("get trainingjobs"),
            "Logs": build_case(f"logs {first_pod}"),
            "Scale": build_case(f"scale trainingjob/sweep-0 --replicas={self._size.worker_count}"),
        }

    def list_tar_cases(self):
        return {"Submit with `--code`": lambda: self._run_command(["tar", "czf", "code.tgz", "code"])}

    def _run_rackline(self, arguments, expected, env=None):
        arguments = arguments.split() if isinstance(arguments, str) else arguments
        if arguments and arguments[0] not in ("convert", "run", "compare"):
            arguments = [*arguments, "-n", self._size.name]
        check_text(self._run_command([*harness.RACKLINE_COMMAND, *arguments], env), expected)

    def _run_command(self, command, env=None):
        """Run `command` in the input directory, and return its standard output."""
        env = self._cluster.env | {"KUBECONFIG": str(self._user.kubeconfig)} | (env or {})
        result = subprocess.run(command, cwd=self._directory, env=env, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{command} exited with {result.returncode}: {result.stderr[-2000:]}")
        return result.stdout

    def _finish_when_submitted(self, submit_and_follow):
        """Call `submit_and_follow(name)`, and end that job as soon as it exists."""
        name = generate_job_name()
        with ThreadPoolExecutor() as executor:
            following = executor.submit(submit_and_follow, name)
            body = wait_until(lambda: self._cluster.get("TrainingJob", name, self._size.name), interval=0.05)
            self._inputs.finish_job(body)
            following.result()


def measure_scenario(scenario, page):
    """Return the seconds of each case, by feature and interface."""
    case_factories = {
        "CLI": scenario.list_cli_cases,
        "Python client": scenario.list_client_cases,
        "REST": scenario.list_rest_cases,
        "kubectl": scenario.list_kubectl_cases,
        "tar": scenario.list_tar_cases,
        "Dashboard": lambda: scenario.list_dashboard_cases(page),
    }
    seconds_by_case = {}
    for interface, list_cases in case_factories.items():
        for feature, function in list_cases().items():
            seconds_by_case[feature, interface] = seconds = measure_median_seconds(function)
            print(f"{feature}, {interface}: {seconds:.3f} s", file=sys.stderr, flush=True)
    return seconds_by_case


def main():
    for package_directory in rackline.__path__:
        compileall.compile_dir(package_directory, quiet=1)  # As pip does, when it installs the package.
    seconds_by_size, node_count = {}, 0
    with (
        tempfile.TemporaryDirectory() as directory,
        ControlPlane(Path(directory)) as cluster,
        harness.open_browser(tools.find_chromium()) as chromium,
    ):
        cluster.scheduler.kill()  # Both would process every new node and pod.
        cluster.controllers.kill()
        cluster.create(build_crd())
        wait_until(lambda: cluster.http.get(cluster.get_resource_path("TrainingJob")).is_success, "the CRD")
        with harness.start_api_service(cluster, Path(directory)) as api:
            for size in SIZES:
                with ExitStack() as stack:
                    scenario = Scenario(cluster, api.url, size, Path(directory, size.name), stack)
                    scenario.set_up(node_count)
                    page = stack.enter_context(chromium.new_context()).new_page()
                    seconds_by_size[size.name] = measure_scenario(scenario, page)
                node_count = size.node_count
    cases = list(seconds_by_size[SIZES[0].name])
    features = [feature for feature, _ in cases]
    rows = [
        {"Feature": feature, "Interface": interface}
        | {
            f"{name.capitalize()}, ms": f"{seconds_by_case[feature, interface] * 1000:,.0f}"
            for name, seconds_by_case in seconds_by_size.items()
        }
        for feature, interface in sorted(cases, key=lambda case: features.index(case[0]))
    ]
    publish_results(
        "interfaces",
        title="Each feature through each interface",
        method=" ".join(METHOD_DESCRIPTION.split()),
        rows=rows,
    )


if __name__ == "__main__":
    main()
