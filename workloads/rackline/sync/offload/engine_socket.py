"""The protocol between a training process and the engine in its pod, over a Unix socket.

Buckets are shared by file descriptor. Neither the socket nor the memory has a name in a file system, so a
crash leaks nothing.
"""

import enum
import mmap
import os
import shutil
import socket
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from rackline.plan import Plan
from rackline.sync.executor import SyncError
from rackline.sync.offload.protocol import BucketMetadata

SHARED_MEMORY_DIRECTORY = "/dev/shm"
HANDSHAKE_FORMAT = struct.Struct("qq")
"""A connection's local rank and model id. One with `NO_MODEL` only signals that its process is alive."""
_REQUEST_FORMAT = struct.Struct("qqdqq")
"""The operation, bucket index and weight; for a new bucket, its offset and its metadata's length."""
_LENGTH_FORMAT = struct.Struct("q")


class Operation(enum.IntEnum):
    """The operation that a request asks the engine to run."""

    REDUCE_FIRST_BUCKET = 0
    """Reduces a step's first bucket. It also ends the previous step, whose last bucket DDP may have
    skipped."""
    REDUCE_BUCKET = enum.auto()
    COLLECT_STATISTICS = enum.auto()


class SharedBucket(NamedTuple):
    """A bucket in memory that a training process and its engine both map."""

    metadata: BucketMetadata
    values: Tensor


class Request(NamedTuple):
    """A received request. `bucket` is None for `COLLECT_STATISTICS`."""

    operation: Operation
    bucket: SharedBucket | None
    weight: float


def get_engine_address(plan: Plan, worker_index: int) -> str:
    """Return the abstract socket address of the engine of a worker."""
    return f"\0rackline-{plan.token[:64]}-{plan.port}-{worker_index}"


def get_response_format(plan: Plan) -> struct.Struct:
    """Return the format that completes a bucket: a pad byte, then each level's raw and sent bytes."""
    return struct.Struct(f"x{2 * len(plan.levels)}q")


def connect_to_engine(plan: Plan, rank: int, model_id: int) -> socket.socket:
    """Return a connection from `rank` to its pod's engine, for one model."""
    worker_index, local_rank = divmod(rank, plan.processes_per_worker)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(get_engine_address(plan, worker_index))
    connection.sendall(HANDSHAKE_FORMAT.pack(local_rank, model_id))
    return connection


def send_request(connection: socket.socket, operation: Operation, index: int = 0, weight: float = 0) -> None:
    """Request `operation`, on the already shared bucket with `index` if it needs one."""
    connection.sendall(_REQUEST_FORMAT.pack(operation, index, weight, 0, 0))


def share_bucket(
    connection: socket.socket, operation: Operation, bucket: SharedBucket, weight: float
) -> None:
    """Move `bucket` and its views, such as DDP's, into shared memory, and request `operation` on it.

    Raises SyncError if the shared memory is too small.
    """
    storage, metadata = bucket.values.untyped_storage(), bucket.metadata.to_json().encode()
    # Some torch releases leave the file sparse, and would crash with SIGBUS.
    if not storage.is_shared() and storage.nbytes() > shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free:
        raise SyncError(
            f"{SHARED_MEMORY_DIRECTORY} has no space for {storage.nbytes()} more bytes. "
            "With a NIC engine, it holds the gradients of each process."
        )
    # `share_memory_` does the same, but does not return the descriptor.
    descriptor, _ = storage._share_fd_cpu_()
    offset = int(bucket.values.storage_offset()) * bucket.values.element_size()
    request = _REQUEST_FORMAT.pack(operation, bucket.metadata.index, weight, offset, len(metadata))
    socket.send_fds(connection, [request], [descriptor])
    connection.sendall(metadata)


def send_message(connection: socket.socket, message: bytes) -> None:
    """Send `message` with its length, for `receive_message`."""
    connection.sendall(_LENGTH_FORMAT.pack(len(message)) + message)


def receive_message(connection: socket.socket) -> bytes:
    """Return the next message of `send_message`. Raises ConnectionError if the engine has disconnected."""
    (length,) = _LENGTH_FORMAT.unpack(receive_exactly(connection, _LENGTH_FORMAT.size))
    return receive_exactly(connection, length)


def receive_exactly(connection: socket.socket, byte_count: int) -> bytes:
    """Return the next `byte_count` bytes. Raises ConnectionError if the peer disconnects first."""
    data = b""
    while len(data) < byte_count:
        if not (part := connection.recv(byte_count - len(data))):
            raise ConnectionError(
                "the connection to the NIC engine has closed; the engine's log has the cause"
            )
        data += part
    return data


class RequestReader:
    """Reads one process's requests for one model, on the engine's side of the connection."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buckets: dict[int, SharedBucket] = {}

    def read_request(self) -> Request | None:
        """Return the next request, or None if the process has closed the model."""
        request, descriptors, _, _ = socket.recv_fds(self._connection, _REQUEST_FORMAT.size, maxfds=1)
        if not request:
            return None
        operation, index, weight, offset, metadata_bytes = _REQUEST_FORMAT.unpack(request)
        if metadata_bytes:
            metadata = BucketMetadata.from_json(receive_exactly(self._connection, metadata_bytes))
            memory = mmap.mmap(descriptors[0], 0)
            os.close(descriptors[0])
            values = torch.frombuffer(
                memory, dtype=metadata.dtype, count=metadata.layout.numel, offset=offset
            )
            self._buckets[index] = SharedBucket(metadata, values)
        bucket = None if operation == Operation.COLLECT_STATISTICS else self._buckets[index]
        return Request(Operation(operation), bucket, weight)
