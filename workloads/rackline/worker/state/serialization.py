"""Pickles state dicts without their tensors' data. Only listed classes are written or loaded."""

import argparse
import collections
import datetime
import enum
import functools
import io
import pathlib
import pickle
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from rackline.worker.state.records import StateError


def serialize_state(state: object) -> tuple[bytes, list[Tensor]]:
    """Return the pickle of `state`, and the tensors to which it refers by index.

    Raises StateError if `state` holds an object that `deserialize_state` would refuse.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5)
    pickler.tensors = []
    try:
        pickler.dump(state)
    except (pickle.PicklingError, TypeError) as error:
        raise StateError(f"a state_dict cannot be serialized ({error})") from error
    return file.getvalue(), pickler.tensors


def deserialize_state(data: bytes, get_tensor: Callable[[int], Tensor | None]) -> Any:
    """Return the state in `data`. Raises UnpicklingError if it names a global that is not allowed."""
    allowed_globals = _get_allowed_globals() | {_get_global_name(_get_tensor): get_tensor}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) not in allowed_globals:
                raise pickle.UnpicklingError(f"the training state refers to {module}.{name}, which is unsafe")
            return allowed_globals[module, name]

    return Unpickler(io.BytesIO(data)).load()


def get_dtype(name: str) -> torch.dtype:
    """Return the dtype for which `str` gives `name`."""
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise pickle.UnpicklingError(f"{name!r} is not a dtype")
    return dtype


class _Pickler(pickle.Pickler):
    tensors: list[Tensor]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _get_tensor, (len(self.tensors) - 1,)
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            name = _get_global_name(value)
            if name not in _BUILTIN_GLOBALS and name not in _get_allowed_globals():
                raise StateError(
                    f"a state_dict holds {'.'.join(name)}, which cannot be loaded safely; use plain values, "
                    "or pass it to torch.serialization.add_safe_globals"
                )
        elif isinstance(value, torch.dtype):
            return get_dtype, (str(value),)
        elif isinstance(value, enum.Enum):
            return _get_enum_member, (*_get_global_name(type(value)), value.value)
        elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
            shape = value.shape if isinstance(value, numpy.ndarray) else None
            if value.dtype.kind in "biufcSU":
                return _build_array, (value.dtype.str, shape, value.tobytes())
        return NotImplemented


def _get_tensor(index: int) -> None:
    """A placeholder for tensor `index` in a pickle. `deserialize_state` substitutes its own function."""


def _get_enum_member(module: str, name: str, value: object) -> enum.Enum:
    enum_class = functools.reduce(getattr, name.split("."), sys.modules.get(module))
    if not (isinstance(enum_class, type) and issubclass(enum_class, enum.Enum)):
        raise pickle.UnpicklingError(f"{module}.{name} is not an Enum")
    return enum_class(value)


def _build_array(dtype: str, shape: tuple[int, ...] | None, data: bytes) -> Any:
    # A state holds an array only if the image has NumPy.
    values = __import__("numpy").frombuffer(data, dtype)
    return values[0] if shape is None else values.reshape(shape).copy()


def _get_global_name(value: Any) -> tuple[str, str]:
    return str(value.__module__), value.__qualname__


def _get_allowed_globals() -> dict[tuple[str, str], Any]:
    registered = (
        item[0] if isinstance(item, tuple) else item for item in torch.serialization.get_safe_globals()
    )
    return _BUILTIN_GLOBALS | {_get_global_name(value): value for value in registered}


_BUILTIN_GLOBALS: dict[tuple[str, str], Any] = {
    _get_global_name(value): value
    for value in (
        *(int, float, complex, list, dict, set, range, slice),
        *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
        *(argparse.Namespace, datetime.timedelta, pathlib.PosixPath, torch.Size, torch.device),
        *(_get_tensor, _get_enum_member, _build_array, get_dtype),
    )
}
