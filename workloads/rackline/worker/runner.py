"""Runs a pod's command so that each rank is started exactly once.

A command is either one rank, or a launcher that starts the pod's ranks itself. A shell script, a Makefile or
a Python driver cannot be classified in advance, so its processes record events that the runner handles.
"""

import contextlib
import enum
import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rackline.plan import Plan
from rackline.plan.directive import Directive
from rackline.worker.commands import is_launcher_command, is_python
from rackline.worker.context import COPY_RANK_VARIABLE, NODE_RANK_VARIABLE
from rackline.worker.control import ControlChannel
from rackline.worker.environment import build_rank_environment, build_restart_environment
from rackline.worker.fork_server import ForkServer, can_use_fork_server
from rackline.worker.log import log_message
from rackline.worker.preload import LAUNCHER_PID_VARIABLE
from rackline.worker.processes import ProcessTable, Usage, has_activity, send_signal
from rackline.worker.references import resolve_rank_references
from rackline.worker.runtime_directory import Event, RuntimeDirectory
from rackline.worker.supervisor import Supervisor

POLL_INTERVAL_SECONDS = 0.1
SIBLING_GRACE_SECONDS = 10
"""After one process fails, the others' collectives can no longer finish."""
SETUP_IDLE_SECONDS = 5.0
"""A first copy that is idle for this long may be waiting for the other copies."""
SETUP_TIMEOUT_SECONDS = 600.0
"""Bounds the delay for a command that stays active and never imports torch."""
_FORK_SERVER_INTERVAL_SECONDS = 1.0


class LaunchMode(enum.Enum):
    """The number of copies of the command that a pod runs."""

    PER_RANK = "once for each rank"
    PER_POD = "once in the pod"


@dataclass(frozen=True)
class CommandResult:
    """The exit status of a pod's command."""

    exit_code: int = 0
    """The exit code of the first process that failed."""
    failed_at: float | None = None
    world_error: str = ""
    start_error: str = ""


def report_start_failure(program: str, error: OSError) -> int:
    """Print why `program` could not be executed, and return the exit code that a shell would use."""
    log_message(f"cannot run {program}: {error.strerror}")
    return 127 if isinstance(error, FileNotFoundError) else 126


class _SetupTimer:
    """Detects when the first copy of the command is idle or has exceeded SETUP_TIMEOUT_SECONDS."""

    def __init__(self) -> None:
        self._started_at = self._sampled_at = time.monotonic()
        self._usage: Usage | None = Usage(cpu_seconds=0, io_bytes=0)

    def has_expired(self, pid: int) -> bool:
        now = time.monotonic()
        if now - self._sampled_at < SETUP_IDLE_SECONDS:
            return False
        previous, self._usage = self._usage, ProcessTable().get_usage(pid)
        self._sampled_at = now
        is_active = previous and self._usage and has_activity(previous, self._usage, SETUP_IDLE_SECONDS)
        return not is_active or now - self._started_at >= SETUP_TIMEOUT_SECONDS


