"""The global random number generators of Python, NumPy and torch."""

import ctypes
import importlib
import random
import sys
from typing import Any

import torch
from torch import Tensor


def get_generator_states() -> dict[str, Any]:
    """Return the state of each generator that is in use, without tensors."""
    states = {"python": random.getstate(), "torch": _copy_to_bytes(torch.get_rng_state())}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    if torch.cuda.is_initialized():
        states["cuda"] = _copy_to_bytes(torch.cuda.get_rng_state())
        # A script that does not call `set_device` trains on another device than the current one.
        states["cuda_devices"] = list(map(_copy_to_bytes, torch.cuda.get_rng_state_all()))
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    """Restore the generators in `states`, which is a subset of what `get_generator_states` returned."""
    if "python" in states:
        random.setstate(states["python"])
    if "torch" in states:
        torch.set_rng_state(_copy_to_tensor(states["torch"]))
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])
    for index, state in enumerate(states.get("cuda_devices", [])[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(_copy_to_tensor(state), index)
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(_copy_to_tensor(states["cuda"]))


def _copy_to_bytes(state: Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def _copy_to_tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
