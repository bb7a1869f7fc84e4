"""Formats the output of `rackline diagnose`."""

from collections.abc import Iterator

from rackline.cli.job_view import format_columns, format_section, format_status, sanitize_text
from rackline.plan.reasons import format_bandwidth, format_seconds
from rackline.spec.diagnosis import RankTiming
from rackline.spec.job import TrainingJob
from rackline.spec.status import ProgressSummary


def format_diagnosis(job: TrainingJob) -> Iterator[str]:
    """Yield the job's bottleneck, each rank's step time breakdown, and the communication metrics."""
    yield format_status(job)
    progress = job.status.progress
    if not (progress and progress.diagnosis):
        yield sanitize_text(
            f"No rank has reported the timing of a step. {progress.reason if progress else ''}"
        ).strip()
        return
    diagnosis = progress.diagnosis
    yield from format_section(
        f"Bottleneck: {sanitize_text(diagnosis.bottleneck)}", [sanitize_text(diagnosis.message)]
    )
    if diagnosis.stack:
        yield from format_section(f"Stack of rank {diagnosis.rank}", map(sanitize_text, diagnosis.stack))
    if diagnosis.ranks:
        header = ("RANK", "NODE", "DATA", "COMPUTE", "SLOWER RANKS", "NETWORK")
        yield from format_section("Step time", format_columns([header, *map(_build_row, diagnosis.ranks)]))
    yield from format_section("Communication", format_columns(_list_measurements(progress)))


def _build_row(timing: RankTiming) -> list[object]:
    durations = (
        timing.data_seconds,
        timing.compute_seconds,
        timing.straggler_seconds,
        timing.network_seconds,
    )
    return [
        timing.rank,
        timing.node,
        *(None if seconds is None else format_seconds(seconds) for seconds in durations),
    ]


def _list_measurements(progress: ProgressSummary) -> Iterator[tuple[str, str]]:
    yield "Route:", progress.reason
    for link in progress.bandwidths:
        yield f"Between {link.level}s:", f"{format_bandwidth(link.bits_per_second)}, measured"
    if progress.bits_per_value is not None:
        yield "Bits a value:", f"{progress.bits_per_value:.1f}"
    if progress.relative_error is not None:
        yield "Relative error:", f"{progress.relative_error:.1%}"
    if progress.speedup is not None:
        source = "measured" if progress.speedup_measured else "predicted"
        yield "Against plain DDP:", f"{progress.speedup:.1f}x as fast, {source}"
