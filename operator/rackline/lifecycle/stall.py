"""Distinguishes a stalled job from one that is compiling, evaluating or saving between steps."""

from rackline.lifecycle.failure import Fault
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.root_cause import describe_pod
from rackline.lifecycle.snapshot import Clock, JobSnapshot, ProgressReport
from rackline.plan import Progress, RankProgress
from rackline.spec.labels import PodRole
from rackline.spec.status import FailureCause, Phase


def is_stall_suspected(progress: Progress, timeout_seconds: int) -> bool:
    """Return whether one worker's `progress` justifies polling all the other workers."""
    return timeout_seconds > 0 and any(rank.step_age > timeout_seconds / 2 for rank in progress.ranks)


def detect_stall(snapshot: JobSnapshot, clock: Clock) -> Fault | None:
    """Return a fault that names the rank or pod that has blocked the job for stallTimeoutSeconds, if any."""
    timeout_seconds = snapshot.job.spec.stall_timeout_seconds
    if not timeout_seconds or snapshot.job.status.phase != Phase.RUNNING:
        return None
    workers = [pod for pod in snapshot.current_pods if pod.role == PodRole.WORKER and not pod.container_exit]
    ranks: list[tuple[RankProgress, Pod]] = []
    unreachable: list[tuple[float, Pod]] = []
    for pod in workers:
        report = snapshot.progress_reports.get(pod.name, ProgressReport())
        if report.unreachable_since is not None:
            unreachable.append((report.unreachable_since, pod))
        elif progress := snapshot.get_current_progress(pod):
            ranks += [(rank, pod) for rank in progress.ranks]

    for rank, pod in ranks:
        if min(rank.silent_seconds, rank.idle_seconds) >= timeout_seconds:
            return _build_rank_fault(rank, pod, f"has been frozen for {rank.silent_seconds:.0f} s")
    if len({pod.name for _, pod in (*ranks, *unreachable)}) < len(workers):
        return None  # A worker without a report may be making progress.
    # If no worker responds, the operator is partitioned. Before the first step, any delay is allowed.
    if not any(rank.step for rank, _ in ranks):
        return None
    if not all(_is_inactive(rank, timeout_seconds) for rank, _ in ranks):
        return None

    if unreachable:
        since, pod = min(unreachable, key=lambda entry: entry[0])
        if not clock.has_reached(since + timeout_seconds):
            return None
        message = (
            f"{describe_pod(pod)} has been unreachable for {snapshot.now - since:.0f} s, "
            "and the other workers are blocked"
        )
        return Fault(FailureCause.STALLED, message, pod, is_pod_unreachable=True)
    if len(workers) < snapshot.job.worker_count and not any(rank.waiting for rank, _ in ranks):
        return None  # Training has ended, and the remaining workers block no collective.
    rank, pod = min(ranks, key=lambda entry: (entry[0].waiting, entry[0].step, entry[0].rank))
    if rank.waiting:
        return _build_rank_fault(rank, pod, f"has been in one gradient exchange for {rank.step_age:.0f} s")
    return _build_rank_fault(rank, pod, f"has done no work for {rank.idle_seconds:.0f} s")


def _is_inactive(rank: RankProgress, timeout_seconds: int) -> bool:
    """Return whether `rank` has been inactive for `timeout_seconds`.

    CPU time is ignored inside a collective, which may busy-wait.
    """
    return rank.step_age >= timeout_seconds and (rank.waiting or rank.idle_seconds >= timeout_seconds)


def _build_rank_fault(rank: RankProgress, pod: Pod, description: str) -> Fault:
    message = f"{describe_pod(pod)} stalled: rank {rank.rank} {description}, at step {rank.step}"
    return Fault(FailureCause.STALLED, message, pod)
