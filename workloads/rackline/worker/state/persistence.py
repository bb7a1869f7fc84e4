"""Writes snapshots to a directory as torch.distributed.checkpoint does, and reads them back.

Replicated and sharded tensors keep their names, such as `model.head.weight`, so torch's own tools read them.
"""

import math
import shutil
import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rackline.worker.state.group import RankGroup
from rackline.worker.state.layout import TensorEntry, parse_metadata
from rackline.worker.state.records import StateError
from rackline.worker.state.writer import Snapshot

MAX_DUTY_CYCLE = 0.1
"""The fraction of the time during which a periodic write may be running."""
_CHECKPOINT_PATTERN = "step-[0-9]*-*"
_METADATA_PREFIX = "_metadata.rank"


def find_checkpoint(directory: Path) -> tuple[int, Path] | None:
    """Return the step and path of the latest complete checkpoint in `directory`."""
    checkpoints = [(int(path.name.split("-")[1]), path) for path in directory.glob(_CHECKPOINT_PATTERN)]
    return next((item for item in sorted(checkpoints, reverse=True) if _is_complete(item[1])), None)


class CheckpointWriter:
    """Writes one checkpoint at a time, in a thread. All ranks must call `start_write` at the same steps.

    The first periodic write is due after `delay_seconds`. `suffix` must be unique to these processes.
    """

    def __init__(
        self, directory: Path, suffix: str, group: RankGroup, interval_seconds: float, delay_seconds: float
    ) -> None:
        self._directory, self._suffix, self._rank = directory, suffix, group.rank
        self._process_group = group.create_process_group()
        self._interval_seconds, self._due_at = interval_seconds, time.monotonic() + delay_seconds
        self._thread: threading.Thread | None = None
        self.active_step: int | None = None
        """The step of the snapshot that is being written, whose buffers must not be overwritten."""
        self.error_message = ""
        """The error of the last write, or an empty string."""

    def get_delay_seconds(self) -> float:
        """Return the time until the next periodic write is due."""
        return self._due_at - time.monotonic() if self.active_step is None else math.inf

    def start_write(self, step: int, snapshot: Snapshot | None) -> None:
        """Start to write `snapshot`. A rank that has none passes None, which fails the write on all ranks."""
        self.wait_for_write()
        self.active_step = step
        self._thread = threading.Thread(
            target=self._write_checkpoint, args=(step, snapshot), name="rackline-checkpoint"
        )
        self._thread.start()

    def wait_for_write(self) -> None:
        """Wait until no write is running."""
        if self._thread:
            self._thread.join()

    def _write_checkpoint(self, step: int, snapshot: Snapshot | None) -> None:
        started_at, path = time.monotonic(), self._directory / f"step-{step}-{self._suffix}"
        try:
            if not self._process_group:
                warnings.filterwarnings("ignore", "torch.distributed is .*unavailable or uninitialized")
            state_dict_saver.save(
                {},
                storage_writer=_StorageWriter(path, snapshot),
                planner=_SavePlanner(snapshot, self._rank),
                process_group=self._process_group,
            )
            if self._rank == 0:
                self._delete_other_checkpoints(path)
            self.error_message = ""
        except (Exception, CheckpointException) as error:
            failures = getattr(error, "failures", None)
            cause = next(iter(failures.values()))[0] if failures else error
            self.error_message = f"The state cannot be written to {self._directory}: {cause!s:.200}."
        finally:
            now = time.monotonic()
            self._due_at = now + max(self._interval_seconds, (now - started_at) / MAX_DUTY_CYCLE)
            self.active_step = None

    def _delete_other_checkpoints(self, path: Path) -> None:
        if not _is_complete(path):
            raise StateError("it is not on a volume that all pods share")
        for other_path in set(self._directory.glob(_CHECKPOINT_PATTERN)) - {path}:
            shutil.rmtree(other_path, ignore_errors=True)


