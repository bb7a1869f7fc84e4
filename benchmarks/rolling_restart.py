"""On real kubelets: a job whose setup step fails in a reused pod gets new pods and keeps its state."""

import re
import tempfile
import time
from pathlib import Path

from benchmarks.results import Target, publish_results
from tests.cluster.client import Object
from tests.cluster.kubelet_cluster import KubeletCluster
from tests.cluster.training import (
    AppliedJob,
    build_pod_template,
    build_training_job,
    install_chart,
    read_pod_log,
)
from tests.integration.recovery.test_rolling_restart import SCRIPT, SETUP_COMMAND, STEP_COUNT

CASES = (
    (2, "none", "killed process"),
    (1, "none", "killed process"),
    (2, "scheduler", "deleted pod"),
    (1, "scheduler", "killed process"),
)
"""The number of workers, `placement.delegate` and the fault."""


def list_running_pods(job: AppliedJob) -> list[Object]:
    return job.cluster.list("Pod", job.namespace, fields="status.phase=Running")


def find_starts(job: AppliedJob, pods: list[Object]) -> list[tuple[int, ...]]:
    """Return the rank, the step and the counter's value from each `start` line in the logs of `pods`."""
    log = "".join(read_pod_log(job.cluster, pod) for pod in pods)
    return sorted(tuple(map(int, row)) for row in re.findall(r"rank=(\d+) step=(\d+) value=(\d+)", log))


def measure_case(cluster: KubeletCluster, worker_count: int, delegate: str, fault: str) -> dict[str, object]:
    """Run one job through `fault`, and return its table row."""
    namespace = cluster.create_namespace()
    template = build_pod_template(cluster, [*SETUP_COMMAND, "python", "-c", SCRIPT])
    template["spec"]["terminationGracePeriodSeconds"] = 3
    template["spec"]["containers"][0]["env"] = [{"name": "RACKLINE_STATE_INTERVAL", "value": "1"}]
    manifest = build_training_job(template, worker_count, maxRestarts=1, placement={"delegate": delegate})
    job = AppliedJob(cluster, namespace, manifest)
    job.wait_until(lambda: job.status.get("progress", {}).get("step") == STEP_COUNT, "the last step")
    old_names, started_at = [pod["metadata"]["name"] for pod in job.list_pods()], time.monotonic()
    if fault == "deleted pod":
        cluster.delete("Pod", old_names[0], namespace)
    else:
        job.signal_script(0, "KILL")

    def find_new_starts() -> list[tuple[int, ...]]:
        new_pods = [pod for pod in list_running_pods(job) if pod["metadata"]["name"] not in old_names]
        return find_starts(job, new_pods)

    job.wait_until(lambda: len(find_new_starts()) == worker_count, "the start of each rank in a new pod")
    expected_starts = [(rank, STEP_COUNT, STEP_COUNT * (1 + rank)) for rank in range(worker_count)]
    row = {
        "Workers": worker_count,
        "Placed by": "Rackline" if delegate == "none" else "kube-scheduler",
        "Fault": fault,
        "Fault to restored state, s": f"{time.monotonic() - started_at:.0f}",
        "State kept": "yes" if find_new_starts() == expected_starts else "no",
    }
    print(row, flush=True)
    cluster.delete_namespace(namespace)
    return row


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="rackline-cluster-") as directory,
        KubeletCluster(Path(directory), racks=(0, 2)) as cluster,
    ):
        install_chart(cluster, "operator.progressSeconds=1")
        rows = [measure_case(cluster, *case) for case in CASES]
    kept_count = sum(row["State kept"] == "yes" for row in rows)
    publish_results(
        "rolling_restart",
        title="Rolling restarts, on real kubelets",
        method=(
            "Two kubelets with containerd share this machine, and one worker fits on each. The command "
            "creates a directory, which fails in a reused pod, and then keeps a different counter on each "
            "rank with TrainingState. The time runs from the fault until every rank has restored its counter "
            "in a new pod. It includes two restarts in place and their backoff. Each row is one run."
        ),
        rows=rows,
        targets=[
            Target(
                "Rolling restarts that keep the state",
                f"{len(rows)} of {len(rows)}",
                f"{kept_count} of {len(rows)}",
                kept_count == len(rows),
            )
        ],
    )


if __name__ == "__main__":
    main()
