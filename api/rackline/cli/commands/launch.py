"""`rackline launch`: runs one process of a job under a scheduler other than Kubernetes."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rackline.cli.errors import exit_with_error

commands = typer.Typer()


@commands.command("launch", context_settings={"allow_interspersed_args": False})
def launch_member(
    plan: Annotated[Path, typer.Option(help="What `rackline plan -o json` printed.")],
    command: Annotated[list[str] | None, typer.Argument(help="The training command, after `--`.")] = None,
    role: Annotated[
        Literal["worker", "server", "aggregator", "engine"],
        typer.Option(help="Run one of the plan's other members instead."),
    ] = "worker",
    index: Annotated[int, typer.Option(help="Which server, aggregator or engine.")] = 0,
) -> None:
    """Run one worker with the runtime attached.

    Reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
    """
    from rackline.worker.external import launch_role, launch_worker
    from rackline.worker.launcher import LaunchError, read_plan

    try:
        if role != "worker":
            launch_role(read_plan(plan), role, index)
        elif command:
            raise typer.Exit(launch_worker(read_plan(plan), command))
        else:
            exit_with_error("give the training command: rackline launch --plan plan.json -- python train.py")
    except LaunchError as error:
        exit_with_error(error)
