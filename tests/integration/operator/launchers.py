"""The launcher's real endpoint on the address of each simulated pod. Only the processes are simulated."""

import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx

from rackline.lifecycle import children
from rackline.plan import Progress
from rackline.worker.control import ControlChannel
from rackline.worker.endpoint import Endpoint
from tests.cluster import ApiError, get_pod_address
from tests.integration.operator.harness import get_label, get_name


class SimulatedLauncher:
    """Enters a generation as soon as a directive starts it, and takes ten steps a second from 0."""

    def __init__(self, pod, plan, notify_first_worker):
        self.pod, self.plan, self._notify_first_worker = pod, plan, notify_first_worker
        self.directives = []
        self.has_snapshot = False
        self.channel = ControlChannel(plan, self._apply_directive)
        self._started_at, self._failure = time.time(), {}
        self._server = Endpoint(self.get_progress, self.channel).start_server(
            get_pod_address(pod), plan.get_launcher_address(0)[1]
        )

    def fail(self, exit_code=1, **fields):
        self._failure = {"exit_code": exit_code, "failed_at": time.time(), **fields}
        self._notify_first_worker(self.plan)

    def stop(self):
        threading.Thread(target=lambda: (self._server.shutdown(), self._server.server_close())).start()

    def _apply_directive(self):
        self.directives.append(directive := self.channel.directive)
        if directive.should_start:
            self._started_at, self._failure = time.time(), {}
            self.plan = replace(directive.plan or self.plan, generation=directive.generation)
            threading.Thread(target=self._notify_first_worker, args=(self.plan,)).start()

    def get_progress(self):
        generation, now = self.plan.generation, time.time()
        return Progress(
            token=self.plan.token,
            generation=generation,
            step=1 + int(10 * (now - self._started_at)),
            step_seconds=0.1,
            resumed_step=0,
            has_snapshot=self.has_snapshot,
            first_step_at=self._started_at,
            last_step_at=now,
            **self._failure,
        )


class SimulatedLaunchers:
    """Maps the name of each running worker pod in `namespace` to its launcher."""

    def __init__(self, cluster, namespace):
        self._cluster, self._namespace = cluster, namespace
        self.by_pod = {}

    def sync_pods(self):
        pods = {
            get_name(pod): pod
            for pod in self._cluster.list("Pod", self._namespace, "rackline.dev/role=worker")
            if pod["status"]["phase"] == "Running"
        }
        for name in self.by_pod.keys() - pods.keys():
            self.by_pod.pop(name).stop()
        for name in pods.keys() - self.by_pod.keys():
            volume = next(item for item in pods[name]["spec"]["volumes"] if item["name"] == "rackline-plan")
            if config_map := self._cluster.get("ConfigMap", volume["configMap"]["name"], self._namespace):
                plan = children.read_plan(config_map)
                assert plan.generation == int(get_label(pods[name], "generation"))
                self.by_pod[name] = SimulatedLauncher(pods[name], plan, self._notify_first_worker)

    def _notify_first_worker(self, plan):
        if launcher := self.by_pod.get(plan.workers[0].pod):
            launcher.channel.add_notification()


@contextmanager
def simulate_launchers(cluster, namespace):
    launchers, stop_event = SimulatedLaunchers(cluster, namespace), threading.Event()

    def sync_until_stopped():
        while not stop_event.wait(0.1):
            with suppress(httpx.HTTPError, ApiError):  # The API server is restarting.
                launchers.sync_pods()

    thread = threading.Thread(target=sync_until_stopped)
    thread.start()
    try:
        yield launchers
    finally:
        stop_event.set()
        thread.join()
        for launcher in launchers.by_pod.values():
            launcher.stop()
