"""Rebuilds one rank's state from a snapshot, at the same world size or another."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rackline.worker.state.layout import (
    TensorEntry,
    describe_sharding,
    get_local_tensor,
    is_dtensor,
    list_named_tensors,
    locate_chunk,
)
from rackline.worker.state.serialization import deserialize_state, get_dtype, serialize_state

GENERATORS_KEY = "_generators"
RESIDUALS_KEY = "_residuals"
GRADIENT_ORDERS_KEY = "_gradient_orders"


class SnapshotReader(Protocol):
    """Reads one snapshot, from memory or from a directory."""

    step: int
    world_size: int
    ranks: list[int]
    """The ranks whose rank record is present."""

    def read_metadata(self, rank: int) -> tuple[list[TensorEntry], bytes]:
        """Return the entries and the pickle of `rank`."""

    def read_chunks(self, rank: int, requests: Sequence[tuple[TensorEntry, Tensor]]) -> None:
        """Fill each tensor with the chunk that its entry describes, as `rank` saved it."""

    def close(self) -> None:
        """Release the reader's resources."""


def read_values(reader: SnapshotReader, rank: int) -> dict[str, Any]:
    """Return the state for `rank`, with None in place of each tensor."""
    _, pickled_state = reader.read_metadata(_select_source_rank(reader, rank))
    return dict(deserialize_state(pickled_state, lambda _: None))


def read_state(
    reader: SnapshotReader,
    rank: int,
    world_size: int,
    current_state: Mapping[str, Any],
    module_names: Collection[str],
) -> dict[str, Any]:
    """Return the state for `rank`. The DTensors in `current_state` show how tensors are sharded now.

    The tensors of the modules `module_names` are overwritten and returned, since a second copy of a model may
    not fit in memory. Other CUDA tensors are restored on the GPU of `current_state`, or else on the CPU.

    A rank that the snapshot lacks gets another rank's state, without its residuals, and with only those
    generators that the ranks had in common. Raises ValueError if a tensor cannot be sharded as required.
    """
    source_rank = _select_source_rank(reader, rank)
    entries, pickled_state = reader.read_metadata(source_rank)
    module_tensors = dict(list_named_tensors({name: current_state[name] for name in module_names}))
    current_tensors = [tensor for _, tensor in list_named_tensors(current_state)]
    # The current CUDA device is GPU 0 on every rank of a script that does not call `set_device`.
    gpus = {tensor.device for tensor in current_tensors if tensor.is_cuda}
    cuda_target = gpus.pop() if len(gpus) == 1 else torch.device("cpu")
    templates: dict[object, Tensor] = {}
    for tensor in current_tensors:
        if is_dtensor(tensor):
            sharding = describe_sharding(tensor)
            templates[sharding] = templates[sharding, tuple(tensor.shape)] = tensor

    tensors, requests = [], []
    for entry in entries:
        # An optimizer has no state before its first step, so its tensors follow a parameter of their shape.
        template = templates.get((entry.sharding, tuple(entry.shape)), templates.get(entry.sharding))
        if entry.sharding and (
            template is None or (entry.kind != "sharded" and world_size != reader.world_size)
        ):
            raise ValueError(
                f"cannot restore {entry.name} at world size {world_size}: it was saved at world size "
                f"{reader.world_size} with the mesh dimensions and placements {entry.sharding}"
            )
        if entry.kind == "sharded" and (chunk := locate_chunk(entry.shape, template)):
            entry = entry._replace(offsets=chunk[0], sizes=chunk[1])
        local_tensor = _get_reusable_tensor(entry, module_tensors.get(entry.name))
        if local_tensor is None:
            device = cuda_target if entry.device_type == "cuda" else torch.device(entry.device_type)
            local_tensor = torch.empty(entry.sizes, dtype=get_dtype(entry.dtype), device=device)
        if local_tensor.numel():
            requests.append((entry, local_tensor))
        tensors.append(_create_dtensor(local_tensor, entry, template) if entry.sharding else local_tensor)
    reader.read_chunks(source_rank, requests)

    state = dict(deserialize_state(pickled_state, tensors.__getitem__))
    if source_rank != rank:
        state |= {RESIDUALS_KEY: {}, GENERATORS_KEY: _read_common_generators(reader)}
    return state


def _get_reusable_tensor(entry: TensorEntry, current: Tensor | None) -> Tensor | None:
    """Return this rank's data of `current`, if it can hold the chunk of `entry`."""
    local = None if current is None else get_local_tensor(current)
    if local is None or type(local) is not Tensor or local.is_meta or local.layout != torch.strided:
        return None
    has_same_type = (list(local.shape), str(local.dtype)) == (list(entry.sizes), entry.dtype)
    return local.detach() if has_same_type and local.is_contiguous() else None


def _select_source_rank(reader: SnapshotReader, rank: int) -> int:
    return rank if rank in reader.ranks else reader.ranks[rank % len(reader.ranks)]


def _read_common_generators(reader: SnapshotReader) -> dict[str, Any]:
    """Return the generator states that are equal on the first and the last rank.

    A generator that was seeded by rank must not be copied: two ranks would draw the same samples.
    """
    if len(reader.ranks) == 1:
        return {}
    first, last = (read_values(reader, reader.ranks[index])[GENERATORS_KEY] for index in (0, -1))
    return {
        name: state
        for name, state in first.items()
        if serialize_state(state) == serialize_state(last.get(name))
    }


def _create_dtensor(local_tensor: Tensor, entry: TensorEntry, template: Any) -> Tensor:
    stride = torch.empty(entry.shape, device="meta").stride()
    dtensor: Tensor = type(template).from_local(
        local_tensor,
        template.device_mesh,
        template.placements,
        run_check=False,
        shape=torch.Size(entry.shape),
        stride=stride,
    )
    return dtensor
