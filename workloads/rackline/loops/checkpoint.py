"""Atomic checkpoints of arrays, which can be loaded by any number of workers.

A checkpoint is a directory. Its manifest, `checkpoint.json`, names a data directory of .npy files, one per
shard. A save first stages its manifest inside a new data directory, and commits by renaming it into the
checkpoint directory. A data directory that still contains a manifest is therefore uncommitted.
"""

import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from rackline.loops.distarray import DistArray
from rackline.loops.errors import LoopError
from rackline.loops.transport import Array, workers

FORMAT_VERSION = 1
_MANIFEST_NAME = "checkpoint.json"
_DATA_DIRECTORY_PATTERN = re.compile(r"arrays-[0-9a-f]{32}")


def save(directory: str | os.PathLike[str], /, **contents: Any) -> None:
    """Atomically replace the checkpoint in `directory`. Every worker must call it.

    `contents` are NumPy arrays, DistArrays and JSON values; any other type raises TypeError. Worker 0 writes
    everything except DistArrays, which raise LoopError unless all workers share `directory`. The files of
    interrupted saves are deleted before any data is written.
    """
    group, root = workers(), Path(directory)
    data_directory = root / group.all_gather_json(f"arrays-{uuid.uuid4().hex}", "save()")[0]
    arrays = {name: value for name, value in contents.items() if isinstance(value, np.ndarray | DistArray)}
    metadata = {name: _build_array_metadata(array) for name, array in arrays.items()}
    values = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in contents.items()
        if name not in arrays
    }
    manifest = {
        "version": FORMAT_VERSION,
        "folder": data_directory.name,
        "arrays": metadata,
        "values": values,
    }
    try:
        with group.propagate_errors():
            manifest_json = json.dumps(manifest)
            if group.rank == 0:
                _stage_manifest(data_directory, manifest_json)
        with group.propagate_errors():
            _write_shards(data_directory, list(arrays.values()), group.rank)
        with group.propagate_errors():
            if group.rank == 0:
                _commit_manifest(data_directory, [len(entry["cuts"]) - 1 for entry in metadata.values()])
    except BaseException:
        if group.rank == 0:
            _delete_uncommitted_directory(data_directory)
        raise


