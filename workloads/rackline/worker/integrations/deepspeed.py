"""Patches the `deepspeed` command, which without a hostfile starts a separate world in each pod."""

import functools
import os
import sys
from typing import Any

from rackline.worker.context import ProcessContext


def patch_runner(context: ProcessContext, runner: Any) -> None:
    """Configure `deepspeed.launcher.runner` for its `--no_ssh` mode, with a hostfile of all pods."""
    original = runner.parse_args

    @functools.wraps(original)
    def parse_args(*args: Any, **kwargs: Any) -> Any:
        options = original(*args, **kwargs)
        context.claim_pod("deepspeed")
        if context.should_join_world and not options.no_ssh:
            _configure_world(context, options, _get_device_indices(context, runner, options))
        return options

    runner.parse_args = parse_args


def _get_device_indices(context: ProcessContext, runner: Any, options: Any) -> list[int]:
    """Return the device of each of this pod's ranks. DeepSpeed sets CUDA_VISIBLE_DEVICES to them."""
    planned_count = context.plan.processes_per_worker
    if "localhost" in options.include + options.exclude:
        slots = {"localhost": max(planned_count, sys.modules["torch"].cuda.device_count())}
        return list(runner.parse_inclusion_exclusion(slots, options.include, options.exclude)["localhost"])
    count = options.num_gpus if options.num_gpus > 0 else planned_count
    visible = [
        int(name) for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.isdecimal()
    ]
    return visible[:count] if len(visible) >= count else list(range(count))


def _configure_world(context: ProcessContext, options: Any, device_indices: list[int]) -> None:
    # With --no_ssh the host names are never resolved.
    hosts = [f"node-{node_rank}" for node_rank in range(context.node_count)]
    hostfile = context.directory.root / "deepspeed-hostfile"
    hostfile.write_text("".join(f"{host} slots={max(device_indices) + 1}\n" for host in hosts))
    options.hostfile = str(hostfile)
    options.include = "@".join(f"{host}:{','.join(map(str, device_indices))}" for host in hosts)
    options.exclude, options.num_nodes, options.num_gpus = "", -1, -1
    options.no_ssh, options.node_rank = True, context.node_rank
    options.master_addr, options.master_port = context.plan.workers[0].host, context.plan.port
    os.environ["LOCAL_WORLD_SIZE"] = str(len(device_indices))
