"""`rackline run` and `rackline compare`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer

from rackline.cli.commands.serve import Topology
from rackline.cli.errors import exit_with_error
from rackline.cli.job_options import (
    Env,
    Gpus,
    Overrides,
    TrainingCommand,
    Workers,
    load_local_job,
    parse_job_options,
)
lazy from rackline.cli.comparison import compare_fidelity, format_speedup, run_baseline
lazy from rackline.cli.plan_view import report_warnings
lazy from rackline.cli.run_view import create_display, run_and_display
lazy from rackline.cli.trial import RunResult, TrialSettings
lazy from rackline.local import LocalRun, LocalRunError
lazy from rackline.planner import Inventory
lazy from rackline.planner.files import read_inventory, read_settings
lazy from rackline.spec.job import TrainingJob
lazy from rackline.spec.loading import InputError

commands = typer.Typer()

Manifest = Annotated[
    str | None, typer.Argument(metavar="[JOB]", help="A TrainingJob manifest, or - for standard input.")
]
Nodes = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Plan for these nodes: `kubectl get nodes,pods -A -o yaml`."),
]
EmulateLinks = Annotated[
    bool,
    typer.Option("--emulate-links", help="Slow gloo's traffic to the bandwidths in --nodes. Needs no root."),
]


@commands.command("run", cls=TrainingCommand)
def run_job(
    ctx: typer.Context,
    manifest: Manifest = None,
    workers: Workers = None,
    gpus: Gpus = None,
    env: Env = None,
    overrides: Overrides = None,
    nodes: Nodes = None,
    topology: Topology = None,
    emulate_links: EmulateLinks = False,
    baseline_steps: Annotated[
        int | None,
        typer.Option(min=2, help="First time this many steps of plain DDP, and end with both step times."),
    ] = None,
    dashboard: Annotated[bool, typer.Option(help="Serve the dashboard on loopback.")] = True,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The dashboard's port; 0 selects a free one.")
    ] = 0,
) -> None:
    """Run a job as local processes in this directory. Exits 0 only if it succeeds."""
    with _exit_on_local_error():
        job, inventory = _load_inputs(ctx, manifest, workers, gpus, env, overrides, nodes, topology)
        display = create_display()
        # Created first, so that a job that cannot run is rejected before the baseline starts.
        run = LocalRun(job, inventory, display.print_output, emulate_links=emulate_links)
        baseline = None
        if baseline_steps:
            settings = TrialSettings(baseline_steps, emulate_links=emulate_links)
            baseline = asyncio.run(run_baseline(job, inventory, settings))
        exit_code = asyncio.run(run_and_display(run, display, port if dashboard else None))
        if baseline and not exit_code:
            typer.echo("\n".join(["", *format_speedup(baseline, RunResult.from_run(run))]))
        raise typer.Exit(exit_code)


@commands.command("compare", cls=TrainingCommand)
def compare_job(
    ctx: typer.Context,
    manifest: Manifest = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Stop each run after this many optimizer steps.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of generators that the script does not seed.")] = 0,
    workers: Workers = None,
    gpus: Gpus = None,
    env: Env = None,
    overrides: Overrides = None,
    nodes: Nodes = None,
    topology: Topology = None,
    emulate_links: EmulateLinks = False,
) -> None:
    """Train locally twice from one seed, exact and as configured, and print loss and step time."""
    with _exit_on_local_error():
        job, inventory = _load_inputs(ctx, manifest, workers, gpus, env, overrides, nodes, topology)
        asyncio.run(compare_fidelity(job, inventory, TrialSettings(steps, seed, emulate_links)))


@contextmanager
def _exit_on_local_error() -> Iterator[None]:
    try:
        yield
    except (InputError, LocalRunError, OSError) as error:
        exit_with_error(error)


def _load_inputs(
    ctx: typer.Context,
    manifest: str | None,
    workers: int | None,
    gpus: int | None,
    env: list[str] | None,
    overrides: list[str] | None,
    nodes: str | None,
    topology: Path | None,
) -> tuple[TrainingJob, Inventory]:
    """Return the job and the inventory that the options define, and print the nodes' warnings."""
    paths, options = parse_job_options(
        ctx, [manifest] if manifest else [], workers=workers, gpus=gpus, env=env, overrides=overrides
    )
    job = load_local_job(paths, options)
    inventory = Inventory.create_local() if nodes is None else read_inventory(nodes, read_settings(topology))
    report_warnings(inventory)
    return job, inventory
