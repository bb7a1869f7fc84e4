"""Defers garbage collection while torch is imported, where it takes a tenth of the time and frees little."""

import gc
import sys
from types import ModuleType

from rackline.import_hooks import ImportHooks

_MODULE_NAMES = ("torch", "torch._dynamo")
_IMPORT_THRESHOLD = 2_000_000
"""More objects than either import creates. The collector stays enabled, in case an import raises."""


def defer_collection_during_imports() -> None:
    """Raise the collector's threshold for the duration of each import of _MODULE_NAMES."""
    saved_thresholds: list[tuple[int, ...]] = []

    def raise_threshold(_: ModuleType) -> None:
        saved_thresholds.append(gc.get_threshold())
        gc.set_threshold(_IMPORT_THRESHOLD)

    def restore_threshold(_: ModuleType) -> None:
        # This moves the new objects to the oldest generation without traversing them.
        gc.freeze()
        gc.unfreeze()
        gc.set_threshold(*saved_thresholds.pop())

    hooks = ImportHooks(
        before=dict.fromkeys(_MODULE_NAMES, raise_threshold),
        after=dict.fromkeys(_MODULE_NAMES, restore_threshold),
    )
    sys.meta_path.insert(0, hooks)
