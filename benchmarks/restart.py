"""On real kubelets: the time from `kill -9` of a worker to the next step, against two stock options."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.kubelets import TRAINING_COMMAND, build_indexed_job, find_log_timestamps
from benchmarks.results import Target, format_spread, publish_results
from rackline.worker.fork_server import PRELOAD_DELAY_SECONDS
from tests.cluster import wait_until
from tests.cluster.client import Object
from tests.cluster.kubelet_cluster import KubeletCluster
from tests.cluster.training import (
    SHARED_MOUNT,
    build_pod_template,
    build_training_job,
    describe_namespace,
    install_chart,
    read_pod_log,
    signal_script,
)

WORKER_COUNT = 2
SCRIPT_ARGUMENTS = [
    *TRAINING_COMMAND[1:],
    *("--steps=100000", f"--checkpoint-dir={SHARED_MOUNT}", "--checkpoint-every=5"),
]
TRAINING_SECONDS = 7
"""Before each kill. Rackline imports torch for the next restart during this time."""
RACKLINE_ROW_LABEL = "TrainingJob, restart in place"


def build_rackline_job(cluster: KubeletCluster, directory: Path) -> Object:
    template = build_pod_template(cluster, ["python", *SCRIPT_ARGUMENTS], directory)
    return build_training_job(template, WORKER_COUNT, maxRestarts=100)


def build_new_pods_job(cluster: KubeletCluster, directory: Path) -> Object:
    # Under a shell, because a container's first process cannot be killed from inside it.
    command = ["sh", "-c", 'trap "exit 143" TERM; python "$@" & wait $!', "sh", *SCRIPT_ARGUMENTS]
    template = build_pod_template(cluster, command, directory)
    # With a limit for each index, the Job's backoff counts only that index's failures.
    return build_indexed_job(template, WORKER_COUNT, backoffLimitPerIndex=100)


def build_torchrun_job(cluster: KubeletCluster, directory: Path) -> Object:
    # With the agents' shared store, restarted ranks would read the addresses of their predecessors.
    script = (
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 exec python -m torch.distributed.run "
        f"--nnodes={WORKER_COUNT} --max-restarts=100 --rdzv-backend=c10d --rdzv-endpoint=job-0.job:29400 "
        '--rdzv-conf=is_host=$(( RANK == 0 )) --local-addr=job-$RANK.job "$@"'
    )
    command = ["sh", "-c", script, "sh", *SCRIPT_ARGUMENTS]
    return build_indexed_job(build_pod_template(cluster, command, directory), WORKER_COUNT)


def measure_restarts(cluster: KubeletCluster, manifest: Object, kill_count: int) -> list[float]:
    """Run `manifest`, and return the seconds from each kill to the end of the next step."""
    namespace = cluster.create_namespace()
    cluster.kubectl("apply", "-n", namespace, "-f", "-", input=json.dumps(manifest))

    def list_running_pods() -> list[Object]:
        pods = cluster.list("Pod", namespace, fields="status.phase=Running")
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])

    def find_first_step(since: float) -> float | None:
        """Return the time of the first step of a script that started after `since`."""
        log = "".join(read_pod_log(cluster, pod, timestamps=True) for pod in list_running_pods())
        start_time = min(
            (start for start in find_log_timestamps("training", log) if start > since), default=0
        )
        step_times = find_log_timestamps(r"step \d+ loss", log)
        return min((step for step in step_times if 0 < start_time < step), default=None)

    def wait_for_first_step(since: float) -> float:
        return wait_until(
            lambda: find_first_step(since), lambda: describe_namespace(cluster, namespace), 120, interval=0.5
        )

    wait_for_first_step(0)
    time.sleep(PRELOAD_DELAY_SECONDS)  # Rackline does not preload torch during a job's first steps.
    durations = []
    for _ in range(kill_count):
        time.sleep(TRAINING_SECONDS)
        kill_time = signal_script(cluster, list_running_pods()[-1], "KILL")
        durations.append(wait_for_first_step(kill_time) - kill_time)
    cluster.delete_namespace(namespace)
    return durations


def measure_options(cluster: KubeletCluster, directory: str, kill_count: int) -> dict[str, list[float]]:
    """Return the restart times of each option. A Job doubles its delay, so it gets only one kill."""
    options = {
        RACKLINE_ROW_LABEL: (build_rackline_job, kill_count),
        "torchrun --max-restarts": (build_torchrun_job, kill_count),
        "Indexed Job, new pods": (build_new_pods_job, 1),
    }
    durations = {}
    for name, (build_manifest, count) in options.items():
        manifest = build_manifest(cluster, Path(tempfile.mkdtemp(dir=directory)))
        durations[name] = measure_restarts(cluster, manifest, count)
        print(name, durations[name], flush=True)
    return durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=3, help="for each option that restarts in place")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="rackline-cluster-") as directory,
        KubeletCluster(Path(directory), racks=(0, 2)) as cluster,
    ):
        install_chart(cluster)
        durations = measure_options(cluster, directory, options.kills)
    medians = {name: statistics.median(values) for name, values in durations.items()}
    seconds = medians.pop(RACKLINE_ROW_LABEL)
    speedup = min(medians.values()) / seconds
    publish_results(
        "restart",
        title="From a killed worker to the next step, on real kubelets",
        method=(
            f"Two kubelets with containerd share this machine. Each option runs the example character "
            f"transformer on {WORKER_COUNT} pods, with the same image and a checkpoint every 5 steps. After "
            f"a warm-up of {PRELOAD_DELAY_SECONDS} s, a script gets SIGKILL after each {TRAINING_SECONDS} s "
            "of training. The time runs until the "
            "log shows the first step of the restarted script: the median and extremes. torchrun uses the "
            "c10d rendezvous. The Indexed Job waits 10 s before it replaces a pod, and longer after "
            "each further failure, so only its first failure is timed."
        ),
        rows=[
            {"Option": name, "Kills": len(values), "Kill to next step, s": format_spread(values, digits=2)}
            for name, values in durations.items()
        ],
        targets=[
            Target(
                "Restart, against the fastest stock option", "at least 3x", f"{speedup:.1f}x", speedup >= 3
            ),
            Target("Kill to next step", "at most 2 s", f"{seconds:.2f} s", seconds <= 2),
        ],
    )


if __name__ == "__main__":
    main()
