"""Writes one rank's snapshots to its launcher's shared memory."""

import math
import mmap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rackline.worker.state.connection import Connection, StateClient
from rackline.worker.state.group import RankGroup
from rackline.worker.state.layout import Layout, TensorEntry, build_layout, get_local_tensor
from rackline.worker.state.records import RecordHeader, SharedBuffer, StateError
from rackline.worker.state.serialization import get_dtype, serialize_state

METADATA_GROWTH_FACTOR = 2
"""A buffer has capacity for metadata that grows, such as a trainer's log."""


@dataclass
class Snapshot:
    """One rank's part of the state after `step` steps."""

    step: int
    layout: Layout
    metadata: bytes
    entries: list[TensorEntry]
    """The entries of the rank record, and of this rank's replicated part."""
    tensors: list[Tensor]
    """The data of `entries`: the script's own tensors, or views of `buffers`."""
    buffers: Sequence[SharedBuffer] = ()


@dataclass
class Slot:
    """The buffers for one snapshot: the rank record (None), and a replicated part if there is one."""

    layout: Layout
    step: int | None = None
    buffer_ids: dict[int | None, int] = field(default_factory=dict)
    buffers: dict[int | None, SharedBuffer] = field(default_factory=dict)
    views: list[Tensor] = field(default_factory=list)


