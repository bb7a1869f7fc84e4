"""Formats jobs as text for a terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from rackline.plan.reasons import format_bytes, format_seconds
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.recovery import Recovery
from rackline.spec.status import PlanSummary, ProgressSummary
lazy from rackline.client.models import EventSummary, PodSummary, get_phase

_MAX_LISTED_PODS = 20
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def sanitize_text(value: object) -> str:
    """Return `value` as text without control characters, because messages quote untrusted output."""
    return _CONTROL_CHARACTER_PATTERN.sub(" ", "-" if value is None else str(value))


def format_columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Return one left-aligned, sanitized line for each row."""
    cells = [[sanitize_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells]


def format_age(start_time: datetime) -> str:
    """Return the time since `start_time` in one unit, such as `90s` or `3h`."""
    seconds = max(int((datetime.now(UTC) - start_time).total_seconds()), 0)
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds}{unit}"
    return f"{seconds}s"


def format_status(job: TrainingJob) -> str:
    """Return the job's phase and message as one line."""
    return sanitize_text(f"{job.name} is {job.status.phase or 'Queued'}. {job.status.message}".strip())


def format_job_table(jobs: Sequence[Object], *, show_namespace: bool, wide: bool) -> list[str]:
    """Return the lines of `rackline list`."""
    header = "NAMESPACE NAME PHASE WORKERS RESTARTS STEP STEP-TIME NET-WAIT LOSS AGE STRATEGY MESSAGE"
    visible_columns = slice(0 if show_namespace else 1, None if wide else -2)
    rows: list[Sequence[object]] = [header.split(), *map(_build_job_row, jobs)]
    return format_columns(row[visible_columns] for row in rows)


def _build_job_row(job: Object) -> list[object]:
    metadata, status = job["metadata"], job.get("status", {})
    progress = status.get("progress", {})
    return [
        metadata["namespace"],
        metadata["name"],
        get_phase(job),
        job["spec"]["workers"],
        status.get("restarts", 0),
        progress.get("step"),
        *map(progress.get("display", {}).get, ("stepTime", "networkWait", "loss")),
        format_age(datetime.fromisoformat(metadata["creationTimestamp"])),
        status.get("plan", {}).get("strategy"),
        status.get("message"),
    ]


def format_job(job: TrainingJob, failure_excerpt: Sequence[str] = ()) -> Iterator[str]:
    """Yield the lines of `rackline describe` that come from the job itself."""
    status, creation_time = job.status, job.metadata.creation_timestamp
    yield from format_columns(
        [
            ("Name:", job.name),
            ("Namespace:", job.namespace),
            ("Labels:", ", ".join(map("=".join, job.metadata.labels.items())) or None),
            ("Age:", creation_time and format_age(creation_time)),
            ("Phase:", status.phase or "Queued"),
            ("Message:", status.message or "The operator has not reconciled this job yet."),
            ("Workers:", _format_worker_count(job)),
            ("Restarts:", f"{status.restarts} of {job.spec.max_restarts} allowed"),
        ]
    )
    if status.progress:
        yield from format_section("Progress", _format_progress(status.progress))
    if status.recovery:
        yield from format_section("Recovery", _format_recovery(status.recovery))
    if status.plan and _is_placed(job):
        yield from format_section("Plan", _format_plan(status.plan))
    if status.last_failure:
        yield from format_section(
            "Last failure", [sanitize_text(status.last_failure.message), *failure_excerpt]
        )


def _is_placed(job: TrainingJob) -> bool:
    """Return whether the job is assigned nodes. If not, its plan and size describe an earlier attempt."""
    return job.status.phase not in ("Queued", "Suspended")


def _format_worker_count(job: TrainingJob) -> str:
    if _is_placed(job) and job.status.workers not in (0, job.spec.workers):
        return f"{job.status.workers} ({job.spec.workers} requested)"
    return str(job.spec.workers)


def format_section(title: str, lines: Iterable[str]) -> list[str]:
    """Return `lines` indented under `title`."""
    return ["", f"{title}:", *(f"  {line}" for line in list(lines) or ["none"])]


def format_log_excerpt(log: str) -> list[str]:
    """Return the sanitized lines of `log`, with only the final state of each progress bar."""
    lines = log.rstrip("\n").split("\n")
    return [f"| {sanitize_text(line.rstrip('\r').rpartition('\r')[2])}" for line in lines]


def _format_progress(progress: ProgressSummary) -> list[str]:
    sent = f"{format_bytes(progress.sent_bytes)} ({format_bytes(progress.raw_bytes)} uncompressed)"
    return format_columns(
        [
            ("Step:", progress.step),
            ("Loss:", progress.display.loss),
            ("Step time:", progress.display.step_time),
            ("Network wait:", progress.display.network_wait),
            ("Sent:", sent if progress.sent_bytes else None),
            ("Runtime:", progress.reason or None),
            *([("Training state:", progress.state_message)] if progress.state_message else []),
        ]
    )


def _format_recovery(recovery: Recovery) -> list[str]:
    rows: list[tuple[str, object]] = [
        ("Goodput:", None if recovery.goodput is None else f"{recovery.goodput:.1%}"),
        ("Recoveries:", recovery.count),
    ]
    if last := recovery.last:
        rows += [
            ("Lost steps:", recovery.lost_steps),
            ("Recovery time:", format_seconds(recovery.seconds)),
            ("Last:", f"{last.cause or 'Restarted'}, continued from step {last.step}"),
        ]
    return format_columns(rows)


def _format_plan(plan: PlanSummary) -> list[str]:
    template = "{0.domains}" if plan.strategy == "none" else "{0.domains}, codec {0.codec}"
    levels = [(f"{level.name.capitalize()}s:", template.format(level)) for level in plan.levels]
    route = format_columns([("Strategy:", plan.strategy), ("Offload:", plan.offload), *levels])
    return [*route, *(f"- {sanitize_text(reason)}" for reason in plan.reasons)]


def format_pods(pods: Sequence[PodSummary]) -> list[str]:
    """Return a table of up to `_MAX_LISTED_PODS` pods, unhealthy ones first."""
    listed_pods = sorted(pods, key=_is_healthy)[:_MAX_LISTED_PODS]
    lines = format_columns((pod.name, pod.node, pod.reason or pod.phase, pod.message) for pod in listed_pods)
    if omitted_count := len(pods) - len(listed_pods):
        lines.append(f"and {omitted_count} more")
    return lines


def _is_healthy(pod: PodSummary) -> bool:
    return pod.phase in ("Running", "Succeeded") and not pod.reason


def format_events(events: Sequence[EventSummary]) -> list[str]:
    """Return a table of `events`."""
    return format_columns(
        (format_age(event.time), event.type, event.reason, event.message) for event in events
    )
