"""Describes each tensor of a state as a chunk of a named global tensor, and assigns it to a record."""

import json
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rackline.worker.state.records import DATA_OFFSET, StateError
from rackline.worker.state.serialization import get_dtype

FORMAT_VERSION = 1
_ALIGNMENT_BYTES = 64

Kind = Literal["private", "replicated", "sharded"]


class TensorEntry(NamedTuple):
    """The chunk of `sizes` at `offsets` in the tensor `name` of `shape`. Checkpoints store these fields."""

    name: str
    kind: Kind
    dtype: str
    device_type: str
    shape: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]
    sharding: str = ""
    """For a DTensor, the names of its mesh's dimensions and its placements."""
    part: int | None = None
    """The replicated part that holds the data; None for the rank record."""
    byte_offset: int = 0

    @property
    def byte_count(self) -> int:
        """The size of the chunk."""
        return math.prod(self.sizes) * get_dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Layout:
    """The entries of one rank's tensors, in pickle order."""

    entries: list[TensorEntry]
    end_offsets: dict[int | None, int]
    """The end offset of the tensors in the rank record (None), and in each replicated part."""
    table: bytes
    """The first line of the metadata. The pickle follows it."""


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a DTensor, without the slow import of that class."""
    return type(tensor).__name__ == "DTensor"


def get_local_tensor(tensor: Any) -> Tensor:
    """Return this rank's data of `tensor`."""
    local_tensor: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local_tensor


def describe_sharding(tensor: Any) -> str:
    """Return a key for the mesh and placements of the DTensor `tensor` at any world size."""
    placements = [(type(item).__name__, getattr(item, "dim", None)) for item in tensor.placements]
    return json.dumps([tensor.device_mesh.mesh_dim_names, placements])


def locate_chunk(shape: Sequence[int], template: Any) -> tuple[list[int], list[int]] | None:
    """Return the offsets and sizes of this rank's chunk of `shape`, sharded as the DTensor `template`.

    Return None if the shard is not one contiguous chunk, as with a strided or partial placement.
    """
    offsets, sizes, mesh = [0] * len(shape), list(shape), template.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    for mesh_dimension, placement in enumerate(template.placements):
        if type(placement).__name__ == "Shard":
            size = sizes[placement.dim]
            chunk_size = math.ceil(size / mesh.size(mesh_dimension))
            start = min(coordinate[mesh_dimension] * chunk_size, size)
            offsets[placement.dim] += start
            sizes[placement.dim] = min(chunk_size, size - start)
        elif not placement.is_replicate():
            return None
    return offsets, sizes


def list_named_tensors(state: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested mappings, lists and tuples, each with its dotted path."""
    if isinstance(state, Tensor):
        yield ".".join(path), state
    elif isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            if not isinstance(value, int | float | str):
                yield from list_named_tensors(value, (*path, str(key)))


def build_layout(
    state: object, tensors: Sequence[Tensor], replicated_addresses: Container[int], part_count: int
) -> Layout:
    """Return the layout of the `tensors` of `state`. Raises StateError if one is of an unsupported type.

    Those whose `data_ptr` is in `replicated_addresses` are divided among `part_count` parts, in the same way
    on every rank.
    """
    names = {id(tensor): name for name, tensor in list_named_tensors(state)}
    entries: list[TensorEntry] = []
    used_names = set()
    for index, tensor in enumerate(tensors):
        name = names.get(id(tensor), "")
        if not name or name in used_names:
            name = f"{name}#{index}"
        used_names.add(name)
        entries.append(_describe_tensor(name, tensor, replicated_addresses))

    parts = range(part_count if any(entry.kind == "replicated" for entry in entries) else 0)
    end_offsets: dict[int | None, int] = dict.fromkeys([None, *parts], DATA_OFFSET)
    for index, entry in sorted(enumerate(entries), key=lambda item: (-item[1].byte_count, item[1].name)):
        part = min(parts, key=end_offsets.__getitem__) if entry.kind == "replicated" else None
        entries[index] = entry._replace(part=part, byte_offset=end_offsets[part])
        end_offsets[part] += math.ceil(entry.byte_count / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    return Layout(entries, end_offsets, json.dumps([FORMAT_VERSION, entries]).encode() + b"\n")


def parse_metadata(metadata: bytes) -> tuple[list[TensorEntry], bytes]:
    """Return the entries and the pickle in a rank's metadata. Raises ValueError for a later format."""
    table, _, pickled_state = metadata.partition(b"\n")
    version, entries = json.loads(table)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"the training state has format version {version}; this release reads {FORMAT_VERSION}"
        )
    return [TensorEntry(*fields) for fields in entries], pickled_state


def _describe_tensor(name: str, tensor: Tensor, replicated_addresses: Container[int]) -> TensorEntry:
    local = get_local_tensor(tensor)
    is_dense = local.layout == torch.strided and not (local.is_quantized or local.is_meta)
    if type(local) not in (Tensor, torch.nn.Parameter) or not is_dense:
        raise StateError(f"{name} is a {type(local).__name__} that is not a dense tensor or a DTensor")
    shape, sizes = list(tensor.shape), list(local.shape)
    entry = TensorEntry(name, "private", str(local.dtype), local.device.type, shape, [0] * len(sizes), sizes)
    if is_dtensor(tensor):
        entry = entry._replace(sharding=describe_sharding(tensor))
        chunk = locate_chunk(shape, tensor)
        if chunk and (chunk[1] == sizes or not local.numel()):
            return entry._replace(kind="sharded", offsets=chunk[0])
    elif local.numel() and local.data_ptr() in replicated_addresses:
        return entry._replace(kind="replicated")
    return entry
