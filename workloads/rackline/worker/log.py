"""Writes the runtime's messages to the container's log."""

import sys


def log_message(message: str) -> None:
    """Write `message` to standard error as one line.

    The newline is part of the same write, so the output of another thread or rank cannot precede it.
    """
    print(f"rackline: {message}\n", end="", file=sys.stderr, flush=True)
