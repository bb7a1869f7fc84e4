"""The environment variables of a worker's processes."""

import os
from collections.abc import Mapping

from rackline.plan import Plan

GENERATION_VARIABLE = "RACKLINE_GENERATION"
RESTART_COUNT_VARIABLE = "RACKLINE_RESTART_COUNT"


def get_restart_count() -> int:
    """Return the job's `status.restarts` at the start of this process, or 0 outside a job."""
    return int(os.environ.get(RESTART_COUNT_VARIABLE, 0))


def build_restart_environment(generation: int, restart_count: int) -> dict[str, str]:
    """Return the variables for `generation` and `restart_count`, including torchrun's."""
    return {
        GENERATION_VARIABLE: str(generation),
        RESTART_COUNT_VARIABLE: str(restart_count),
        "TORCHELASTIC_RESTART_COUNT": str(restart_count),
    }


def build_rank_environment(
    *,
    node_rank: int,
    node_count: int,
    processes_per_node: int,
    master_address: str,
    master_port: int,
    local_rank: int | None = None,
) -> dict[str, str]:
    """Return the variables that torch.distributed and torchrun read.

    Without `local_rank` they are for a command that runs once in the pod and starts its own processes:
    RANK and WORLD_SIZE then count pods.
    """
    local_world_size = 1 if local_rank is None else processes_per_node
    variables = {
        "RANK": node_rank * local_world_size + (local_rank or 0),
        "WORLD_SIZE": node_count * local_world_size,
        "LOCAL_RANK": local_rank or 0,
        "LOCAL_WORLD_SIZE": local_world_size,
        "MASTER_ADDR": master_address,
        "MASTER_PORT": master_port,
        "NODE_RANK": node_rank,
        "GROUP_RANK": node_rank,
        "JOB_COMPLETION_INDEX": node_rank,
        "GROUP_WORLD_SIZE": node_count,
        "PET_NNODES": node_count,
        "PET_NODE_RANK": node_rank,
        "PET_NPROC_PER_NODE": processes_per_node,
        "PET_MASTER_ADDR": master_address,
        "PET_MASTER_PORT": master_port,
    }
    return {name: str(value) for name, value in variables.items()}


RANK_VARIABLE_NAMES = frozenset(
    build_rank_environment(node_rank=0, node_count=1, processes_per_node=1, master_address="", master_port=0)
)


def get_thread_count(cpu_count: float, process_count: int) -> int:
    """Return OMP_NUM_THREADS for each of `process_count` processes that share `cpu_count` CPUs."""
    return max(1, int(cpu_count) // process_count)


def with_default_variables(plan: Plan, env: Mapping[str, str], process_count: int) -> dict[str, str]:
    """Return `env` plus the defaults that it does not set, for one of `process_count` processes."""
    defaults = {"PYTHONUNBUFFERED": "1", **plan.env}
    # By default torch starts a thread for each of the node's cores, whatever the pod's CPU limit.
    if cpu_count := env.get("RACKLINE_CPUS"):
        defaults["OMP_NUM_THREADS"] = str(get_thread_count(float(cpu_count), process_count))
    elif process_count > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    return defaults | dict(env)
