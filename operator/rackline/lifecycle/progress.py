"""Summarizes the Plan and the workers' progress reports for the status."""

from rich.filesize import decimal

from rackline.lifecycle.diagnosis import PlacedRank, diagnose_step, get_network_wait
from rackline.lifecycle.pod import Pod
from rackline.lifecycle.snapshot import JobSnapshot
from rackline.plan import Plan, Progress
from rackline.plan.cost import with_native_all_reduce
from rackline.plan.progress import Measurements, sum_traffic
from rackline.plan.routes import is_route_permitted
from rackline.spec.diagnosis import LevelBandwidth
from rackline.spec.labels import PodRole
from rackline.spec.status import (
    Display,
    LevelSummary,
    LevelTraffic,
    Phase,
    PlanSummary,
    ProgressSummary,
    Status,
)

_MAX_BYTES = 2**63 - 1
"""The limit of a byte counter, since the API server stores 64-bit integers."""
_MAX_SPEEDUP = 1e6
"""The speedup limit, which keeps the quotient of two untrusted numbers finite."""
_NO_COMMAND_REASON = (
    "The first container has no command for the launcher to wrap, so the runtime is not attached."
)


def sort_workers_by_rank(snapshot: JobSnapshot) -> list[Pod]:
    """Return the current worker pods in rank order, or in index order if there is no Plan yet."""
    plan = snapshot.current_plan
    ranks = {member.index: rank for rank, member in enumerate(plan.workers)} if plan else {}
    workers = [pod for pod in snapshot.current_pods if pod.role == PodRole.WORKER]
    return sorted(workers, key=lambda pod: ranks.get(pod.index, pod.index))


def get_latest_progress(snapshot: JobSnapshot, pod: Pod) -> Progress | None:
    """Return the Progress in the pod's termination message, or else the last one polled."""
    if pod.container_exit and pod.container_exit.progress:
        return pod.container_exit.progress
    report = snapshot.progress_reports.get(pod.name)
    return report.progress if report else None


def update_progress(status: Status, snapshot: JobSnapshot, new_plan: Plan | None) -> Status:
    """Return `status` with `progress` and `plan` updated. Each is kept until newer data is available."""
    job, plan = snapshot.job, new_plan or snapshot.current_plan
    workers = [(pod, get_latest_progress(snapshot, pod)) for pod in sort_workers_by_rank(snapshot)]
    reports = [report for _, report in workers if report]
    if reports and (reports[0].step or reports[0].attached is not None or reports[0].loss is not None):
        ranks = [(rank, pod.node) for pod, report in workers if report for rank in report.ranks]
        status = status.replace(progress=_summarize_progress(reports, ranks, plan, status.progress))
    elif status.phase == Phase.RUNNING and not job.has_launcher:
        status = status.replace(progress=ProgressSummary(attached=False, reason=_NO_COMMAND_REASON))

    route = reports[0].route if reports else None
    if plan and route and is_route_permitted(plan, route):
        return status.replace(plan=_summarize_plan(plan.with_route(route)))
    if plan and (new_plan or not job.status.pod_count or status.plan is None):
        return status.replace(
            plan=_summarize_plan(plan if job.has_launcher else with_native_all_reduce(plan))
        )
    return status


def _summarize_plan(plan: Plan) -> PlanSummary:
    levels = tuple(
        LevelSummary(
            name=level.name,
            codec=level.codec,
            domains=len({worker.domains[depth] for worker in plan.workers}),
        )
        for depth, level in enumerate(plan.levels)
    )
    strategy = plan.strategy if plan.has_gradient_route else "none"
    return PlanSummary(strategy=strategy, offload=plan.offload, levels=levels, reasons=plan.reasons)


def _summarize_progress(
    reports: list[Progress], ranks: list[PlacedRank], plan: Plan | None, previous: ProgressSummary | None
) -> ProgressSummary:
    first_report = reports[0]
    level_names = {level.name for level in plan.levels} if plan else set()
    totals = sum_traffic(
        entry for report in reports for entry in report.traffic if entry.level in level_names
    )
    traffic = tuple(
        LevelTraffic(
            level=total.level,
            raw_bytes=min(total.raw_bytes, _MAX_BYTES),
            sent_bytes=min(total.sent_bytes, _MAX_BYTES),
        )
        for total in totals
    )
    # Bytes that cross a wide level also cross the narrower ones, so a sum would count them twice.
    raw_bytes, sent_bytes = max(((level.raw_bytes, level.sent_bytes) for level in traffic), default=(0, 0))
    measured, step_seconds = first_report.measurements or Measurements(), first_report.step_seconds
    bandwidths = {level: rate for level, rate in measured.bandwidths.items() if level in level_names}
    speedup = None
    if measured.native_step_seconds and step_seconds:
        speedup = round(min(measured.native_step_seconds / step_seconds, _MAX_SPEEDUP), 2)
    network_wait, diagnosis = get_network_wait(first_report, ranks), diagnose_step(ranks, bandwidths)
    if previous and previous.diagnosis and any(not report.ranks for report in reports):
        # A pod that has exited reports no ranks, and the rest alone would give another diagnosis.
        network_wait, diagnosis = previous.network_wait, previous.diagnosis
    return ProgressSummary(
        step=first_report.step,
        step_seconds=first_report.step_seconds,
        network_wait=network_wait,
        loss=first_report.loss,
        raw_bytes=raw_bytes,
        sent_bytes=sent_bytes,
        traffic=traffic,
        attached=first_report.attached,
        reason=first_report.reason,
        bandwidths=tuple(
            LevelBandwidth(level=level, bits_per_second=int(rate)) for level, rate in bandwidths.items()
        ),
        bits_per_value=measured.bits_per_value,
        relative_error=measured.relative_error,
        speedup=speedup,
        speedup_measured=None if speedup is None else measured.native_step_measured,
        diagnosis=diagnosis,
        state_message=next((report.state_message for report in reports if report.state_message), None),
        display=Display(
            step_time=_format_duration(first_report.step_seconds),
            network_wait=None if network_wait is None else f"{network_wait:.0%}",
            saved=decimal(raw_bytes - sent_bytes, separator="") if raw_bytes > sent_bytes else None,
            loss=None if first_report.loss is None else f"{first_report.loss:.4g}",
        ),
    )


def _format_duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{seconds * 1000:.0f}ms" if seconds < 1 else f"{seconds:.1f}s"
