"""On real kubelets: the time from `kubectl apply` to a trained model."""

import json
import re
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from benchmarks.results import Target, format_spread, publish_results
from tests.cluster import wait_until
from tests.cluster.client import Object
from tests.cluster.kubelet_cluster import KubeletCluster
from tests.cluster.training import (
    build_pod_template,
    build_training_job,
    describe_namespace,
    install_chart,
    parse_final_loss,
    read_pod_log,
)

TRAINING_COMMAND = ["python", "workloads/examples/char_lm.py", "--log-every=1"]
STEP_COUNT = 200
WORKER_COUNT = 4


@dataclass(frozen=True)
class TrainingRun:
    apply_time: float
    log: str
    racks: str
    uplink_bytes: int

    @property
    def duration_seconds(self) -> float:
        return find_log_timestamps("final validation loss", self.log)[0] - self.apply_time

    def format_row(self, name: str) -> dict[str, object]:
        step_times = find_log_timestamps(r"step \d+ loss", self.log)
        return {
            "Submitted as": name,
            "Racks of ranks 0-3": self.racks,
            "Apply to first step, s": f"{step_times[0] - self.apply_time:.1f}",
            "Step, ms": format_spread([later - earlier for earlier, later in pairwise(step_times)], 1000),
            "Apply to final loss, s": f"{self.duration_seconds:.1f}",
            "Validation loss": f"{parse_final_loss(self.log):.4f}",
            "Uplinks, MB": f"{self.uplink_bytes / 1e6:.0f}",
        }


def find_log_timestamps(pattern: str, log: str) -> list[float]:
    return [
        datetime.fromisoformat(timestamp).timestamp()
        for timestamp in re.findall(rf"(?m)^(\S+) {pattern}", log)
    ]


def build_indexed_job(template: Object, worker_count: int = WORKER_COUNT, **job_fields: object) -> Object:
    """Return the baseline: an Indexed Job and a headless Service that run `template` without Rackline."""
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    static_env = {
        "WORLD_SIZE": worker_count,
        "MASTER_ADDR": "job-0.job",
        "MASTER_PORT": 29500,
        "OMP_NUM_THREADS": 1,
    }
    template["spec"] |= {"subdomain": "job", "restartPolicy": "Never"}
    template["spec"]["containers"][0]["env"] = [
        {"name": "RANK", "valueFrom": index},
        *({"name": name, "value": str(value)} for name, value in static_env.items()),
    ]
    job = {
        "completionMode": "Indexed",
        "completions": worker_count,
        "parallelism": worker_count,
        **job_fields,
        "template": template,
    }
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": "job"}}
    items = [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "job"}, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": job},
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def run_training(cluster: KubeletCluster, manifest: Object, bind_in_rack_order: bool = False) -> TrainingRun:
    namespace = cluster.create_namespace()

    def list_pods_if_complete() -> list[Object]:
        pods = sorted(cluster.list("Pod", namespace), key=lambda pod: pod["metadata"]["name"])
        return pods if len(pods) == WORKER_COUNT else []

    initial_uplink_bytes, apply_time = cluster.network.read_uplink_bytes(), time.time()
    cluster.kubectl("apply", "-n", namespace, "-f", "-", input=json.dumps(manifest))
    pods = wait_until(list_pods_if_complete, "the pods")
    if bind_in_rack_order:
        for pod, node in zip(pods, cluster.nodes, strict=True):
            binding = {
                "metadata": {"name": pod["metadata"]["name"]},
                "target": {"kind": "Node", "name": node},
            }
            cluster.request("POST", cluster.get_resource_path("Binding", None, namespace), json=binding)
    wait_until(
        lambda: "final validation loss" in read_pod_log(cluster, pods[0]),
        lambda: describe_namespace(cluster, namespace),
        timeout=1200,
        interval=1,
    )
    racks = " ".join(str(cluster.nodes[pod["spec"]["nodeName"]].rack) for pod in list_pods_if_complete())
    run = TrainingRun(
        apply_time,
        read_pod_log(cluster, pods[0], timestamps=True),
        racks,
        cluster.network.read_uplink_bytes() - initial_uplink_bytes,
    )
    cluster.delete_namespace(namespace)
    return run


def benchmark_training(cluster: KubeletCluster) -> None:
    def build_template(**pod_fields: object) -> Object:
        return {
            "spec": build_pod_template(cluster, [*TRAINING_COMMAND, f"--steps={STEP_COUNT}"])["spec"]
            | pod_fields
        }

    # The first pods on a node read torch from disk, so warm the page cache first.
    run_training(cluster, build_indexed_job(build_pod_template(cluster, [*TRAINING_COMMAND, "--steps=1"])))
    rackline_run = run_training(cluster, build_training_job(build_template(), WORKER_COUNT))
    rack_order_run = run_training(
        cluster, build_indexed_job(build_template(schedulerName="this-benchmark")), bind_in_rack_order=True
    )
    default_scheduler_run = run_training(cluster, build_indexed_job(build_template()))
    runs = {
        "Indexed Job, default scheduler": default_scheduler_run,
        "Indexed Job, in rack order": rack_order_run,
        "TrainingJob": rackline_run,
    }
    speedup, relative_loss_increase = (
        rack_order_run.duration_seconds / rackline_run.duration_seconds,
        parse_final_loss(rackline_run.log) / parse_final_loss(rack_order_run.log) - 1,
    )
    publish_results(
        "kubelets",
        title="From kubectl apply to a trained model, on real kubelets",
        method=(
            "Four kubelets with containerd share this machine, in two racks with 2 Gbit/s NICs and "
            "100 Mbit/s uplinks shaped by `tc`. Each run uses the same image and script: the example "
            f"character transformer, for {STEP_COUNT} steps. The target is plain DDP's validation loss after "
            "those steps, plus 1%. The TrainingJob has default settings. Each row is one run, and the "
            "default scheduler's placement varies between runs. A step is the median, with the 10th and "
            "90th percentiles. Start-up is the floor that no row can beat, and weighs more in so short a "
            "job than in a real one."
        ),
        rows=[run.format_row(name) for name, run in runs.items()],
        targets=[
            Target("Apply to final loss, against rack order", "at least 2x", f"{speedup:.1f}x", speedup >= 2),
            Target(
                "Validation loss",
                "within 1% of DDP's",
                f"{relative_loss_increase:+.2%}",
                relative_loss_increase <= 0.01,
            ),
        ],
    )


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="rackline-cluster-") as directory,
        KubeletCluster(Path(directory), is_shaped=True) as cluster,
    ):
        install_chart(cluster)
        benchmark_training(cluster)


if __name__ == "__main__":
    main()
