"""Finds and reads snapshots in the launchers' memory."""

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from rackline.worker.state.connection import RETRY_SECONDS, Connection, RecordLocation, StateClient
from rackline.worker.state.layout import TensorEntry, parse_metadata
from rackline.worker.state.records import RecordHeader, select_snapshot
from rackline.worker.state.serialization import get_dtype

_MAX_CONCURRENT_REQUESTS = 32


def find_snapshot_records(client: StateClient, run: str) -> tuple[list[RecordLocation], int | None]:
    """Return the records of the snapshot of `run` to restore, and the latest step of any record."""

    def list_records(retry_seconds: float, node_rank: int) -> list[RecordLocation]:
        with contextlib.suppress(OSError):
            with contextlib.closing(client.connect(node_rank, retry_seconds)) as connection:
                records = connection.call_operation("list", run=run)["records"]
            return [
                RecordLocation(node_rank, buffer_id, RecordHeader(*fields)) for buffer_id, fields in records
            ]
        return []

    # A launcher that cannot be reached is usually a replacement, which holds nothing.
    for retry_seconds in (0, RETRY_SECONDS):
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
            node_ranks = range(len(client.plan.workers))
            responses = executor.map(functools.partial(list_records, retry_seconds), node_ranks)
            locations = [location for response in responses for location in response]
        snapshot_id = select_snapshot(location.header for location in locations)
        if snapshot_id or not client.plan.generation:
            break
    latest_step = max((location.header.step for location in locations), default=None)
    return [location for location in locations if location.header.snapshot_id == snapshot_id], latest_step


class MemoryReader:
    """A SnapshotReader for the records at `locations`."""

    def __init__(self, client: StateClient, locations: Sequence[RecordLocation]) -> None:
        self._client = client
        self._connections: dict[int, Connection] = {}
        self._metadata: dict[int, tuple[list[TensorEntry], bytes]] = {}
        worker_count = len(client.plan.workers)
        # The nearest copy is sorted last and takes precedence: the local one, or one with few readers.
        by_distance = sorted(
            locations, key=lambda item: -((item.node_rank - client.node_rank) % worker_count)
        )
        self._locations = {(item.header.is_replicated, item.header.ordinal): item for item in by_distance}
        self.step, self.world_size = locations[0].header.step, locations[0].header.world_size
        self.ranks = sorted(ordinal for is_replicated, ordinal in self._locations if not is_replicated)

    def read_metadata(self, rank: int) -> tuple[list[TensorEntry], bytes]:
        """Return the entries and the pickle of `rank`."""
        if rank not in self._metadata:
            location = self._locations[False, rank]
            data = bytearray(location.header.end_offset - location.header.metadata_offset)
            self._read_range(location, location.header.metadata_offset, memoryview(data))
            self._metadata[rank] = parse_metadata(bytes(data))
        return self._metadata[rank]

    def read_chunks(self, rank: int, requests: Sequence[tuple[TensorEntry, Tensor]]) -> None:
        """Fill each tensor with the chunk that its entry describes, as `rank` saved it."""
        saved_entries = {entry.name: entry for entry in self.read_metadata(rank)[0]}
        missing_requests = []
        for entry, target in requests:
            saved = saved_entries[entry.name]
            if (saved.offsets, saved.sizes) == (entry.offsets, entry.sizes):
                self._copy_chunk(rank, saved, target)
            else:
                missing_requests.append((entry, target))
        if missing_requests:
            self._assemble_chunks(missing_requests)

    def close(self) -> None:
        """Close the connections."""
        while self._connections:
            self._connections.popitem()[1].close()

    def _assemble_chunks(self, requests: Sequence[tuple[TensorEntry, Tensor]]) -> None:
        """Fill each tensor from the shards that overlap it."""
        copied_shards = set()
        for rank in self.ranks:
            saved_entries = {entry.name: entry for entry in self.read_metadata(rank)[0]}
            for entry, target in requests:
                saved = saved_entries.get(entry.name)
                if not saved or (saved.name, *saved.offsets, *saved.sizes) in copied_shards:
                    continue
                copied_shards.add((saved.name, *saved.offsets, *saved.sizes))
                target_slices, source_slices = _get_overlap(entry, saved), _get_overlap(saved, entry)
                if target[target_slices].numel():
                    target[target_slices].copy_(self._read_tensor(rank, saved)[source_slices])

    def _copy_chunk(self, rank: int, entry: TensorEntry, target: Tensor) -> None:
        has_same_format = target.dtype == get_dtype(entry.dtype) and target.is_contiguous()
        if target.is_cpu and has_same_format and not (target.is_conj() or target.is_neg()):
            self._receive_tensor(rank, entry, target)
        else:
            target.copy_(self._read_tensor(rank, entry))

    def _read_tensor(self, rank: int, entry: TensorEntry) -> Tensor:
        tensor = torch.empty(entry.sizes, dtype=get_dtype(entry.dtype), device="cpu")
        self._receive_tensor(rank, entry, tensor)
        return tensor

    def _receive_tensor(self, rank: int, entry: TensorEntry, tensor: Tensor) -> None:
        location = self._locations[(False, rank) if entry.part is None else (True, entry.part)]
        if tensor.numel():
            data = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
            self._read_range(location, entry.byte_offset, memoryview(data).cast("B"))

    def _read_range(self, location: RecordLocation, start: int, target: memoryview) -> None:
        if location.node_rank not in self._connections:
            self._connections[location.node_rank] = self._client.connect(location.node_rank, RETRY_SECONDS)
        connection = self._connections[location.node_rank]
        connection.call_operation("read", buffer_id=location.buffer_id, start=start, stop=start + len(target))
        connection.receive_range(target)


def _get_overlap(entry: TensorEntry, other: TensorEntry) -> tuple[slice, ...]:
    """Return the slices of the chunk of `entry` that the chunk of `other` covers."""
    return tuple(
        slice(max(0, other_offset - offset), max(0, other_offset + other_size - offset))
        for offset, other_offset, other_size in zip(entry.offsets, other.offsets, other.sizes, strict=True)
    )
