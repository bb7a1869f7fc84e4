"""Reporting of user errors without a traceback."""

from typing import NoReturn

import typer


def exit_with_error(message: object) -> NoReturn:
    """Print `message` without a traceback, and exit with status 1."""
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