class CommandRunner:
    """Runs `command` with the base environment `env`. A directive on `channel` stops it."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        directory: RuntimeDirectory,
        supervisor: Supervisor,
        channel: ControlChannel,
    ) -> None:
        self._command, self._env = command, env
        self._directory, self._supervisor, self._channel = directory, supervisor, channel
        self._mode = LaunchMode.PER_POD if is_launcher_command(command) else LaunchMode.PER_RANK
        self._local_rank_by_pid: dict[int, int | None] = {}
        self._deferred_local_ranks: list[int] = []
        self._setup_timer = _SetupTimer()
        self._fork_server = ForkServer(command, directory, supervisor)
        self._can_fork = self._has_restarted = False
        self._first_process_env: Mapping[str, str] = {}
        self._updated_at = time.monotonic()

    def get_preloaded_modules(self) -> list[str]:
        """Return the modules that a fork server may import for the command."""
        return self._fork_server.module_names

    def run(self, plan: Plan, node_rank: int) -> CommandResult:
        """Run one generation of the command to completion, and kill its remaining descendants."""
        self._plan, self._node_rank = plan, node_rank
        self._can_fork = plan.can_restart_in_place and can_use_fork_server(self._command, self._env)
        self._fork_server.begin_generation()
        try:
            self._start_command()
            return self._wait_for_command()
        except _StartError as error:
            description = f"the program {self._command[0]} cannot be run ({error.reason})"
            return CommandResult(error.exit_code, time.time(), start_error=description)
        finally:
            self._supervisor.kill_all()

    def prepare_restart(self) -> None:
        """Start the fork server if it is not running. Call it before the directory's events are cleared."""
        if self._can_fork:
            self._has_restarted = True
            self._fork_server.update_server(self._first_process_env, has_restarted=True)

    def _start_command(self) -> None:
        self._local_rank_by_pid.clear()
        self._deferred_local_ranks = []
        if self._mode is LaunchMode.PER_POD:
            self._start_command_process(None)
            return
        self._start_command_process(0)
        self._deferred_local_ranks = list(range(1, self._plan.processes_per_worker))
        self._setup_timer = _SetupTimer()
        # A shell script or a Makefile may run setup steps, such as `pip install`, before a launcher. They
        # must not run in several copies at once, so the first copy runs alone until it is known to be a rank.
        if is_python(self._command[0]):
            self._start_deferred_processes()

    def _start_command_process(self, local_rank: int | None) -> None:
        plan = self._plan
        rank_environment = build_rank_environment(
            node_rank=self._node_rank,
            node_count=len(plan.workers),
            processes_per_node=plan.processes_per_worker,
            master_address=plan.workers[0].host,
            master_port=plan.port,
            local_rank=local_rank,
        )
        command = [resolve_rank_references(word, rank_environment) for word in self._command]
        env = {name: resolve_rank_references(value, rank_environment) for name, value in self._env.items()}
        env |= rank_environment | {NODE_RANK_VARIABLE: str(self._node_rank)}
        env |= build_restart_environment(plan.generation, plan.restart_count)
        if local_rank is not None and plan.processes_per_worker > 1:
            env[COPY_RANK_VARIABLE] = str(local_rank)
        if self._can_fork:
            env[LAUNCHER_PID_VARIABLE] = str(os.getpid())
        if not local_rank:
            if self._can_fork and not self._first_process_env:
                self._fork_server.start_before_command(plan, self._node_rank, env)
            self._first_process_env = env
        try:
            pid = self._fork_server.fork_process(env) or self._supervisor.start_process(command, env)
        except OSError as error:
            raise _StartError(report_start_failure(command[0], error), error.strerror) from error
        self._local_rank_by_pid[pid] = local_rank

    def _start_deferred_processes(self) -> None:
        while self._deferred_local_ranks:
            self._start_command_process(self._deferred_local_ranks.pop(0))

    def _wait_for_command(self) -> CommandResult:
        supervisor, result = self._supervisor, CommandResult()
        while supervisor.is_running:
            for process_exit in supervisor.poll(POLL_INTERVAL_SECONDS):
                is_duplicate = process_exit.pid not in self._local_rank_by_pid
                self._local_rank_by_pid.pop(process_exit.pid, None)
                if process_exit.code and not is_duplicate and not result.exit_code:
                    result = CommandResult(process_exit.code, process_exit.time)
                    supervisor.terminate_all(SIBLING_GRACE_SECONDS)
            if (directive := self._channel.directive).generation > self._plan.generation:
                self._stop_for_directive(directive)
                continue
            if world_error := self._get_world_error():
                return CommandResult(1, time.time(), world_error)
            self._kill_duplicate_launchers()
            if not result.exit_code and not supervisor.is_stop_requested:
                self._start_missing_processes()
                self._update_fork_server()
        return result

    def _stop_for_directive(self, directive: Directive) -> None:
        if directive.is_graceful:
            if not self._directory.has_event(Event.POD_STOPPING):
                # A full disk must not prevent signal forwarding.
                with contextlib.suppress(OSError):
                    self._directory.record_event(Event.POD_STOPPING)
        elif self._directory.has_event(Event.STATE_KEPT):
            self._supervisor.kill_all()
        self._supervisor.terminate_all(directive.grace_seconds)
        for pid, local_rank in self._local_rank_by_pid.items():
            if self._directory.has_event(Event.SCRIPT_ENDED, local_rank=local_rank or 0):
                send_signal(pid, signal.SIGKILL)

    def _update_fork_server(self) -> None:
        if self._can_fork and time.monotonic() - self._updated_at >= _FORK_SERVER_INTERVAL_SECONDS:
            self._updated_at = time.monotonic()
            self._fork_server.update_server(self._first_process_env, has_restarted=self._has_restarted)

    def _get_world_error(self) -> str:
        local_ranks = self._local_rank_by_pid.values()
        has_only_duplicates = bool(local_ranks) and all(map(self._is_duplicate_launcher, local_ranks))
        if has_only_duplicates and not self._directory.has_event(Event.POD_CLAIMED):
            return (
                f"The command runs a launcher for LOCAL_RANK={next(iter(local_ranks))} but not for "
                "LOCAL_RANK=0. Run the launcher for LOCAL_RANK=0, or set spec.processesPerWorker to 1."
            )
        return self._directory.read_event_message(Event.WORLD_ERROR)

    def _is_duplicate_launcher(self, local_rank: int | None) -> bool:
        return self._directory.has_event(Event.DUPLICATE_LAUNCHER, local_rank=local_rank)

    def _kill_duplicate_launchers(self) -> None:
        """Kill each copy that has reached the launcher, and none that is still in a setup step."""
        if not self._directory.has_event(Event.POD_CLAIMED):
            return
        self._deferred_local_ranks = []
        for pid, local_rank in list(self._local_rank_by_pid.items()):
            if self._is_duplicate_launcher(local_rank):
                del self._local_rank_by_pid[pid]
                self._supervisor.kill_tree(pid)

    def _start_missing_processes(self) -> None:
        if self._directory.has_event(Event.RELAUNCH_REQUESTED):
            self._relaunch_in_other_mode()
        elif self._deferred_local_ranks and self._is_setup_complete():
            self._start_deferred_processes()

    def _is_setup_complete(self) -> bool:
        first_pid = next(iter(self._local_rank_by_pid), None)
        return (
            first_pid is None
            or self._directory.has_event(Event.TORCH_IMPORTED)
            or bool(self._directory.read_heartbeats())
            or self._setup_timer.has_expired(first_pid)
        )

    def _relaunch_in_other_mode(self) -> None:
        self._supervisor.kill_all()
        self._directory.clear_events()
        if self._mode is LaunchMode.PER_RANK:
            self._mode, cause = LaunchMode.PER_POD, "starts its own ranks"
        else:
            self._mode, cause = LaunchMode.PER_RANK, "is a single rank"
            self._directory.record_event(Event.RELAUNCH_DISABLED)
        log_message(f"the command {cause}; restarting it {self._mode.value}")
        self._start_command()


class _StartError(Exception):
    """The command could not be executed."""

    def __init__(self, exit_code: int, reason: str | None) -> None:
        self.exit_code, self.reason = exit_code, reason