class CheckpointReader:
    """A SnapshotReader for the checkpoint of `step` at `path`."""

    def __init__(self, step: int, path: Path) -> None:
        self._storage = FileSystemReader(path)
        metadata = self._storage.read_metadata()
        self._storage.set_up_storage_reader(metadata, False)
        self._tensor_metadata: dict[str, Any] = metadata.state_dict_metadata
        self.step = step
        self.world_size = sum(key.startswith(_METADATA_PREFIX) for key in self._tensor_metadata)
        self.ranks = list(range(self.world_size))

    def read_metadata(self, rank: int) -> tuple[list[TensorEntry], bytes]:
        """Return the entries and the pickle of `rank`."""
        key = f"{_METADATA_PREFIX}{rank}"
        data = bytearray(self._tensor_metadata[key].size[0])
        self._read_tensors({key: ([0], torch.frombuffer(data, dtype=torch.uint8))})
        return parse_metadata(bytes(data))

    def read_chunks(self, rank: int, requests: Sequence[tuple[TensorEntry, Tensor]]) -> None:
        """Fill each tensor with the chunk that its entry describes, as `rank` saved it."""
        self._read_tensors({_get_key(entry, rank): (entry.offsets, target) for entry, target in requests})

    def close(self) -> None:
        """Do nothing: files are open only while they are read."""

    def _read_tensors(self, chunks: dict[str, tuple[Sequence[int], Tensor]]) -> None:
        class LoadPlanner(DefaultLoadPlanner):
            def lookup_tensor(self, index: MetadataIndex) -> Tensor:
                return chunks[index.fqn][1]

        items = []
        for key, (offsets, target) in chunks.items():
            chunk = ChunkStorageMetadata(torch.Size(offsets), target.shape)
            items += create_read_items_for_chunk_list(key, self._tensor_metadata[key], [chunk])
        self._storage.read_data(LoadPlan(items), LoadPlanner()).wait()


class _SavePlanner(DefaultSavePlanner):
    """Writes a Snapshot's chunks. The default planner knows a chunk's offsets only from a DTensor."""

    def __init__(self, snapshot: Snapshot | None, rank: int) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._snapshot, self._rank = snapshot, rank
        self._tensors: dict[str, Tensor] = {}

    def create_local_plan(self) -> SavePlan:
        if not (snapshot := self._snapshot):
            raise StateError(f"rank {self._rank} cannot serialize it")
        metadata = torch.frombuffer(bytearray(snapshot.metadata), dtype=torch.uint8)
        items = [self._create_item(f"{_METADATA_PREFIX}{self._rank}", metadata, [0], metadata.shape)]
        for entry, tensor in zip(snapshot.entries, snapshot.tensors, strict=True):
            if tensor.numel():
                shape = entry.shape if entry.kind == "sharded" else entry.sizes
                items.append(self._create_item(_get_key(entry, self._rank), tensor, entry.offsets, shape))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._tensors[index.fqn]

    def _create_item(
        self, key: str, tensor: Tensor, offsets: Sequence[int], shape: Sequence[int]
    ) -> WriteItem:
        self._tensors[key] = tensor
        chunk = ChunkStorageMetadata(torch.Size(offsets), tensor.shape)
        data = TensorWriteData(chunk, TensorProperties(dtype=tensor.dtype), torch.Size(shape))
        return WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)


class _StorageWriter(FileSystemWriter):
    def __init__(self, path: Path, snapshot: Snapshot | None) -> None:
        super().__init__(path, per_thread_copy_ahead=0)
        self._buffers = snapshot.buffers if snapshot else ()

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        results = super().write_data(plan, planner)
        results.wait()
        if any(buffer.is_evicted for buffer in self._buffers):
            raise StateError("its snapshot was evicted, because a pod was close to its memory limit")
        return results


def _get_key(entry: TensorEntry, rank: int) -> str:
    return f"_rank{rank}.{entry.name}" if entry.kind == "private" else entry.name


def _is_complete(path: Path) -> bool:
    """Return whether the checkpoint at `path` has all its files.

    The metadata file is written last. On a volume that is not shared, other pods' files are missing.
    """
    if not (path / ".metadata").is_file():
        return False
    storage_data = FileSystemReader(path).read_metadata().storage_data
    return all((path / name).is_file() for name in {item.relative_path for item in storage_data.values()})
