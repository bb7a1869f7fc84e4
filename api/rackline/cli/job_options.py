"""The options that define a job, shared by `run`, `compare` and `submit`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer.core import TyperCommand
lazy import orjson

from rackline.cli.errors import exit_with_error
lazy from rackline.client import manifests
lazy from rackline.spec.documents import get_source_name, read_documents
lazy from rackline.spec.job import TrainingJob
lazy from rackline.spec.loading import load_job, parse_job

_COMMAND_KEY = "rackline.training_command"

Workers = Annotated[
    int | None, typer.Option(min=1, help="The number of workers. Required without a manifest.")
]
Gpus = Annotated[int | None, typer.Option(min=0, help="The number of NVIDIA GPUs in each worker.")]
Env = Annotated[
    list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="Set a variable. Repeatable.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Set a field, such as sync.fidelity=exact. Repeatable."),
]


class TrainingCommand(TyperCommand):
    """Separates the arguments after `--`, which the parser would otherwise merge with the manifest paths."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        index = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND_KEY] = args[index + 1 :]
        return super().parse_args(ctx, args[:index])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def parse_job_options(
    ctx: typer.Context,
    paths: Sequence[str],
    *,
    workers: int | None,
    gpus: int | None,
    env: Sequence[str] | None,
    overrides: Sequence[str] | None,
    image: str | None = None,
    name: str | None = None,
) -> tuple[Sequence[str], manifests.JobOptions]:
    """Return the manifest paths and the changes to apply. Without paths, the changes define the whole job."""
    command: list[str] = ctx.meta[_COMMAND_KEY]
    if not paths and workers is None:
        if len(command) != 1 or image:
            exit_with_error("give a manifest, or --workers N and a command: --workers 2 -- python train.py")
        paths, command = command, []  # `-- FILE` is the usual way to name a file that starts with a dash.
    if not paths and not command:
        exit_with_error("give the training command after --, such as: -- python train.py")
    variables = {}
    for assignment in env or ():
        variable, separator, value = assignment.partition("=")
        if not (variable and separator):
            exit_with_error(f"--env {assignment}: expected NAME=VALUE")
        variables[variable] = value
    fields = dict(map(manifests.parse_override, overrides or ()))
    return paths, manifests.JobOptions(command, image, workers, gpus, name, variables, fields)


def load_local_job(paths: Sequence[str], options: manifests.JobOptions) -> TrainingJob:
    """Return the job for a local run, from the manifest in `paths` if there is one. Raises `InputError`."""
    if paths:
        documents = manifests.apply_options_to_documents(read_documents(paths[0]), options)
        return parse_job(orjson.dumps(documents), get_source_name(paths[0]))
    named_options = replace(options, name=manifests.derive_job_name(options.command))
    return load_job(manifests.build_manifest(named_options), "the command line")
