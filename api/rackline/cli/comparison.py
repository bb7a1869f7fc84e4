"""Compares two local runs of a job: `rackline compare`, and `rackline run --baseline-steps`."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import typer

from rackline.cli.job_view import format_columns
from rackline.cli.trial import VARIANT_VARIABLE, RunResult, TrialSettings, run_trial
from rackline.plan import Sample
from rackline.plan.reasons import format_seconds
from rackline.planner import Inventory
from rackline.spec.job import TrainingJob

_MAX_TABLE_ROWS = 10
_FINAL_WINDOW_FRACTION = 0.1


async def compare_fidelity(job: TrainingJob, inventory: Inventory, settings: TrialSettings) -> None:
    """Run `job` with exact and with configured fidelity, and print the comparison. Exits if a run fails."""
    exact_sync = {"fidelity": "exact", "gradientSize": job.spec.sync.gradient_size}
    exact = await run_trial(job, inventory, "exact", {"sync": exact_sync}, settings)
    configured = await run_trial(job, inventory, "configured", {}, settings)
    typer.echo("\n".join(format_comparison(exact, configured)))


async def run_baseline(job: TrainingJob, inventory: Inventory, settings: TrialSettings) -> RunResult:
    """Run `job` with the framework's own collectives. Exits early if the run fails."""
    return await run_trial(
        job, inventory, "baseline", {"sync": {"strategy": "allreduce", "fidelity": "exact"}}, settings
    )


def format_speedup(baseline: RunResult, configured: RunResult) -> Iterator[str]:
    """Yield the final step time and the route of both runs, and the ratio of the step times."""
    if not (baseline.step_seconds and configured.step_seconds):
        yield "No speedup is shown, because a run made fewer than two training steps."
        return
    yield f"Step time on this machine, over {_describe_links(baseline, configured)}:"
    rows = [
        (label, format_seconds(step_seconds), route)
        for label, step_seconds, route in (
            ("  Plain DDP", baseline.step_seconds, baseline.route),
            ("  Rackline", configured.step_seconds, configured.route),
        )
    ]
    yield from format_columns(rows)
    speedup = baseline.step_seconds / configured.step_seconds
    label = " (emulated)" if baseline.is_emulated and configured.is_emulated else ""
    yield f"Rackline is {speedup:.1f}x as fast as plain DDP{label}."


def _describe_links(*results: RunResult) -> str:
    return "emulated links" if all(result.is_emulated for result in results) else "loopback"


def format_comparison(exact: RunResult, configured: RunResult) -> Iterator[str]:
    """Yield a table of both runs' loss and step time at the steps that both sampled, and a summary."""
    yield from format_columns([("Exact:", exact.route or None), ("Configured:", configured.route or None)])
    configured_by_step = {sample.step: sample for sample in configured.samples}
    exact_by_step = {sample.step: sample for sample in exact.samples}
    pairs = [
        (exact_by_step[step], configured_by_step[step])
        for step in sorted(exact_by_step.keys() & configured_by_step.keys())
    ]
    if not pairs:
        yield "The runs have no step in common. If the script resumes from a checkpoint, give each run its"
        yield f"own checkpoint directory with $({VARIANT_VARIABLE}). Otherwise, it made no training step."
        return
    stride = math.ceil(len(pairs) / _MAX_TABLE_ROWS)
    rows = [_build_row(str(first.step), [(first, second)]) for first, second in reversed(pairs[::-stride])]
    final_pairs = pairs[-math.ceil(len(pairs) * _FINAL_WINDOW_FRACTION) :]
    final_label = f"mean {final_pairs[0][0].step}-{final_pairs[-1][0].step}"
    header = ("STEP", "EXACT LOSS", "CONFIGURED LOSS", "CHANGE", "EXACT STEP TIME", "CONFIGURED STEP TIME")
    yield ""
    yield from format_columns([header, *rows, _build_row(final_label, final_pairs)])
    yield ""
    links = _describe_links(exact, configured)
    yield f"The loss is rank 0's training loss. Step times are measured on this machine, over {links}."
    yield from _list_warnings(pairs)
    if set(configured.codecs) <= {"none"}:
        yield "The configured run used no codec. Pass --nodes with real bandwidths, or set sync.codec."


def _build_row(label: str, pairs: Sequence[tuple[Sample, Sample]]) -> list[str | None]:
    exact_samples, configured_samples = zip(*pairs, strict=True)
    losses = [
        _compute_mean(samples, lambda sample: sample.loss) for samples in (exact_samples, configured_samples)
    ]
    step_times = [
        _compute_mean(samples, lambda sample: sample.step_seconds)
        for samples in (exact_samples, configured_samples)
    ]
    exact_loss, configured_loss = losses
    change = None
    if exact_loss and configured_loss is not None:
        change = f"{(configured_loss - exact_loss) / abs(exact_loss):+.2%}"
    return [
        label,
        *(None if loss is None else f"{loss:.5g}" for loss in losses),
        change,
        *(None if seconds is None else format_seconds(seconds) for seconds in step_times),
    ]


def _compute_mean(samples: Sequence[Sample], get_value: Callable[[Sample], float | None]) -> float | None:
    """Return the mean of `get_value` over `samples`.

    It is None if any value is missing, because a missing loss may be one that has diverged.
    """
    values = [value for sample in samples if (value := get_value(sample)) is not None]
    return statistics.fmean(values) if len(values) == len(samples) else None


def _list_warnings(pairs: Sequence[tuple[Sample, Sample]]) -> Iterator[str]:
    losses = [(exact.loss, configured.loss) for exact, configured in pairs]
    if all(loss is None for pair in losses for loss in pair):
        yield "No loss was reported. Call rackline.worker.report(loss=...) in the training loop."
    elif None in losses[-1]:
        yield "A loss shown as - was not reported, or was not finite."
    # The loss of the first step is computed before any gradient is applied.
    first_exact, first_configured = losses[0]
    if (
        pairs[0][0].step <= 1
        and first_exact is not None
        and first_configured is not None
        and not math.isclose(first_exact, first_configured, rel_tol=1e-4)
    ):
        yield (
            f"warning: the first losses differ ({first_exact:.5g} and {first_configured:.5g}), so the "
            "runs are not paired. The script may load the other run's checkpoint, or seed from the clock."
        )
