"""The first process of a pod: finds the pod in the Plan, then runs the command or an offload role."""

import argparse
import contextlib
import gzip
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from rackline.plan import DocumentError, Plan
from rackline.plan.model import Role
from rackline.plan.routes import validate_route_names
from rackline.worker.barrier import wait_at_barrier
from rackline.worker.commands import is_python
from rackline.worker.environment import with_default_variables
from rackline.worker.generations import GenerationLoop
from rackline.worker.link_emulation import install_link_emulation
from rackline.worker.log import log_message
from rackline.worker.monitor import (
    DEFAULT_MESSAGE_BYTES,
    SAMPLE_INTERVAL_SECONDS,
    Monitor,
    build_termination_message,
)
from rackline.worker.runtime_directory import RuntimeDirectory
from rackline.worker.services import LauncherService
from rackline.worker.state.service import StateService


class LaunchError(Exception):
    """The worker cannot start. The message names the setting to change."""


def read_plan(path: Path) -> Plan:
    """Read a Plan from a JSON file, gzipped if its suffix is `.gz`. Raises LaunchError if it is invalid."""
    try:
        data = path.read_bytes()
        plan = Plan.from_json(gzip.decompress(data) if path.suffix == ".gz" else data)
        validate_route_names(plan)
        return plan
    except OSError as error:
        raise LaunchError(f"{path}: {error.strerror or error}") from error
    except DocumentError as error:
        raise LaunchError(f"{path}: {error}; generate it with `rackline plan JOB -o json`") from error


def read_integer_variable(name: str) -> int:
    """Return the environment variable `name` as a non-negative integer, or raise LaunchError."""
    value = os.environ.get(name, "")
    if not value.isdecimal():
        raise LaunchError(
            f"{name} must be set to a non-negative integer; it is {repr(value) if value else 'not set'}"
        )
    return int(value)


def find_member_position(plan: Plan, role: Role, index: int) -> int:
    """Return the Plan position of the `role` pod whose index label is `index`, or raise LaunchError."""
    members = {"server": plan.servers, "aggregator": plan.aggregators}.get(role, plan.workers)
    for position, member in enumerate(members):
        if member.index == index:
            return position
    raise LaunchError(f"the plan has no {role} with index {index}")


def prepare_environment(plan: Plan, directory: RuntimeDirectory, command: Sequence[str]) -> dict[str, str]:
    """Install the runtime in `directory`, and return the environment for `command`, without ranks."""
    env = directory.install_runtime(plan, with_default_variables(plan, os.environ, plan.processes_per_worker))
    if not is_python(command[0]):
        env["PATH"] = directory.install_shims(env.get("PATH", os.defpath))
    return env


def serve_role(plan: Plan, role: Role, position: int) -> None:
    """Run a server, aggregator or engine in this process until the workers have finished."""
    os.environ.update(with_default_variables(plan, os.environ, process_count=1))
    install_link_emulation()
    from rackline.sync.offload import serve

    serve(plan, role, position, log_message)


def _create_services(directory: RuntimeDirectory) -> list[LauncherService]:
    return [StateService(directory)]


def _run_worker(plan: Plan, node_rank: int, options: argparse.Namespace) -> int:
    directory = RuntimeDirectory(Path(tempfile.mkdtemp(prefix="run-", dir=options.scratch)))
    env = prepare_environment(plan, directory, options.command)
    loop = GenerationLoop(plan, plan.workers[node_rank].index, directory, _create_services(directory))
    port = options.port or plan.get_launcher_address(node_rank)[1]
    try:
        loop.endpoint.start_server(options.host, port)
    except OSError as error:
        raise LaunchError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}); change spec.port"
        ) from error
    threading.Thread(target=_sample_usage_forever, args=(loop.monitor,), daemon=True).start()
    exit_code = loop.run_command(options.command, env)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The termination message must still be written.
    max_bytes = int(os.environ.get("RACKLINE_MESSAGE_BYTES", DEFAULT_MESSAGE_BYTES))
    with contextlib.suppress(OSError):
        options.termination_log.write_text(build_termination_message(loop.get_progress(), max_bytes))
    return exit_code


def _sample_usage_forever(monitor: Monitor) -> None:
    while True:
        monitor.sample_usage()
        time.sleep(SAMPLE_INTERVAL_SECONDS)


def main() -> int:
    """Run the pod that RACKLINE_ROLE and RACKLINE_INDEX name, and return its exit code."""
    parser = argparse.ArgumentParser(prog="rackline launcher")
    parser.add_argument("--plan", type=Path, required=True)
    parser.add_argument("--scratch", required=True)
    parser.add_argument("--host", default="")
    parser.add_argument("--port", type=int)
    parser.add_argument("--termination-log", type=Path, default=Path("/dev/termination-log"))
    parser.add_argument("command", nargs="*")
    options = parser.parse_args()
    # The first process of a container ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        plan, role = read_plan(options.plan), cast(Role, os.environ.get("RACKLINE_ROLE", "worker"))
        position = find_member_position(plan, role, read_integer_variable("RACKLINE_INDEX"))
        if role == "worker":
            return _run_worker(plan, position, options)
        wait_at_barrier(plan, role)
        os.environ.update(MASTER_ADDR=plan.workers[0].host, MASTER_PORT=str(plan.port))
        serve_role(plan, role, position)
    except LaunchError as error:
        log_message(str(error))
        return 1
    return 0
