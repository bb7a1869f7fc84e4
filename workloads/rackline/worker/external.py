"""Runs one member of a Plan under another scheduler, such as Slurm, which assigns the ranks."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rackline.plan import Plan
from rackline.plan.model import Role
from rackline.worker.commands import is_launcher_command, is_python
from rackline.worker.launcher import (
    LaunchError,
    find_member_position,
    prepare_environment,
    read_integer_variable,
    serve_role,
)
from rackline.worker.runner import POLL_INTERVAL_SECONDS, report_start_failure
from rackline.worker.runtime_directory import RuntimeDirectory
from rackline.worker.supervisor import Supervisor


def launch_worker(plan: Plan, command: Sequence[str]) -> int:
    """Run `command` once with the runtime attached, and return its exit code.

    Raises LaunchError unless RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT are set and fit `plan`.
    WORLD_SIZE counts processes, or workers if the command starts its own processes.
    """
    plan = _with_rendezvous_from_environment(plan)
    rank, world_size = read_integer_variable("RANK"), read_integer_variable("WORLD_SIZE")
    can_start_ranks = is_launcher_command(command) or not is_python(command[0])
    if world_size != plan.world_size and not (world_size == len(plan.workers) and can_start_ranks):
        raise LaunchError(f"WORLD_SIZE is {world_size}, but the plan is for {plan.world_size} processes")
    if rank >= world_size:
        raise LaunchError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {world_size}")
    with tempfile.TemporaryDirectory(prefix="rackline-") as root, Supervisor() as supervisor:
        env = prepare_environment(plan, RuntimeDirectory(Path(root)), command)
        env.setdefault("LOCAL_RANK", str(rank % (world_size // len(plan.workers))))
        try:
            supervisor.start_process(command, env)
        except OSError as error:
            return report_start_failure(command[0], error)
        exits = []
        while supervisor.is_running:
            exits += supervisor.poll(POLL_INTERVAL_SECONDS)
        return exits[0].code


def launch_role(plan: Plan, role: Role, index: int) -> None:
    """Run the server, aggregator or engine with `index`, for workers that `launch_worker` runs."""
    serve_role(_with_rendezvous_from_environment(plan), role, find_member_position(plan, role, index))


def _with_rendezvous_from_environment(plan: Plan) -> Plan:
    if not os.environ.get("MASTER_ADDR"):
        raise LaunchError("MASTER_ADDR is not set; set it to the host of rank 0")
    return replace(plan, port=read_integer_variable("MASTER_PORT"))
