"""Builds the `rackline` command from the modules in `commands`."""

import importlib
import io
import pkgutil
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from rackline.cli import commands

app = typer.Typer(
    help="Fit distributed PyTorch training to the network it runs on.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"rackline {version('rackline')}")
        raise typer.Exit


@app.callback()
def _initialize_command(
    _version: Annotated[
        bool,
        typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version and exit."),
    ] = False,
) -> None:
    # Python's default, restored for a legacy locale in which a name or a log line could not be printed.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    app.add_typer(importlib.import_module(module.name).commands)
