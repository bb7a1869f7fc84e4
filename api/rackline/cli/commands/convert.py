"""The `rackline convert` command, which converts Kubeflow jobs to TrainingJobs."""

from typing import Annotated

import typer

from rackline.cli.errors import exit_with_error
lazy from rackline.cli.kubeflow import convert_documents
lazy from rackline.cli.kubeflow.output import dump_yaml
lazy from rackline.spec.documents import InputError, get_source_name, read_documents

commands = typer.Typer()


@commands.command("convert")
def convert_manifests(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Kubeflow manifests and their runtimes; - is standard input."),
    ],
    strict: Annotated[bool, typer.Option(help="Exit 1 if there is any warning.")] = False,
) -> None:
    """Convert Kubeflow PyTorchJobs and TrainJobs to TrainingJobs.

    Dropped fields and changes in behavior go to standard error. Other objects are printed unchanged.
    """
    try:
        conversions = list(convert_documents({get_source_name(file): read_documents(file) for file in files}))
    except InputError as error:
        exit_with_error(error)
    typer.echo(dump_yaml(conversion.document for conversion in conversions), nl=False)
    warnings = [*conversion.warnings for conversion in conversions]
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)
    if strict and warnings:
        raise typer.Exit(1)
