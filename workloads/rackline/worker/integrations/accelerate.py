"""Patches Hugging Face Accelerate, which Trainer also uses."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from rackline.worker.context import ProcessContext


def patch_launch_utilities(context: ProcessContext, launch_utilities: Any) -> None:
    """Make `accelerate launch` start this pod's ranks through torchrun, which joins the planned world."""
    # Without this variable Accelerate creates no process group on CPUs.
    if _should_train_on_cpus(context):
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    for name in ("prepare_multi_gpu_env", "prepare_deepspeed_cmd_env"):
        setattr(launch_utilities, name, _wrap_distributed_launcher(context, getattr(launch_utilities, name)))
    launch_utilities.prepare_simple_launcher_cmd_env = _wrap_simple_launcher(
        context, launch_utilities.prepare_simple_launcher_cmd_env
    )


def _should_train_on_cpus(context: ProcessContext) -> bool:
    if not context.should_join_world or context.plan.accelerated or context.plan.world_size == 1:
        return False
    torch = sys.modules["torch"]
    return not getattr(torch, "accelerator", torch.cuda).is_available()


def _wrap_distributed_launcher(context: ProcessContext, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def prepare_environment(options: Any) -> Any:
        context.claim_pod("accelerate")
        if context.should_join_world:
            # --num_processes counts the processes of all machines.
            if options.num_processes == context.plan.world_size:
                options.num_processes = context.plan.processes_per_worker
            else:
                options.num_processes = max(1, options.num_processes // options.num_machines)
            options.num_machines, options.machine_rank = 1, 0
        return original(options)

    return prepare_environment


def _wrap_simple_launcher(context: ProcessContext, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def prepare_command(options: Any) -> Any:
        context.claim_pod("accelerate")
        if not context.should_join_world or getattr(options, "mpirun_hostfile", None):
            return original(options)
        # The simple launcher starts one process, and would only overwrite MASTER_ADDR and MASTER_PORT.
        options.num_processes = options.num_machines = 1
        command, env = original(options)
        if _should_train_on_cpus(context):
            env["ACCELERATE_USE_CPU"] = "true"
        if context.plan.processes_per_worker > 1:
            command = [sys.executable, "-m", "torch.distributed.run", "--no-python", *command]
        return command, env

    return prepare_command
