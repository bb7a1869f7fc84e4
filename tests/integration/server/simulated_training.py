"""Simulates the kubelets and the training processes of a job that the real operator runs."""

import math
import time
from contextlib import contextmanager

from rackline.lifecycle.children import read_plan
from rackline.plan import Progress, RankProgress, Sample
from rackline.plan.progress import Measurements, StepTiming, Traffic
from tests.cluster import wait_until
from tests.integration.operator.harness import serve_progress

BANDWIDTH_LABELS = {"rackline.dev/nic-bandwidth": "25G", "rackline.dev/uplink-bandwidth": "2G"}


class SimulatedTraining:
    def __init__(self, nodes, namespace, name, workers):
        """Wait until the job's pods are bound."""
        self.nodes, self.cluster, self.namespace, self.name = nodes, nodes.cluster, namespace, name
        self.step, self.start_time = 0, time.time() - 60
        wait_until(
            lambda: sum("nodeName" in pod["spec"] for pod in self.list_pods()) >= workers, "bound pods", 300
        )
        stored = self.cluster.list(
            "ConfigMap", namespace, f"rackline.dev/job={name},rackline.dev/content=plan"
        )
        self.plan = max(map(read_plan, stored), key=lambda plan: plan.attempt)

    def list_pods(self):
        pods = self.cluster.list("Pod", self.namespace, f"rackline.dev/job={self.name}")
        return sorted(pods, key=lambda pod: int(pod["metadata"]["labels"]["rackline.dev/index"]))

    def get_status(self):
        return self.cluster.get("TrainingJob", self.name, self.namespace).get("status", {})

    @contextmanager
    def run(self):
        """Start the pods. Until the context exits, the first worker serves the progress at `step`."""
        pods = self.list_pods()
        with serve_progress(pods[0], lambda: self.build_progress().to_json()):
            for pod in pods:
                self.nodes.start_pod(pod)
            wait_until(lambda: self.get_status().get("phase") == "Running", "the job to run", 300)
            yield self

    def advance_to_step(self, step):
        self.step = step
        wait_until(lambda: self.get_status().get("progress", {}).get("step") == step, f"step {step}")

    def complete_pods(self):
        for pod in self.list_pods():
            self.nodes.terminate_pod(pod, message=self.build_progress(sample_count=3).to_json())

    def build_progress(self, sample_count=256):
        history = [
            Sample(step, self.start_time + step / 10, 0.12 + math.sin(step) / 200, 2 + 2.5 / (1 + step / 20))
            for step in range(1, self.step + 1)
        ]
        return Progress(
            token=self.plan.token,
            attached=True,
            route=self.plan.route,
            step=self.step,
            step_seconds=0.12,
            network_wait=0.25,
            first_step_at=history[0].time if history else None,
            last_step_at=history[-1].time if history else None,
            loss=history[-1].loss if history else None,
            traffic=(
                Traffic("node", self.step << 24, self.step << 23),
                Traffic("rack", self.step << 23, self.step << 20),
            ),
            measurements=Measurements({"rack": 1.9e9}, 3.4, 0.18, 0.6, native_step_measured=True),
            ranks=(RankProgress(0, self.step, timing=StepTiming(0.12, 0.03, 0.002)),),
            history=tuple(history[-sample_count:]),
        )
