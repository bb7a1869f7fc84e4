"""Builders for jobs, pods and snapshots in any state."""

from dataclasses import replace

from rackline.lifecycle import ContainerExit, JobSnapshot, Pod, compute_decision, names
from rackline.lifecycle.launch import assign_hostnames
from rackline.lifecycle.phases import to_datetime
from rackline.plan.progress import has_peer_loss_error
from rackline.spec import TrainingJob
from tests.integration.operator.harness import build_manifest
from tests.plans import build_placed_plan

NOW = 1_800_000_000.0
PEER_LOSS_ERROR = "RuntimeError: Connection reset by peer"


def build_job(workers=2, **spec):
    body = build_manifest(workers=workers, **spec)
    body["metadata"] |= {"uid": "uid", "generation": 1}
    return TrainingJob.model_validate(body)


def with_status(job, **fields):
    return job.model_copy(update={"status": job.status.model_copy(update=fields)})


def build_running_snapshot(workers=2, status=None, **spec):
    """Return the snapshot of a job that started 60 s ago, with worker i on node n<i>."""
    job, start_time = build_job(workers, **spec), to_datetime(NOW - 60)
    fields = {"phase": "Running", "pod_count": workers, "gang_digest": job.spec.compute_gang_digest()}
    fields |= {"start_time": start_time, "attempt_start_time": start_time, "observed_generation": 1}
    job = with_status(job, **fields | (status or {}))
    attempt = job.status.attempt
    pods = [
        Pod(names.get_pod_name(job, "worker", i), "worker", i, attempt, f"n{i}", has_started=True)
        for i in range(workers)
    ]
    return JobSnapshot(job, NOW, pods, assign_hostnames(job, build_placed_plan((workers,))))


def update_pod(snapshot, index, **fields):
    return replace(
        snapshot,
        pods=[
            replace(pod, **fields) if position == index else pod for position, pod in enumerate(snapshot.pods)
        ],
    )


def exit_pod(snapshot, index, code, seconds_ago=0.0, log="", is_terminated=True):
    return update_pod(
        snapshot,
        index,
        is_terminated=is_terminated,
        container_exit=ContainerExit(
            code, snapshot.now - seconds_ago, snapshot.now, "train", has_lost_peer=has_peer_loss_error(log)
        ),
    )


def store_decision(snapshot, elapsed_seconds=0.0):
    """Return `snapshot` with its Decision's status stored, and its time advanced by `elapsed_seconds`."""
    return replace(
        snapshot,
        job=snapshot.job.model_copy(update={"status": compute_decision(snapshot).status}),
        now=snapshot.now + elapsed_seconds,
    )
