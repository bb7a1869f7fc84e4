"""Errors raised for loops that cannot run, and the source locations that they report."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class SourceLocation:
    """A line of user source code."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


class LoopError(Exception):
    """A loop or one of its arguments is invalid, or another worker failed."""


class UnsupportedError(LoopError):
    """The body uses a construct whose array accesses cannot be analyzed."""

    def __init__(self, location: SourceLocation, reason: str) -> None:
        super().__init__(location, reason)

    def __str__(self) -> str:
        location, reason = self.args
        return f"{reason}\n  {location}"


class DependenceError(LoopError):
    """The dependences between iterations allow no parallel schedule."""
