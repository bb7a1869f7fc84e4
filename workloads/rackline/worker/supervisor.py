"""Runs processes as an init would: forwards signals, reaps orphans, and kills all descendants."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rackline.worker.processes import ProcessTable, send_signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FORWARDED_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_CHILD_SUBREAPER = 36
_KILL_POLL_SECONDS = 0.01
_KILL_TIMEOUT_SECONDS = 5.0
"""A process in uninterruptible sleep, or of another user, survives SIGKILL."""


class ProcessExit(NamedTuple):
    """The exit of a process that `Supervisor.start_process` started."""

    pid: int
    code: int
    """The exit code. After a fatal signal it is 128 plus the signal number, as in a shell."""
    time: float
    """Seconds since the epoch."""


class Supervisor:
    """A process supervisor, used as a context manager in the main thread.

    It has no policy: the caller starts, polls and stops.

    After `kill_all` it can run another set of processes. `on_stop` is called when this process receives a
    stop signal, before the signal is forwarded. `stdout` and `stderr` are file descriptors for the processes.
    """

    def __init__(
        self, stdout: int | None = None, stderr: int | None = None, on_stop: Callable[[], None] | None = None
    ) -> None:
        self.is_stop_requested = False
        """Whether this process has received a stop signal, or its parent has exited."""
        self._stdout, self._stderr, self._on_stop = stdout, stderr, on_stop
        self._processes: dict[int, subprocess.Popen[bytes] | None] = {}
        self._daemon: subprocess.Popen[bytes] | None = None
        self._parent_pid = os.getppid()
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        self._has_children = False
        self._received_signals: deque[int] = deque()
        self._stop_signal: int | None = None
        self._kill_deadline: float | None = None
        self._unsignaled_pids: set[int] = set()
        """Descendants at the time of the stop. Daemons and later processes may be saving a checkpoint."""
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Supervisor":
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._previous_wakeup = signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in (*_FORWARDED_SIGNALS, signal.SIGCHLD):
            self._previous_handlers[number] = signal.signal(number, self._enqueue_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_daemon()
        self.kill_all()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._previous_wakeup)
        os.close(self._wakeup_reader)
        os.close(self._wakeup_writer)

    @property
    def is_running(self) -> bool:
        """Whether a started process is alive or, after a stop, any descendant.

        A stopped shell exits at once, while the trainer that it orphaned is still saving.
        """
        return bool(self._processes) or (self._stop_signal is not None and self._has_children)

    def start_process(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        """Start `command` and return its pid. Raises OSError if it cannot be executed."""
        process = subprocess.Popen(command, env=env, stdout=self._stdout, stderr=self._stderr)
        self._processes[process.pid] = process
        self._has_children = True
        return process.pid

    def adopt_process(self, pid: int) -> None:
        """Treat the child `pid`, which the daemon has forked, like one that `start_process` started."""
        self._processes[pid] = None
        self._has_children = True

    def start_daemon(self, command: Sequence[str], env: Mapping[str, str], descriptor: int) -> None:
        """Start the daemon process, which `kill_all` excludes.

        It inherits the file descriptor `descriptor`.
        """
        self._daemon = subprocess.Popen(
            command, env=env, stdout=self._stdout, stderr=self._stderr, pass_fds=[descriptor]
        )

    def kill_daemon(self) -> None:
        """Kill and reap the daemon, if it runs."""
        if self._daemon:
            self._daemon.kill()
            self._daemon.wait()
            self._daemon = None

    def interrupt_poll(self) -> None:
        """Make the current or next `poll` return at once. Any thread may call this."""
        with contextlib.suppress(OSError):
            os.write(self._wakeup_writer, b"\0")

    def poll(self, timeout_seconds: float) -> list[ProcessExit]:
        """Wait for a signal or an exit, at most `timeout_seconds`, and return the processes that exited."""
        if select.select([self._wakeup_reader], [], [], timeout_seconds)[0]:
            os.read(self._wakeup_reader, 4096)
        while self._received_signals:
            number = self._received_signals.popleft()
            if number in STOP_SIGNALS:
                self.is_stop_requested = True
                if self._on_stop:
                    self._on_stop()
            self._forward_signal(number)
        if os.getppid() != self._parent_pid:
            # A local runner was killed, and nothing else would stop these processes.
            self.is_stop_requested, self._kill_deadline = True, 0
        if self._kill_deadline is not None and time.monotonic() >= self._kill_deadline:
            self._send_sigkill_to_all()
        exits = self._reap_children()
        self._signal_orphans()
        return exits

    def terminate_all(self, grace_seconds: float) -> None:
        """Send SIGTERM now and SIGKILL after `grace_seconds`, unless a stop is already in progress."""
        if self._processes and self._stop_signal is None:
            self._forward_signal(signal.SIGTERM)
            # A stopped process would otherwise use the whole grace period.
            self._forward_signal(signal.SIGCONT)
            self._kill_deadline = time.monotonic() + grace_seconds

    def kill_tree(self, pid: int) -> None:
        """Send SIGKILL to `pid` and its descendants, parents first so that no shell runs its next command."""
        for member in (pid, *ProcessTable().get_descendants(pid)):
            send_signal(member, signal.SIGKILL)

    def kill_all(self) -> None:
        """Kill and reap every descendant except the daemon, without reporting the exits."""
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while self._has_children and time.monotonic() < deadline:
            self._send_sigkill_to_all()
            time.sleep(_KILL_POLL_SECONDS)
            self._reap_children()
        self._stop_signal = self._kill_deadline = None
        self._unsignaled_pids = set()

    def _enqueue_signal(self, number: int, _frame: object) -> None:
        # SIGCHLD only has to wake `poll`.
        if number != signal.SIGCHLD:
            self._received_signals.append(number)

    def _forward_signal(self, number: int) -> None:
        table = ProcessTable()
        targets = [pid for root in self._processes for pid in table.get_signal_targets(root)]
        if number in STOP_SIGNALS:
            descendants = {pid for root in self._processes for pid in table.get_descendants(root)}
            self._unsignaled_pids = descendants - set(targets)
            self._stop_signal = number
        for pid in targets:
            send_signal(pid, number)

    def _signal_orphans(self) -> None:
        """Stop the processes whose wrapper, such as `conda run`, exited without forwarding the signal.

        The kernel does not report a reparenting, so every poll checks.
        """
        if self._stop_signal is None or not self._unsignaled_pids:
            return
        table = ProcessTable()
        orphans = set(table.get_children(os.getpid())) & self._unsignaled_pids
        for pid in {
            pid for root in orphans for pid in table.get_signal_targets(root)
        } & self._unsignaled_pids:
            self._unsignaled_pids.discard(pid)
            send_signal(pid, self._stop_signal)

    def _send_sigkill_to_all(self) -> None:
        for pid in (*self._processes, *self._list_descendants()):
            send_signal(pid, signal.SIGKILL)

    def _list_descendants(self) -> list[int]:
        daemon_pid = self._daemon.pid if self._daemon else None
        return [pid for pid in ProcessTable().get_descendants(os.getpid()) if pid != daemon_pid]

    def _reap_children(self) -> list[ProcessExit]:
        exits: list[ProcessExit] = []
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    if self._daemon and self._has_children and not self._processes:
                        self._has_children = bool(self._list_descendants())
                    return exits
                code = os.waitstatus_to_exitcode(status)
                if self._daemon and pid == self._daemon.pid:
                    self._daemon.returncode, self._daemon = code, None
                elif pid in self._processes:
                    if process := self._processes.pop(pid):
                        process.returncode = code
                    exits.append(ProcessExit(pid, code if code >= 0 else 128 - code, time.time()))
        self._has_children = False
        return exits
