"""The records of which a snapshot consists, and the shared memory that holds them.

Each rank writes one rank record, with its own state, which is also copied to a pod in another failure domain.
State that DDP replicates is divided into one part for each of a pod's ranks, so every pod holds all of it.
"""

import mmap
import os
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

from rackline.plan import Plan

SHARED_MEMORY_DIRECTORY = "/dev/shm"
DATA_OFFSET = 128
"""A buffer holds two flags and the header, then from here the tensors, then the metadata."""
_ALLOCATED_FLAG, _VALID_FLAG, _HEADER_OFFSET = 0, 1, 8
_HEADER_FORMAT = struct.Struct("<7q2?")

SnapshotId = tuple[int, int]
"""The generation that took a snapshot, and its step."""


class StateError(Exception):
    """The state cannot be kept. The message is a clause with the cause and any fix."""


class RecordHeader(NamedTuple):
    """Describes one record."""

    generation: int
    step: int
    world_size: int
    ordinal: int
    """The rank, or the index of the replicated part."""
    part_count: int
    """The number of replicated parts in the snapshot."""
    metadata_offset: int
    end_offset: int
    is_replicated: bool
    has_shards: bool

    @property
    def snapshot_id(self) -> SnapshotId:
        """The snapshot to which the record belongs."""
        return self.generation, self.step


class SharedBuffer:
    """An unlinked file in shared memory, which the kernel frees even after SIGKILL."""

    def __init__(self, file: IO[bytes], flags: int = 0) -> None:
        self._file = file
        self.memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | flags)
        self.capacity = len(self.memory)

    @classmethod
    def allocate(cls, capacity: int) -> "SharedBuffer":
        """Return a new buffer. Raises OSError if the file system is full, where a write would get SIGBUS."""
        file = tempfile.TemporaryFile(dir=SHARED_MEMORY_DIRECTORY, buffering=0)  # noqa: SIM115
        os.posix_fallocate(file.fileno(), 0, capacity)
        buffer = cls(file)
        buffer.memory[_ALLOCATED_FLAG] = 1
        return buffer

    @classmethod
    def open_path(cls, path: str) -> "SharedBuffer":
        """Map the buffer that has `path` in another process."""
        with Path(path).open("r+b") as file:
            # One call maps all pages, so that no page fault counts as the cost of a snapshot.
            return cls(file, mmap.MAP_POPULATE)

    @property
    def path(self) -> str:
        """The path at which other processes can open a buffer from `allocate`."""
        return f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    @property
    def is_evicted(self) -> bool:
        """Whether `evict` has been called, in any process. Check it after reading the contents."""
        return not self.memory[_ALLOCATED_FLAG]

    def read_header(self) -> RecordHeader | None:
        """Return the header, or None unless the buffer holds a complete record."""
        if self.is_evicted or not self.memory[_VALID_FLAG]:
            return None
        return RecordHeader(*_HEADER_FORMAT.unpack_from(self.memory, _HEADER_OFFSET))

    def invalidate(self) -> None:
        """Mark the record invalid.

        Call it before overwriting the contents, so that SIGKILL cannot leave a torn record.
        """
        self.memory[_VALID_FLAG] = 0

    def write_header(self, header: RecordHeader) -> None:
        """Make the record valid. Call it after writing the contents."""
        _HEADER_FORMAT.pack_into(self.memory, _HEADER_OFFSET, *header)
        self.memory[_VALID_FLAG] = 1

    def evict(self) -> None:
        """Free the pages now, even if another process has mapped them."""
        self.memory[_ALLOCATED_FLAG] = 0
        self.memory.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        """Close the file. The pages are freed when the last mapping is garbage collected."""
        self._file.close()


def select_snapshot(headers: Iterable[RecordHeader]) -> SnapshotId | None:
    """Return the latest snapshot of which `headers` has every record.

    Otherwise return the latest that lacks only rank records of a DDP job, since replicas replace them.
    """
    by_snapshot = defaultdict(list)
    for header in headers:
        by_snapshot[header.snapshot_id].append(header)
    candidates = []
    for snapshot_id, records in by_snapshot.items():
        ranks = {record.ordinal for record in records if not record.is_replicated}
        parts = {record.ordinal for record in records if record.is_replicated}
        part_count = max(record.part_count for record in records)
        is_complete = len(ranks) == records[0].world_size
        has_replicas = ranks and part_count and not any(record.has_shards for record in records)
        if len(parts) == part_count and (is_complete or has_replicas):
            candidates.append((is_complete, snapshot_id))
    return max(candidates)[1] if candidates else None


def select_backup_worker(plan: Plan, node_rank: int) -> int | None:
    """Return the node rank that keeps copies for `node_rank`, or None if the job has one worker.

    It is in the next domain of the widest level that has several, and the copies are spread over its workers.
    """
    paths = [
        (*reversed(worker.domains), worker.node, str(index)) for index, worker in enumerate(plan.workers)
    ]
    for domains in zip(*paths, strict=True):
        if len(set(domains)) > 1:
            own_domain = domains[node_rank]
            following = [(node_rank + offset) % len(domains) for offset in range(1, len(domains))]
            candidates = [index for index in following if domains[index] != own_domain]
            return candidates[domains[:node_rank].count(own_domain) % len(candidates)]
    return None