class SnapshotWriter:
    """Writes one rank's snapshots.

    Its methods raise StateError or OSError if the state cannot be kept. `client` is None outside a pod.
    """

    def __init__(
        self,
        client: StateClient | None,
        run: str,
        group: RankGroup,
        list_replicated_tensors: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._client, self._run, self._group = client, run, group
        self._list_replicated_tensors = list_replicated_tensors
        self._connection: Connection | None = None
        self._slots: list[Slot] = []
        self._signature: object = None
        self.is_copy_pending = False

    def capture_state(self, step: int, state: object) -> Snapshot:
        """Return the Snapshot of `state`. It refers to the script's tensors, and copies none."""
        pickled_state, tensors = serialize_state(state)
        local_tensors = list(map(get_local_tensor, tensors))
        signature = [(tensor.shape, tensor.dtype) for tensor in local_tensors]
        if signature != self._signature:
            self._update_layout(state, tensors)
            self._signature = signature
        own_tensors = [local_tensors[index] for index in self._own_indexes]
        return Snapshot(
            step, self._layout, self._layout.table + pickled_state, self._own_entries, own_tensors
        )

    def acquire_slot(self, snapshot: Snapshot, retained_steps: Collection[int]) -> Slot:
        """Return a slot for `snapshot`: one that holds none of `retained_steps`, or a new one."""
        end_offset = snapshot.layout.end_offsets[None] + len(snapshot.metadata)
        free_slots = [slot for slot in self._slots if slot.step not in retained_steps]
        for slot in free_slots:
            is_evicted = any(buffer.is_evicted for buffer in slot.buffers.values())
            if (
                slot.layout is snapshot.layout
                and end_offset <= slot.buffers[None].capacity
                and not is_evicted
            ):
                return slot
            self._slots = [other for other in self._slots if other is not slot]
            self._free_slot(slot)
        self._slots.append(self._allocate_slot(snapshot))
        return self._slots[-1]

    def write_snapshot(self, snapshot: Snapshot, slot: Slot) -> Snapshot:
        """Copy `snapshot` into `slot`, and return the copy."""
        assert self._client
        end_offsets = snapshot.layout.end_offsets
        for buffer in slot.buffers.values():
            buffer.invalidate()
        slot.step = snapshot.step
        if slot.views:
            with torch.no_grad():
                torch._foreach_copy_(slot.views, snapshot.tensors)
        for part, buffer in slot.buffers.items():
            metadata = snapshot.metadata if part is None else b""
            header = RecordHeader(
                generation=self._client.plan.generation,
                step=snapshot.step,
                world_size=self._group.world_size,
                ordinal=self._group.rank if part is None else part,
                part_count=len(end_offsets) - 1,
                metadata_offset=end_offsets[part],
                end_offset=end_offsets[part] + len(metadata),
                is_replicated=part is not None,
                has_shards=self._has_shards,
            )
            buffer.memory[header.metadata_offset : header.end_offset] = metadata
            buffer.write_header(header)
        buffers = list(slot.buffers.values())
        return Snapshot(
            snapshot.step, snapshot.layout, snapshot.metadata, snapshot.entries, slot.views, buffers
        )

    def start_copy(self, slot: Slot, retained_steps: Collection[int], durable_step: int | None) -> None:
        """Request that the launcher copy the rank record to another pod. Call `finish_copy` next."""
        self._connect().send_message(
            operation="publish",
            run=self._run,
            buffer_id=slot.buffer_ids[None],
            retained_steps=list(retained_steps),
            durable_step=durable_step,
        )
        self.is_copy_pending = True

    def has_copy_finished(self) -> bool:
        """Return whether `finish_copy` would not block."""
        return self._connect().has_response()

    def finish_copy(self) -> float:
        """Wait for the pending copy, and return its cost in seconds of training time."""
        self.is_copy_pending = False
        return float(self._connect().receive_message()["seconds"])

    def close(self) -> None:
        """Unmap the buffers. The launcher keeps the records."""
        self._slots = []
        if self._connection:
            self._connection.close()
            self._connection = None

    def _update_layout(self, state: object, tensors: Sequence[Tensor]) -> None:
        addresses = {tensor.data_ptr() for tensor in self._list_replicated_tensors()}
        self._layout = build_layout(state, tensors, addresses, self._group.local_world_size)
        entries, own_parts = self._layout.entries, (None, self._group.local_rank)
        self._own_indexes = [index for index, entry in enumerate(entries) if entry.part in own_parts]
        self._own_entries = [entries[index] for index in self._own_indexes]
        self._has_shards = any(entry.sharding for entry in entries)

    def _connect(self) -> Connection:
        if not self._client:
            raise StateError("the process was not started by a worker pod's launcher")
        if not self._connection:
            self._connection = self._client.connect(self._client.node_rank)
            # The launcher's own transfers have timeouts.
            self._connection.socket.settimeout(None)
        return self._connection

    def _allocate_slot(self, snapshot: Snapshot) -> Slot:
        slot, end_offsets = Slot(snapshot.layout), snapshot.layout.end_offsets
        capacities: dict[int | None, int] = {
            None: end_offsets[None] + METADATA_GROWTH_FACTOR * len(snapshot.metadata)
        }
        if self._group.local_rank in end_offsets:
            capacities[self._group.local_rank] = end_offsets[self._group.local_rank]
        try:
            for part, capacity in capacities.items():
                page_count = math.ceil(capacity / mmap.PAGESIZE)
                response = self._connect().call_operation(
                    "allocate", run=self._run, capacity=page_count * mmap.PAGESIZE
                )
                slot.buffer_ids[part] = response["buffer_id"]
                slot.buffers[part] = SharedBuffer.open_path(response["path"])
        except (StateError, OSError):
            self._free_slot(slot)
            raise
        slot.views = [_create_view(slot.buffers[entry.part], entry) for entry in snapshot.entries]
        return slot

    def _free_slot(self, slot: Slot) -> None:
        for buffer_id in slot.buffer_ids.values():
            self._connect().call_operation("free", buffer_id=buffer_id)


def _create_view(buffer: SharedBuffer, entry: TensorEntry) -> Tensor:
    dtype, numel = get_dtype(entry.dtype), math.prod(entry.sizes)
    if not numel:
        return torch.empty(entry.sizes, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer.memory, dtype=dtype, count=numel, offset=entry.byte_offset).view(
        entry.sizes
    )
