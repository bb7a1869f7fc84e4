"""The worker's side of the NIC engine, based on SqueezeNIC.

The engine operates directly on DDP's buckets, in shared memory, so a training process neither copies nor
compresses.
"""

import json
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torch import Tensor

from rackline.codecs import Layout
from rackline.plan import Plan, Traffic
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.chunk import Chunk
from rackline.sync.executor import Exchange, SyncError
from rackline.sync.offload import engine_socket
from rackline.sync.offload.engine_socket import Operation, SharedBucket
from rackline.sync.offload.protocol import NO_MODEL, BucketMetadata
from rackline.sync.offload.rendezvous import RendezvousRegistry
from rackline.sync.strategy import ChunkExchange, Strategy


class _PendingRequest(NamedTuple):
    operation: Operation
    bucket: Bucket
    layout: Layout
    weight: float


class NicStrategy(Strategy):
    """The strategy that delegates to the pod's engine.

    Each bucket is one chunk, with one message each way.
    """

    max_in_flight_chunks = 64

    def __init__(self, plan: Plan, backend: Backend) -> None:
        super().__init__(plan, backend)
        context = self.context
        worker_index, self._local_rank = divmod(context.rank, plan.processes_per_worker)
        rendezvous = context.process_state.get_instance(RendezvousRegistry).connect(
            plan,
            "engine",
            context,
            [worker_index],
            lambda _: engine_socket.connect_to_engine(plan, context.rank, NO_MODEL),
        )
        self._liveness_connection = rendezvous.connection
        self._connection = engine_socket.connect_to_engine(plan, context.rank, next(rendezvous.model_ids))
        self._connection.settimeout(context.timeout.total_seconds())
        self._requests: deque[_PendingRequest] = deque()
        self._next_operation = Operation.REDUCE_FIRST_BUCKET
        self._response_format = engine_socket.get_response_format(plan)
        self._byte_counts = (0, 0) * len(plan.levels)

    def get_chunk_boundaries(self, bucket: Bucket) -> Sequence[int]:
        return ()

    def begin_step(self) -> None:
        self._next_operation = Operation.REDUCE_FIRST_BUCKET

    def begin_bucket(self, bucket: Bucket, layout: Layout, weight: float) -> float:
        self._requests.append(_PendingRequest(self._next_operation, bucket, layout, weight))
        self._next_operation = Operation.REDUCE_BUCKET
        return 1  # Weighting is a pass over the gradients, so the engine does that too.

    def create_exchange(self, chunk: Chunk) -> ChunkExchange:
        shared_values: Tensor | None = None

        def run_exchange(values: Tensor) -> Exchange:
            nonlocal shared_values
            with self._disconnect_on_error():
                shared_values = self._send_request(self._requests.popleft(), shared_values)
                yield []
                response = engine_socket.receive_exactly(self._connection, self._response_format.size)
            self._byte_counts = self._response_format.unpack(response)
            if self.context.device.type == "cuda":
                values.copy_(shared_values)

        return run_exchange

    def collect_error_statistics(self) -> list[tuple[int, Sequence[float]]]:
        try:
            with self._disconnect_on_error():
                engine_socket.send_request(self._connection, Operation.COLLECT_STATISTICS)
                return list(map(tuple, json.loads(engine_socket.receive_message(self._connection))))
        except OSError as error:
            raise SyncError(f"The gradient exchange has lost its engine: {error}") from error

    def get_traffic(self) -> list[Traffic]:
        """Return the engine's traffic on the pod's first process, and zeros on the others."""
        counts = self._byte_counts if self._local_rank == 0 else (0,) * len(self._byte_counts)
        return list(map(Traffic, (level.name for level in self.plan.levels), counts[::2], counts[1::2]))

    def close(self) -> None:
        _shut_down_socket(self._connection)
        super().close()
        self._connection.close()

    def _send_request(self, request: _PendingRequest, previous_values: Tensor | None) -> Tensor:
        """Return the shared tensor of the request's bucket, which was `previous_values` in the last step."""
        operation, bucket, layout, weight = request
        values = bucket.values
        if self.context.device.type == "cuda":
            # Pinned memory cannot be moved into shared memory.
            values = values.clone() if previous_values is None else previous_values.copy_(values)
        # Under `join()`, a rank with no inputs left has new buckets in every step.
        if previous_values is not None and previous_values.data_ptr() == values.data_ptr():
            engine_socket.send_request(self._connection, operation, bucket.index, weight)
        else:
            metadata = BucketMetadata.from_bucket(bucket, layout, self.plan.route, self.context, len(values))
            engine_socket.share_bucket(self._connection, operation, SharedBucket(metadata, values), weight)
        return values

    @contextmanager
    def _disconnect_on_error(self) -> Iterator[None]:
        """Disconnect on an exception. That ends the engine, which fails every other rank's exchange."""
        try:
            yield
        except Exception:
            _shut_down_socket(self._liveness_connection)
            _shut_down_socket(self._connection)
            raise


def _shut_down_socket(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
