"""Process trees and their resource usage, from /proc. Without /proc, no process has descendants."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SHELL_NAMES = {"sh", "ash", "bash", "busybox", "dash", "ksh", "zsh"}


class Usage(NamedTuple):
    """Cumulative CPU time and I/O of a process tree."""

    cpu_seconds: float
    io_bytes: int


ACTIVE_USAGE_PER_SECOND = Usage(cpu_seconds=0.04, io_bytes=100_000)
"""Above either rate a process is active. The heartbeat thread alone stays well below both."""


def has_activity(before: Usage, after: Usage, interval_seconds: float) -> bool:
    """Return whether two samples, `interval_seconds` apart, differ by more than ACTIVE_USAGE_PER_SECOND."""
    return any(
        abs(new - old) > rate * interval_seconds
        for old, new, rate in zip(before, after, ACTIVE_USAGE_PER_SECOND, strict=True)
    )


class ProcessTable:
    """A snapshot of all processes."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[int]] = defaultdict(list)
        self._cpu_ticks: dict[int, int] = {}
        for directory in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                fields = (directory / "stat").read_bytes().rpartition(b")")[2].split()
                pid, parent_pid = int(directory.name), int(fields[1])
                self._children[parent_pid].append(pid)
                self._cpu_ticks[pid] = sum(map(int, fields[11:15]))  # utime, stime, cutime, cstime

    def get_children(self, pid: int) -> list[int]:
        """Return the direct children of `pid`."""
        return self._children[pid]

    def get_descendants(self, pid: int) -> Iterator[int]:
        """Yield all descendants of `pid`, each parent before its children."""
        for child in self._children[pid]:
            yield child
            yield from self.get_descendants(child)

    def get_signal_targets(self, pid: int) -> Iterator[int]:
        """Yield `pid` and, since shells do not forward signals, the programs that it runs as a shell.

        Other programs' children are excluded: a DataLoader worker that is signaled kills the trainer before
        it can save. `tee` is excluded so that the trainer can still print.
        """
        program = _get_program_name(pid)
        if program != "tee":
            yield pid
        if program in SHELL_NAMES:
            for child in self._children[pid]:
                yield from self.get_signal_targets(child)

    def get_usage(self, pid: int) -> Usage | None:
        """Return the usage of `pid` and its descendants, or None if it does not exist."""
        if pid not in self._cpu_ticks:
            return None
        tree = [pid, *self.get_descendants(pid)]
        cpu_ticks = sum(self._cpu_ticks[member] for member in tree)
        return Usage(cpu_ticks / os.sysconf("SC_CLK_TCK"), sum(map(_read_io_bytes, tree)))


def send_signal(pid: int, signal_number: int) -> None:
    """Send a signal to `pid`, unless it has exited or belongs to another user."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)


def _get_program_name(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/exe").readlink().name
    except OSError:
        return ""


def _read_io_bytes(pid: int) -> int:
    try:
        _, read_bytes, _, written_bytes, *_ = Path(f"/proc/{pid}/io").read_bytes().split()
    except (OSError, ValueError):
        return 0
    return int(read_bytes) + int(written_bytes)
