"""Patches `torch.multiprocessing.spawn` and `start_processes`."""

import functools
import inspect
from typing import Any

from rackline.worker.context import ProcessContext


def patch_start_processes(context: ProcessContext, spawn_module: Any) -> None:
    """Patch `start_processes` so that a script that spawns all of the pod's ranks runs once per pod.

    The script may have read RANK and WORLD_SIZE already, so it is relaunched with values that count pods.
    WorldGuard would detect the same case, but only after every copy had spawned its processes.
    """
    original = spawn_module.start_processes
    signature = inspect.signature(original)

    @functools.wraps(original)
    def start_processes(*args: Any, **kwargs: Any) -> Any:
        process_count = signature.bind(*args, **kwargs).arguments.get("nprocs", 1)
        spawns_all_ranks = (
            context.copy_rank is not None and process_count == context.plan.processes_per_worker
        )
        if spawns_all_ranks and context.can_relaunch:
            context.request_relaunch()
        return original(*args, **kwargs)

    spawn_module.start_processes = start_processes
