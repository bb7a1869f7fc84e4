"""Classifies a loop's arguments, detects aliasing and verifies that all workers pass the same values."""

import itertools
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rackline.loops.analysis.integers import ANY_INTEGER, make_constant
from rackline.loops.analysis.program import get_display_name
from rackline.loops.analysis.values import NUMBER_VALUE, OPAQUE_VALUE, TupleValue, Value, ValueKind
from rackline.loops.distarray import DistArray
from rackline.loops.errors import LoopError
from rackline.loops.relaxed import Accumulator, WriteBuffer
from rackline.loops.space import compute_checksum
from rackline.loops.transport import Array, WorkerGroup

_MAX_OVERLAP_WORK = 100_000


@dataclass(frozen=True)
class ArrayType:
    """The properties of an array argument that the analysis depends on."""

    root: str
    """The first parameter that is bound to this same array."""
    shape: tuple[int, ...]
    kind: str
    is_sharded: bool = False
    merges: int = 0
    """The `merges` of a WriteBuffer, or 0 for any other array."""


ArgumentType = ArrayType | Value


def get_dtype_kind(dtype: np.dtype[Any]) -> str:
    return {"i": "i", "u": "i", "f": "f"}.get(dtype.kind, "")


def unwrap_buffer(argument: Any) -> Any:
    return argument.array if isinstance(argument, WriteBuffer) else argument


class Arguments:
    """The values, types and alias roots of one call's arguments, by parameter name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {name: _normalize_scalar(argument) for name, argument in values.items()}
        self.types: dict[str, ArgumentType] = {}
        self.roots: dict[str, str] = {}
        roots_by_identity: dict[object, str] = {}
        for name, argument in self.values.items():
            identity: object = id(argument)
            if isinstance(argument, np.ndarray):
                identity = argument.ctypes.data, argument.shape, argument.strides, argument.dtype
            self.roots[name] = roots_by_identity.setdefault(identity, name)
            self.types[name] = _infer_type(self.roots[name], argument)

    @property
    def arrays(self) -> dict[str, Array | DistArray]:
        return {
            name: unwrap_buffer(self.values[name])
            for name, argument_type in self.types.items()
            if isinstance(argument_type, ArrayType) and argument_type.root == name
        }

    def check_writes(self, written_arrays: Collection[str]) -> None:
        """Raise LoopError if an array in `written_arrays` is not writable or overlaps another argument."""
        arrays = self.arrays
        for name in written_arrays:
            array = arrays[name]
            if isinstance(array, np.ndarray) and (reason := _get_unwritable_reason(array)):
                raise LoopError(f"the loop writes to `{get_display_name(name)}`, which {reason}: pass a copy")
        for (name, array), (other_name, other) in itertools.combinations(arrays.items(), 2):
            if (name in written_arrays or other_name in written_arrays) and _may_share_memory(array, other):
                raise LoopError(
                    f"`{get_display_name(name)}` and `{get_display_name(other_name)}` overlap in memory, and "
                    "the loop writes to one: pass the array once and subscript it in the body, or pass a copy"
                )

    def verify_consistency(
        self, workers: WorkerGroup, written_arrays: Collection[str], shared_inputs: Mapping[str, str]
    ) -> None:
        """Raise LoopError unless all workers have the same `shared_inputs` and read-only arguments.

        Written arrays that differ are overwritten with the values of worker 0.
        """
        signatures = {description: zlib.crc32(text.encode()) for description, text in shared_inputs.items()}
        checksums = {}
        for name, argument in self.values.items():
            array = unwrap_buffer(argument)
            signature = f"{self.types[name]} {getattr(argument, 'combine', '')}"
            if isinstance(array, np.ndarray | DistArray):
                signature += array.dtype.str
            elif not isinstance(array, Accumulator):
                signature += repr(array)
            if isinstance(array, np.ndarray) and self.roots[name] == name:
                if name in written_arrays:
                    checksums[name] = compute_checksum(array)
                else:
                    signature += str(compute_checksum(array))
            description = f"`{get_display_name(name)}`"
            signatures[description] = zlib.crc32(signature.encode(), signatures.get(description, 0))
        reports = workers.all_gather_json([signatures, checksums], "a loop")
        for rank, (peer_report, _) in enumerate(reports):
            for description, signature in reports[0][0].items():
                if peer_report.get(description) != signature:
                    raise LoopError(
                        f"{description} differs between workers 0 and {rank}: every worker must make "
                        "the same call with the same data, so seed all random generators"
                    )
        for name in checksums:
            if len({peer_report[name] for _, peer_report in reports}) > 1:
                # As in DistributedDataParallel, training starts from the parameters of rank 0.
                workers.broadcast(unwrap_buffer(self.values[name]))


def _normalize_scalar(argument: Any) -> Any:
    return int(argument) if isinstance(argument, np.signedinteger) else argument


def _infer_type(name: str, argument: Any) -> ArgumentType:
    array = unwrap_buffer(argument)
    if isinstance(array, DistArray) or type(array) in (np.ndarray, np.memmap):
        if not array.shape or array.dtype.kind not in "biufc":
            raise LoopError(
                f"`{get_display_name(name)}` must be numeric with at least one axis, "
                f"got {array.dtype} {array.shape}"
            )
        merges = argument.merges if isinstance(argument, WriteBuffer) else 0
        return ArrayType(name, array.shape, get_dtype_kind(array.dtype), isinstance(array, DistArray), merges)
    return (
        ValueKind.ACCUMULATOR if isinstance(argument, Accumulator) else _infer_constant_type(name, argument)
    )


def _infer_constant_type(name: str, argument: Any) -> Value:
    match argument:
        case bool() | float() | complex() | np.bool_() | np.inexact():
            return NUMBER_VALUE
        case int():
            return make_constant(argument)
        case np.integer():
            return ANY_INTEGER
        case tuple():
            return TupleValue(tuple(_infer_constant_type(name, item) for item in argument))
        case None | str() | np.dtype():
            return OPAQUE_VALUE
    raise LoopError(
        f"`{get_display_name(name)}` is or holds a {type(argument).__name__}. A loop takes numbers, "
        "tuples of numbers, plain NumPy arrays (for a tensor, pass .numpy()), "
        "DistArrays, WriteBuffers and Accumulators"
    )


def _get_unwritable_reason(array: Array) -> str | None:
    if not array.flags.writeable:
        return "is read-only"
    if isinstance(array, np.memmap) and array.mode not in (None, "c"):
        return "is mapped from a file that the workers would share"
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent and array.size:
            return "has overlapping strides"
        extent += stride * max(length - 1, 0)
    return None


def _may_share_memory(left: Array | DistArray, right: Array | DistArray) -> bool:
    if left is right:
        return True
    left_data, right_data = (
        array.local if isinstance(array, DistArray) else array for array in (left, right)
    )
    try:
        return np.shares_memory(left_data, right_data, _MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True
