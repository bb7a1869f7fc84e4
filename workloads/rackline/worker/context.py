"""A worker process's view of its pod's state, and its requests to the launcher."""

import contextlib
import functools
import os
import time
from typing import NoReturn

from rackline.plan import Plan
from rackline.worker.runtime_directory import Event, RuntimeDirectory

NODE_RANK_VARIABLE = "RACKLINE_NODE_RANK"
"""Set by a pod's launcher. Scripts overwrite NODE_RANK and LOCAL_RANK, so the runtime has its own."""
COPY_RANK_VARIABLE = "RACKLINE_COPY_RANK"
"""The local rank of this copy of the command. Set only if the pod runs several copies."""
_LAUNCHER_VARIABLE = "RACKLINE_LAUNCHER"
_STANDALONE_VARIABLE = "RACKLINE_STANDALONE"
_IN_WORLD_VARIABLE = "RACKLINE_IN_WORLD"


class ProcessContext:
    """A process's pod state, stored in environment variables so that child processes inherit it."""

    def __init__(self, directory: RuntimeDirectory) -> None:
        self.directory = directory
        # A fork server outlives the generation whose Plan it may have read.
        os.register_at_fork(after_in_child=lambda: vars(self).pop("plan", None))

    @functools.cached_property
    def plan(self) -> Plan:
        """The Plan, read on first use."""
        return self.directory.read_plan()

    @property
    def node_count(self) -> int:
        """The number of worker pods."""
        return len(self.plan.workers)

    @property
    def node_rank(self) -> int:
        """The rank of this pod. Only valid if `is_in_pod`."""
        return int(os.environ[NODE_RANK_VARIABLE])

    @property
    def copy_rank(self) -> int | None:
        """The local rank of this copy of the command; None if it is the only copy."""
        return int(os.environ[COPY_RANK_VARIABLE]) if COPY_RANK_VARIABLE in os.environ else None

    @property
    def is_in_pod(self) -> bool:
        """Whether this process runs in a pod.

        Under `rackline launch`, another scheduler assigns the ranks.
        """
        return NODE_RANK_VARIABLE in os.environ

    @property
    def is_under_launcher(self) -> bool:
        """Whether this process or an ancestor has called `claim_pod`."""
        return _LAUNCHER_VARIABLE in os.environ

    @property
    def is_standalone(self) -> bool:
        """Whether this process or an ancestor has called `mark_standalone`."""
        return _STANDALONE_VARIABLE in os.environ

    @property
    def is_in_world(self) -> bool:
        """Whether this process or an ancestor is a rank of the planned world."""
        return _IN_WORLD_VARIABLE in os.environ

    @property
    def should_join_world(self) -> bool:
        """Whether a launcher or trainer in this process is to be configured for the planned world."""
        return self.is_in_pod and not (
            self.plan.independent_workers or self.is_standalone or self.is_in_world
        )

    @property
    def can_relaunch(self) -> bool:
        """Whether `request_relaunch` is allowed: no launcher or rank of this pod has started its work."""
        final_events = (Event.RELAUNCH_DISABLED, Event.POD_CLAIMED)
        return not self.is_in_world and not any(map(self.directory.has_event, final_events))

    def claim_pod(self, launcher_name: str) -> None:
        """Declare that this process starts all of the pod's ranks. In a duplicate copy it never returns."""
        if self.is_in_world:
            return
        if self.copy_rank:
            self.directory.record_event(Event.DUPLICATE_LAUNCHER, local_rank=self.copy_rank)
            _wait_until_killed()
        self.directory.record_event(Event.POD_CLAIMED)
        os.environ.pop(COPY_RANK_VARIABLE, None)
        os.environ[_LAUNCHER_VARIABLE] = launcher_name

    def mark_standalone(self) -> None:
        """Declare that the user asked for a process group within this pod."""
        os.environ[_STANDALONE_VARIABLE] = "1"

    def mark_world_formed(self) -> None:
        """Declare that this process has joined the planned world."""
        os.environ[_IN_WORLD_VARIABLE] = "1"
        # A full disk must not end the training.
        with contextlib.suppress(OSError):
            self.directory.record_event(Event.WORLD_FORMED)

    def request_relaunch(self) -> NoReturn:
        """Request that the launcher kill the command and restart it in the other LaunchMode."""
        self.directory.record_event(Event.RELAUNCH_REQUESTED)
        _wait_until_killed()

    def fail_job(self, message: str) -> NoReturn:
        """Terminate the pod with `message` as its world error. The script cannot catch this."""
        self.directory.record_event(Event.WORLD_ERROR, message)
        _wait_until_killed()


def _wait_until_killed() -> NoReturn:
    # If the process exited, its shell or driver would continue with the steps after training.
    while True:
        time.sleep(3600)
