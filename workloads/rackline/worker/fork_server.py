"""The launcher's client of the fork server, which lets a restarted process skip importing torch."""

import contextlib
import http.client
import json
import socket
import sys
import time
from collections.abc import Mapping, Sequence

from rackline.plan import Plan
from rackline.worker.cgroup import get_memory_headroom
from rackline.worker.commands import is_python
from rackline.worker.preload import PRELOADABLE_MODULES, SERVER_VARIABLE
from rackline.worker.references import has_rank_reference
from rackline.worker.runtime_directory import Event, RuntimeDirectory
from rackline.worker.supervisor import Supervisor

MODULES_PATH = "/preloaded-modules"
"""A GET returns the launcher's `ForkServer.module_names`, separated by spaces."""
PRELOAD_AT_START_VARIABLE = "RACKLINE_PRELOAD_AT_START"
"""If true, the user asserts that _INITIAL_MODULES are safe to import before the script's first line."""
_INITIAL_MODULES = ("torch", "torch._dynamo")
PRELOAD_DELAY_VARIABLE = "RACKLINE_PRELOAD_DELAY_SECONDS"
PRELOAD_DELAY_SECONDS = 15
"""After the first step. The server's imports would slow the steps that the route tuner times."""
_MIN_HEADROOM_BYTES = 1 << 29
"""Below this distance from the container's memory limit, the server is stopped."""
_SERVER_BYTES = 1 << 29
"""An upper estimate of the server's private memory."""
_RESPONSE_TIMEOUT_SECONDS = 60
"""Includes the imports, if the server is still busy with them."""
_BACKGROUND_DUTY_CYCLE = 0.1
"""The fraction of one CPU that a delayed server uses for its imports, until it receives a request."""
_MAX_QUERIED_PEERS = 3
_PEER_TIMEOUT_SECONDS = 1
_MAX_RESPONSE_BYTES = 1024


def can_use_fork_server(command: Sequence[str], env: Mapping[str, str]) -> bool:
    """Return whether `command` is a Python interpreter whose arguments and `env` are equal for all ranks."""
    is_uniform = not any(map(has_rank_reference, (*command, *env.values())))
    return sys.platform == "linux" and is_python(command[0]) and is_uniform


def _runs_sitecustomize(command: Sequence[str]) -> bool:
    """Return whether the Python `command` has no option that could disable `sitecustomize`, as -I does."""
    first_argument = next((word for word in command[1:] if word != "-u"), "-")
    return first_argument in ("-c", "-m") or not first_argument.startswith("-")


def _read_delay_seconds(env: Mapping[str, str]) -> int:
    value = env.get(PRELOAD_DELAY_VARIABLE, "")
    return int(value) if value.isdecimal() else PRELOAD_DELAY_SECONDS


def _fetch_module_names(plan: Plan, node_rank: int) -> list[str]:
    """Return the modules that another worker of `plan` preloads, or an empty list if none is known to."""
    peer_ranks = [peer_rank for peer_rank in range(len(plan.workers)) if peer_rank != node_rank]
    for peer_rank in peer_ranks[:_MAX_QUERIED_PEERS]:
        host, port = plan.get_launcher_address(peer_rank)
        connection = http.client.HTTPConnection(host, port, timeout=_PEER_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("GET", MODULES_PATH)
            names = connection.getresponse().read(_MAX_RESPONSE_BYTES).decode("latin-1").split()
            # The endpoint has no authentication, so a response cannot name any other module.
            if names[:1] == ["torch"] and set(names) <= set(PRELOADABLE_MODULES):
                return names
    return []


class ForkServer:
    """Runs at most one server for `command`, and tries to start one at most once in each generation."""

    def __init__(self, command: Sequence[str], directory: RuntimeDirectory, supervisor: Supervisor) -> None:
        self._command, self._directory, self._supervisor = command, directory, supervisor
        self.module_names: list[str] = []
        """The modules that are known to be safe to import before the command."""
        self._connection: socket.socket | None = None
        self._has_tried_start = False
        self._first_step_seen_at: float | None = None

    def begin_generation(self) -> None:
        """Allow another start, since the server may have been killed with the failed processes."""
        self._has_tried_start = False
        self._first_step_seen_at = None

    def update_server(self, env: Mapping[str, str], *, has_restarted: bool) -> None:
        """Start the server with `env` once training runs, and stop it if memory headroom is low.

        Unless the pod `has_restarted` in place, the start waits for the delay in PRELOAD_DELAY_VARIABLE.
        """
        if self._connection:
            if get_memory_headroom() < _MIN_HEADROOM_BYTES:
                self.stop_server()
        elif not self._has_tried_start and any(entry["step"] for entry in self._directory.read_heartbeats()):
            self._first_step_seen_at = self._first_step_seen_at or time.monotonic()
            delay_seconds = 0 if has_restarted else _read_delay_seconds(env)
            if time.monotonic() >= self._first_step_seen_at + delay_seconds:
                self._read_observed_modules()
                self._start_server(env, _BACKGROUND_DUTY_CYCLE if delay_seconds else 1)

    def start_before_command(self, plan: Plan, node_rank: int, env: Mapping[str, str]) -> None:
        """Start the server with `env` before this pod first runs the command, if its modules are known.

        The pod then imports torch once, instead of once in each rank and again in the server, where it would
        compete with the training. A pod that joins a running job gets the modules from another worker.
        """
        if plan.generation > plan.attempt:
            self.module_names = _fetch_module_names(plan, node_rank)
        is_requested = env.get(PRELOAD_AT_START_VARIABLE, "").lower() in ("true", "1")
        if is_requested and not self.module_names and _runs_sitecustomize(self._command):
            self.module_names = list(_INITIAL_MODULES)
        if self.module_names:
            self._start_server(env, duty_cycle=1)

    def fork_process(self, env: Mapping[str, str]) -> int | None:
        """Start the command with `env` and return its pid, or return None if there is no working server."""
        if not self._connection:
            return None
        try:
            self._connection.sendall(json.dumps(env).encode() + b"\n")
            with self._connection.makefile("rb") as responses:
                pid = int(responses.readline())
        except (OSError, ValueError):
            self.stop_server()
            return None
        self._supervisor.adopt_process(pid)
        return pid

    def stop_server(self) -> None:
        """Kill the server, if it runs."""
        if self._connection:
            self._connection.close()
            self._connection = None
            self._supervisor.kill_daemon()

    def _read_observed_modules(self) -> None:
        # A forked process records nothing, so the previous modules then remain valid.
        if record := json.loads(self._directory.read_event_message(Event.PRELOADABLE) or "{}"):
            # Equal arguments prove that the command itself runs `sitecustomize`, where the server waits.
            self.module_names = record["modules"] if record["arguments"] == list(self._command[1:]) else []

    def _start_server(self, env: Mapping[str, str], duty_cycle: float) -> None:
        self._has_tried_start = True
        if not self.module_names or get_memory_headroom() < _MIN_HEADROOM_BYTES + _SERVER_BYTES:
            return
        self._connection, server_end = socket.socketpair()
        self._connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        with server_end, contextlib.suppress(OSError):
            descriptor = server_end.fileno()
            settings = " ".join([str(descriptor), str(duty_cycle), *self.module_names])
            self._supervisor.start_daemon(self._command, {**env, SERVER_VARIABLE: settings}, descriptor)
