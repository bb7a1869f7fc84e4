"""Attaches the Communicator to the training frameworks of an unchanged script."""

import functools
import gc
import os
import sys
from types import ModuleType

from rackline.adapters import deepspeed, fsdp, fsdp1, zero_redundancy
from rackline.adapters.context import AdapterContext, ProgressSink
from rackline.adapters.ddp import DdpAdapter
from rackline.import_hooks import ImportCallback, ImportHooks
from rackline.plan import Plan

__all__ = ["ProgressSink", "get_adapters", "install"]


class Adapters:
    """The framework adapters of a process. It is a singleton, because the adapters patch torch."""

    def __init__(self) -> None:
        # A DataLoader worker must not collect a discarded model, whose gloo groups have no threads there.
        os.register_at_fork(after_in_child=gc.freeze)
        self.context = AdapterContext()
        self.ddp = DdpAdapter(self.context)
        self.fsdp = fsdp.FsdpAdapter(self.context)
        self._patch_when_imported(
            {
                fsdp.MODULE_NAME: self.fsdp.patch_module,
                fsdp1.MODULE_NAME: fsdp1.Fsdp1Adapter(self.context).patch_module,
                deepspeed.MODULE_NAME: deepspeed.DeepSpeedAdapter(self.context).patch_module,
                zero_redundancy.MODULE_NAME: zero_redundancy.ZeroRedundancyAdapter(
                    self.context, self.ddp
                ).patch_module,
            }
        )

    def _patch_when_imported(self, patches: dict[str, ImportCallback]) -> None:
        """Apply each of `patches` when its module is first imported.

        Importing an unused framework would take seconds.
        """
        deferred: dict[str, ImportCallback] = {}
        for name, patch in patches.items():
            if name in sys.modules:
                self._apply_patch(patch, sys.modules[name])
            else:
                deferred[name] = functools.partial(self._apply_patch, patch)
        sys.meta_path.insert(0, ImportHooks(before={}, after=deferred))

    def _apply_patch(self, patch: ImportCallback, module: ModuleType) -> None:
        try:
            patch(module)
        except (AttributeError, ImportError) as error:
            # The script may only import the framework, so this is reported only if no adapter attaches.
            self.context.patch_errors.append(f"this release of {module.__name__} is not supported ({error})")


@functools.cache
def get_adapters() -> Adapters:
    """Return this process's adapters. The first call patches torch."""
    return Adapters()


def install(plan: Plan, progress: ProgressSink) -> None:
    """Apply `plan` to the models whose first training step follows this call, and report to `progress`."""
    get_adapters().context.configure(plan, progress)
