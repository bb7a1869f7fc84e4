"""Notifies the launcher when a script has ended, so that a restart can skip the interpreter teardown.

With torch loaded, the teardown takes longer than the rest of a restart in place.
"""

import atexit
import contextlib
import gc
import io
import os
import stat
import sys

from rackline.worker.context import COPY_RANK_VARIABLE
from rackline.worker.preload import is_command_process
from rackline.worker.runtime_directory import Event, RuntimeDirectory

_BUFFERED_FILE_TYPE_IDS = frozenset(map(id, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)))
"""Compared by identity, because other objects can have a metaclass or `__class__` with side effects."""


def register_exit_notice() -> None:
    """Register the handler that records SCRIPT_ENDED. Call it first, so that it runs after all others."""
    atexit.register(_record_script_end)


def _record_script_end() -> None:
    if not (is_command_process() and (directory := RuntimeDirectory.from_environment())):
        return
    # The teardown would flush the files that the script has left open. Other threads may hold a pipe's lock.
    for candidate in gc.get_objects():
        if id(type(candidate)) in _BUFFERED_FILE_TYPE_IDS:
            with contextlib.suppress(OSError, ValueError):
                if candidate in (sys.stdout, sys.stderr) or stat.S_ISREG(
                    os.fstat(candidate.fileno()).st_mode
                ):
                    candidate.flush()
    with contextlib.suppress(OSError):
        directory.record_event(Event.SCRIPT_ENDED, local_rank=int(os.environ.get(COPY_RANK_VARIABLE, 0)))