def load(directory: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Return the contents of the checkpoint in `directory`, or None if there is none.

    Every worker must call it. Raises LoopError if the checkpoint is corrupt or has an unknown version.
    """
    group, root, manifest = workers(), Path(directory), None
    with group.propagate_errors("load()"):
        if group.rank == 0:
            manifest = _read_manifest(root)
    if (manifest := group.all_gather_json(manifest)[0]) is None:
        return None
    arrays = {
        name: _load_array(root / manifest["folder"], array_index, metadata)
        for array_index, (name, metadata) in enumerate(manifest["arrays"].items())
    }
    return arrays | dict(manifest["values"])


def _build_array_metadata(array: Array | DistArray) -> dict[str, Any]:
    if array.dtype.kind not in "biufc":
        raise TypeError(f"only numeric arrays can be saved, got dtype {array.dtype}")
    boundaries = array.boundaries if isinstance(array, DistArray) else [0, *(array.shape[:1] or [1])]
    return {
        "shape": array.shape,
        "dtype": array.dtype.str,
        "sharded": isinstance(array, DistArray),
        "cuts": boundaries,
    }


def _get_shard_path(data_directory: Path, array_index: int, shard_index: int) -> Path:
    return data_directory / f"{array_index}-{shard_index}.npy"


@contextmanager
def _open_with_fsync(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _fsync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _build_unshared_storage_error(root: Path) -> LoopError:
    return LoopError(
        f"shards are missing from {root}: it must be on storage that all workers share to save a "
        "DistArray, and no other job may save to it"
    )


def _stage_manifest(data_directory: Path, manifest_json: str) -> None:
    root = data_directory.parent
    root.mkdir(parents=True, exist_ok=True)
    _delete_unreferenced_data(root)
    data_directory.mkdir()
    with _open_with_fsync(data_directory / _MANIFEST_NAME) as file:
        file.write(manifest_json.encode())


def _write_shards(data_directory: Path, arrays: list[Array | DistArray], rank: int) -> None:
    for array_index, array in enumerate(arrays):
        if isinstance(array, DistArray) or rank == 0:
            # Only rank 0 creates the directory: it could not clean up another worker's private storage.
            if not data_directory.is_dir():
                raise _build_unshared_storage_error(data_directory.parent)
            shard = array.local if isinstance(array, DistArray) else array
            with _open_with_fsync(_get_shard_path(data_directory, array_index, rank)) as file:
                np.save(file, shard, allow_pickle=False)


def _commit_manifest(data_directory: Path, shard_counts: list[int]) -> None:
    root = data_directory.parent
    for array_index, shard_count in enumerate(shard_counts):
        for shard_index in range(shard_count):
            if not _get_shard_path(data_directory, array_index, shard_index).exists():
                raise _build_unshared_storage_error(root)
    _fsync_directory(data_directory)
    (data_directory / _MANIFEST_NAME).replace(root / _MANIFEST_NAME)
    _delete_unreferenced_data(root)


def _delete_uncommitted_directory(data_directory: Path) -> None:
    # Unlinking the staged manifest and committing it are mutually exclusive, even between processes.
    with suppress(OSError):
        (data_directory / _MANIFEST_NAME).unlink()
        shutil.rmtree(data_directory, ignore_errors=True)


def _delete_unreferenced_data(root: Path) -> None:
    """Delete the data directories in `root` that are uncommitted or belong to a replaced checkpoint."""
    candidates = [path for path in root.iterdir() if _DATA_DIRECTORY_PATTERN.fullmatch(path.name)]
    for data_directory in candidates:
        _delete_uncommitted_directory(data_directory)
    try:
        manifest = _read_manifest(root)
        current_name = manifest["folder"] if manifest else None
    except (LoopError, KeyError, OSError):
        return  # Any remaining directory may be the one that the unreadable manifest refers to.
    _fsync_directory(root)  # The current manifest must be durable before its predecessor's data is deleted.
    for data_directory in candidates:
        if data_directory.name != current_name:
            shutil.rmtree(data_directory, ignore_errors=True)


def _read_manifest(root: Path) -> Any:
    """Return the manifest in `root`, or None if there is none. Raises LoopError if it is invalid."""
    path = root / _MANIFEST_NAME
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["version"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise LoopError(f"{path} is corrupt or is not a Rackline checkpoint") from None
    if version != FORMAT_VERSION:
        raise LoopError(f"{path} has format version {version}, expected version {FORMAT_VERSION}")
    return manifest


def _load_array(data_directory: Path, array_index: int, metadata: dict[str, Any]) -> Array | DistArray:
    group = workers()
    if not metadata["sharded"]:
        replica = np.empty(metadata["shape"], metadata["dtype"])
        with group.propagate_errors():
            if group.rank == 0:
                replica[...] = _map_shard(_get_shard_path(data_directory, array_index, 0), replica.shape)
        group.broadcast(replica.reshape(-1))
        return replica
    array = DistArray(metadata["shape"], metadata["dtype"])
    with group.propagate_errors():
        for shard_index, (shard_start, shard_stop) in enumerate(itertools.pairwise(metadata["cuts"])):
            start, stop = max(shard_start, array.rows.start), min(shard_stop, array.rows.stop)
            if start < stop:
                path = _get_shard_path(data_directory, array_index, shard_index)
                shard = _map_shard(path, (shard_stop - shard_start, *array.shape[1:]))
                rows = shard[start - shard_start : stop - shard_start]
                array.local[start - array.rows.start : stop - array.rows.start] = rows
    return array


def _map_shard(path: Path, expected_shape: tuple[int, ...]) -> Array:
    try:
        shard: Array = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise LoopError(f"{path} is missing or corrupt: {error}") from None
    if shard.shape != expected_shape:
        raise LoopError(f"{path} has shape {shard.shape}, but the manifest specifies {expected_shape}")
    return shard
