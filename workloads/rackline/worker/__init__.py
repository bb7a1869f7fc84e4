"""The worker runtime. The names exported here are optional for scripts."""

import importlib
from typing import TYPE_CHECKING, Any

from rackline.worker.environment import get_restart_count
from rackline.worker.recorder import report

if TYPE_CHECKING:
    from rackline.worker.sampler import BalancedSampler
    from rackline.worker.state.training_state import TrainingState

__all__ = ["BalancedSampler", "TrainingState", "get_restart_count", "report"]

_LAZY_MODULES = {"BalancedSampler": "sampler", "TrainingState": "state.training_state"}
"""These import torch, which the operator and the launcher do not need."""


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
