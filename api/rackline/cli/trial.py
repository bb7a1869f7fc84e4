"""A trial: one seeded local run that is stopped at a step limit, to be compared with another run."""

import asyncio
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import typer

from rackline.cli.run_view import create_display, supervise_run
from rackline.client.manifests import JobOptions, apply_options
from rackline.local import LocalRun
from rackline.plan import Progress, Sample
from rackline.planner import Inventory
from rackline.spec.base import Object
from rackline.spec.job import TrainingJob
from rackline.spec.loading import load_job
from rackline.worker.comparison import RESULT_PATH_VARIABLE, SEED_VARIABLE, STEP_LIMIT_VARIABLE

VARIANT_VARIABLE = "RACKLINE_COMPARE_VARIANT"
_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class TrialSettings:
    step_limit: int | None
    """The maximum number of optimizer steps, or None to run the script to completion."""
    seed: int = 0
    emulate_links: bool = False


@dataclass(frozen=True)
class RunResult:
    route: str
    """The route that the ranks selected, or why the script ran without the runtime."""
    codecs: Sequence[str]
    samples: Sequence[Sample]
    is_emulated: bool = False
    """Whether the run's traffic crossed emulated links."""

    @classmethod
    def from_run(cls, run: LocalRun) -> Self:
        """Return the result of a `run` that has finished."""
        summary, plan = run.job.status.progress, run.job.status.plan
        codecs = [level.codec for level in plan.levels] if plan and summary and summary.attached else []
        return cls(summary.reason if summary else "", codecs, run.history.samples, run.has_emulated_traffic)

    @property
    def step_seconds(self) -> float | None:
        """The median time of the run's last steps."""
        return self.samples[-1].step_seconds if self.samples else None


async def run_trial(
    job: TrainingJob, inventory: Inventory, variant: str, overrides: Object, settings: TrialSettings
) -> RunResult:
    """Run `job` with the field `overrides` under the name `variant`. Raises `typer.Exit` if it fails."""
    step_limit = settings.step_limit
    with tempfile.TemporaryDirectory(prefix="rackline-compare-") as directory:
        result_path = Path(directory, "result.json")
        env = {
            VARIANT_VARIABLE: variant,
            SEED_VARIABLE: str(settings.seed),
            RESULT_PATH_VARIABLE: str(result_path),
        }
        if step_limit:
            env[STEP_LIMIT_VARIABLE] = str(step_limit)
        # A restart would repeat or skip steps in one run only.
        options = JobOptions(env=env, overrides={**overrides, "maxRestarts": 0})
        display = create_display(stderr=True)
        run = LocalRun(
            load_job(apply_options(job.to_manifest(), options), f"the {variant} run"),
            inventory,
            display.print_output,
            emulate_links=settings.emulate_links,
            restart_in_place=False,
        )
        typer.echo(f"Starting the {variant} run{f', of {step_limit} steps' if step_limit else ''}.", err=True)
        watcher_task = asyncio.create_task(_kill_at_step_limit(run, result_path))
        try:
            exit_code = await supervise_run(run, display)
        finally:
            watcher_task.cancel()
        progress = _read_result(result_path)
    if step_limit and exit_code < 128 and progress:
        # The backward pass of the step after the limit may have added a sample.
        samples = [sample for sample in progress.history if sample.step != step_limit + 1]
        codecs = progress.route.codecs if progress.route else ()
        return RunResult(progress.reason, codecs, samples, run.has_emulated_traffic)
    if exit_code:
        raise typer.Exit(exit_code)
    return RunResult.from_run(run)


def _read_result(result_path: Path) -> Progress | None:
    return Progress.from_json(result_path.read_bytes()) if result_path.exists() else None


async def _kill_at_step_limit(run: LocalRun, result_path: Path) -> None:
    while not _read_result(result_path):  # noqa: ASYNC110 (another process writes the file)
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    run.delete()
    run.delete()  # The second call kills the workers, so that a SIGTERM handler saves no checkpoint.
