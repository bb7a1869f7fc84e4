"""Builds a pod's Progress from its processes' heartbeats and their resource usage."""

import time
from dataclasses import replace

from rackline.plan import Progress, RankProgress
from rackline.plan.progress import StepTiming, sum_traffic
from rackline.worker.processes import ProcessTable, Usage, has_activity
from rackline.worker.runtime_directory import RuntimeDirectory

SAMPLE_INTERVAL_SECONDS = 2.0
DEFAULT_MESSAGE_BYTES = 2400
"""The size limit of the termination message, unless the operator passes the kubelet's."""
_FINAL_SAMPLE_COUNT = 3


class Monitor:
    """Aggregates the heartbeats in `directory` for the attempt with `token`."""

    def __init__(self, directory: RuntimeDirectory, token: str) -> None:
        self._directory, self._token = directory, token
        self._usage_by_pid: dict[int, Usage] = {}
        self._active_at_by_pid: dict[int, float] = {}

    def sample_usage(self) -> None:
        """Record which ranks are using CPU or I/O. Call it every SAMPLE_INTERVAL_SECONDS."""
        heartbeats, now = self._directory.read_heartbeats(), time.monotonic()
        # A recent step already proves activity, and reading all of /proc is the launcher's largest cost.
        if all(now - heartbeat["stepped_at"] < SAMPLE_INTERVAL_SECONDS for heartbeat in heartbeats):
            self._usage_by_pid, self._active_at_by_pid = {}, {entry["pid"]: now for entry in heartbeats}
            return
        table = ProcessTable()
        for pid in (heartbeat["pid"] for heartbeat in heartbeats):
            usage, previous = table.get_usage(pid), self._usage_by_pid.get(pid)
            if usage is None or previous is None or has_activity(previous, usage, SAMPLE_INTERVAL_SECONDS):
                self._active_at_by_pid[pid] = time.monotonic()
            if usage:
                self._usage_by_pid[pid] = usage

    def get_progress(self) -> Progress:
        """Return the lowest rank's metrics, with the traffic and liveness of all of the pod's ranks."""
        heartbeats, now = self._directory.read_heartbeats(), time.monotonic()
        ranks = []
        for heartbeat in heartbeats:
            active_at = max(self._active_at_by_pid.get(heartbeat["pid"], now), heartbeat["stepped_at"])
            ranks.append(
                RankProgress(
                    rank=heartbeat["rank"],
                    step=heartbeat["step"],
                    step_age=round(now - heartbeat["stepped_at"], 1),
                    waiting=heartbeat["waiting"],
                    idle_seconds=round(now - active_at, 1),
                    silent_seconds=round(now - heartbeat["time"], 1),
                    timing=heartbeat["timing"] and StepTiming.from_dict(heartbeat["timing"]),
                    stack=tuple(heartbeat["stack"]),
                )
            )
        reports = [Progress.from_dict(heartbeat["progress"]) for heartbeat in heartbeats] or [Progress()]
        traffic = sum_traffic(counter for report in reports for counter in report.traffic)
        return replace(reports[0], token=self._token, ranks=tuple(ranks), traffic=traffic)


def build_termination_message(progress: Progress, max_bytes: int) -> str:
    """Return `progress` as JSON, without as many optional fields as it takes to fit in `max_bytes`.

    The kubelet truncates a longer message, which would make it unreadable.
    """
    progress = replace(progress, ranks=(), history=progress.history[-_FINAL_SAMPLE_COUNT:])
    if len(progress.to_json(exclude_defaults=True)) > max_bytes:
        progress = replace(progress, history=(), traffic=(), measurements=None)
    if len(progress.to_json(exclude_defaults=True)) > max_bytes:
        progress = replace(progress, reason="", route=None, state_message="")
    if (excess_bytes := len(progress.to_json(exclude_defaults=True)) - max_bytes) > 0:
        # At least one character stays, so that the job still fails without restarts.
        kept_length = max(1, len(progress.world_error) - excess_bytes)
        progress = replace(progress, world_error=progress.world_error[:kept_length])
    return progress.to_json(exclude_defaults=True)
