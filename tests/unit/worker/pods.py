"""Runs the launcher as a pod does: from a copied runtime, with only the given environment."""

import gzip
import subprocess
import sys
import urllib.request
from dataclasses import replace
from pathlib import Path

from rackline.plan import Progress
from rackline.plan.progress import get_progress_port
from rackline.worker import injection
from rackline.worker.references import defer_rank_references
from tests.cluster import find_free_port
from tests.cluster.images import STARTUP_DIRECTORY
from tests.plans import build_placed_plan

BARE_PYTHON = Path(sys.executable).resolve()
"""The interpreter outside the virtual environment, which has neither Rackline nor torch."""
TORCH_ENV = {
    "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    "PYTHONPATH": str(STARTUP_DIRECTORY),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
TOKEN = "job-uid/0/gang-digest"
"""In the format that the operator uses."""


class PodProcess(subprocess.Popen):
    """A launcher whose standard output is a pipe, and whose standard error goes to a file."""

    def __init__(self, arguments, pod_directory, **options):
        self.pod_directory = pod_directory
        with (pod_directory / "stderr").open("w") as stderr:
            super().__init__(arguments, stdout=subprocess.PIPE, stderr=stderr, text=True, **options)

    def read_termination_message(self):
        return (self.pod_directory / "termination-log").read_text()

    def read_final_progress(self):
        return Progress.from_json(self.read_termination_message())

    def read_stderr(self):
        return (self.pod_directory / "stderr").read_text()

    def wait_for_lines(self):
        """Return the lines of standard output, once the pod has succeeded."""
        output, _ = self.communicate(timeout=240)
        assert self.returncode == 0, self.read_stderr()
        return output.splitlines()


class PodFactory:
    """Starts pods of one job in `directory`, and stops them when the context exits."""

    def __init__(self, runtime_directory, directory):
        self.runtime_directory, self.directory, self.processes = runtime_directory, directory, []
        self.progress_port = find_free_port()
        (directory / "bin").mkdir()
        (directory / "bin" / "python").symlink_to(BARE_PYTHON)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self.processes:
            pod.terminate()
        for pod in self.processes:
            pod.communicate(timeout=60)

    def start_pod(self, command, index=0, workers=1, token=TOKEN, env=(), plan=None, **plan_fields):
        plan = plan or build_placed_plan((workers,), **plan_fields)
        plan = replace(plan, port=self.progress_port - get_progress_port(0), token=token)
        pod_directory = self.directory / f"pod{len(self.processes)}"
        pod_directory.mkdir()
        (pod_directory / injection.PLAN_KEY).write_bytes(gzip.compress(plan.to_json().encode()))
        arguments = [
            word.replace(injection.RUNTIME_DIR, str(self.runtime_directory)).replace(
                injection.PLAN_DIR, str(pod_directory)
            )
            for word in injection.build_launcher_command(command)
        ]
        arguments += ["--host", "127.0.0.1", "--termination-log", pod_directory / "termination-log"]
        arguments += ["--port", str(find_free_port() if index else self.progress_port)]
        arguments += ["--", *defer_rank_references({"command": command})["command"]]
        variables = {"PATH": f"{self.directory}/bin:/usr/bin:/bin", "RACKLINE_INDEX": str(index), **dict(env)}
        self.processes.append(PodProcess(arguments, pod_directory, env=variables, cwd=self.directory))
        return self.processes[-1]

    def start_gang(self, command, workers=2, **options):
        return [self.start_pod(command, index, workers, **options) for index in range(workers)]

    def fetch_progress(self):
        """Return the first pod's Progress, or None if it is not listening."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return Progress.from_json(opener.open(f"http://127.0.0.1:{self.progress_port}/progress").read())
        except OSError:
            return None
