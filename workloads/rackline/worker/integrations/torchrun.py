"""Patches torchrun and its callers: `tune run`, `accelerate launch` on GPUs, and `elastic_launch`."""

import functools
import sys
from typing import Any

from rackline.worker.context import ProcessContext
from rackline.worker.runtime_directory import Event

_UNLIMITED_TIMEOUT_SECONDS = 7 * 24 * 3600


def patch_launch_agent(context: ProcessContext, launcher_api: Any) -> None:
    """Patch torchrun to claim the pod and use the Plan's rendezvous, overriding its flags."""
    original = launcher_api.launch_agent

    @functools.wraps(original)
    def launch_agent(config: Any, *args: Any, **kwargs: Any) -> Any:
        context.claim_pod("torchrun")
        if config.max_nodes == 1 and "--standalone" in sys.argv and _has_nnodes_flag():
            context.mark_standalone()
        if context.should_join_world and context.node_count > 1:
            plan = context.plan
            config.min_nodes = config.max_nodes = context.node_count
            # Only the static backend keeps the node rank. c10d sorts by address, which undoes the rack order.
            config.rdzv_backend = "static"
            config.rdzv_endpoint = f"{plan.workers[0].host}:{plan.port}"
            config.rdzv_configs = {**config.rdzv_configs, "rank": context.node_rank}
            # torchrun puts the run ID in a directory name, and the token contains slashes.
            config.run_id = plan.token.replace("/", "-") or "none"
        return original(config, *args, **kwargs)

    launcher_api.launch_agent = launch_agent


def patch_shutdown_timeout(context: ProcessContext, multiprocessing_api: Any) -> None:
    """Disable torchrun's shutdown timeout in a stopping pod, so that the kubelet's grace period applies.

    torchrun kills the ranks after 30 s. TORCH_ELASTIC_SHUTDOWN_TIMEOUT is missing from older releases, and
    would also delay the exit after a rank has failed.
    """
    original = multiprocessing_api.PContext.close

    @functools.wraps(original)
    def close(self: Any, death_sig: Any = None, *args: Any, **kwargs: Any) -> Any:
        if context.directory.has_event(Event.POD_STOPPING):
            return original(self, death_sig, _UNLIMITED_TIMEOUT_SECONDS)
        return original(self, death_sig, *args, **kwargs)

    multiprocessing_api.PContext.close = close


def _has_nnodes_flag() -> bool:
    return any(word.startswith("--nnodes") for word in sys.argv)
