"""Patches Lightning's Trainer and Fabric, which read the world size from arguments, not from WORLD_SIZE."""

import functools
import os
from typing import Any

from rackline.worker.context import ProcessContext
from rackline.worker.runtime_directory import Event


def patch_constructor(context: ProcessContext, module: Any, class_name: str) -> None:
    """Default `num_nodes` and `devices` of the class `class_name` to the job's pods and their processes."""
    patched_class = getattr(module, class_name)
    original = patched_class.__init__

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        # After training, a script may evaluate on one device.
        is_auxiliary = kwargs.get("devices") == 1 and context.directory.has_event(Event.WORLD_FORMED)
        if is_auxiliary or not context.is_in_pod or context.plan.independent_workers or context.is_standalone:
            original(self, *args, **kwargs)
            return
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        if kwargs.get("num_nodes", 1) == 1:
            kwargs["num_nodes"] = context.node_count
        if kwargs.get("devices", "auto") == "auto" and local_world_size > 1:
            kwargs["devices"] = local_world_size
        original(self, *args, **kwargs)
        is_only_process = local_world_size == 1 and not context.is_under_launcher
        if is_only_process and getattr(self.strategy, "num_processes", 1) > 1:
            context.claim_pod("lightning")
            # While LOCAL_RANK is set, Lightning waits for the other ranks instead of starting them.
            os.environ.pop("LOCAL_RANK", None)
            os.environ.pop("RANK", None)

    patched_class.__init__ = initialize
