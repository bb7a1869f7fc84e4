"""The operations that a launcher serves on one authenticated connection."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rackline.worker.state.connection import Connection, StateClient
from rackline.worker.state.records import (
    DATA_OFFSET,
    RecordHeader,
    SharedBuffer,
    StateError,
    select_backup_worker,
)
from rackline.worker.state.store import BufferStore, StoredBuffer

BANDWIDTH_BOUND_BYTES = 1 << 20
"""The size from which a copy competes with gradients for bandwidth. A smaller one costs only CPU time."""

Response = dict[str, Any]


def push_record(connection: Connection, run: str, buffer: SharedBuffer, **arguments: Any) -> None:
    """Copy the record in `buffer` to another launcher. Raises StateError if it is rejected."""
    if not (header := buffer.read_header()):
        raise StateError("it was evicted, because the pod was close to its memory limit; raise the limit")
    connection.send_message(operation="store", run=run, header=header, capacity=buffer.capacity, **arguments)
    connection.send_range(buffer, DATA_OFFSET, header.end_offset)
    connection.receive_message()


class Session:
    """Serves a rank or another launcher. `closing` is set when this launcher begins to exit."""

    def __init__(
        self, connection: Connection, store: BufferStore, client: StateClient, closing: threading.Event
    ) -> None:
        self._connection, self._store, self._client, self._closing = connection, store, client, closing
        self._backup_node_rank = select_backup_worker(client.plan, client.node_rank)
        self._backup_connection: Connection | None = None

    def serve_requests(self) -> None:
        """Serve until the other end closes the connection. Its records stay."""
        operations: dict[str, Callable[..., Response | None]] = {
            "list": self._list_records,
            "read": self._read_range,
            "prune": self._prune_run,
            "allocate": self._allocate_buffer,
            "free": self._free_buffer,
            "publish": self._publish_record,
            "store": self._store_record,
        }
        with contextlib.suppress(OSError):
            while True:
                request = self._connection.receive_message()
                try:
                    response = operations[request.pop("operation")](**request)
                except StateError as error:
                    response = {"error": str(error)}
                if response is not None:
                    self._connection.send_message(**response)
        for entry in self._store.list_entries():
            if entry.owner is self:
                entry.owner = None
        self._close_backup_connection()

    def _list_records(self, run: str) -> Response:
        records = self._store.list_records()
        return {
            "records": [(entry.buffer_id, header) for entry, header in records if entry.run == run],
            "is_closing": self._closing.is_set(),
        }

    def _read_range(self, buffer_id: int, start: int, stop: int) -> None:
        buffer = self._store.get_buffer(buffer_id)
        self._connection.send_message()
        self._connection.send_range(buffer, start, stop)

    def _prune_run(self, run: str, snapshot_id: Sequence[int] | None) -> Response:
        """Delete the buffers of `run`, except those of `snapshot_id`."""

        def is_obsolete(entry: StoredBuffer) -> bool:
            header = entry.buffer.read_header()
            return entry.run == run and not (header and list(header.snapshot_id) == snapshot_id)

        self._store.delete_buffers(is_obsolete)
        self._delete_finished_runs(run)
        return {}

    def _delete_finished_runs(self, current_run: str) -> None:
        """Keep only the last of this generation's finished runs, so that a sweep does not fill the memory."""
        active_runs = {entry.run for entry in self._store.list_entries() if entry.owner} | {current_run}
        finished_runs = [
            entry.run
            for entry, header in self._store.list_records()
            if entry.run not in active_runs and header.generation == self._client.plan.generation
        ]
        obsolete_runs = set(finished_runs) - set(finished_runs[-1:])
        self._store.delete_buffers(lambda entry: entry.run in obsolete_runs)

    def _allocate_buffer(self, run: str, capacity: int) -> Response:
        entry = self._store.allocate_buffer(run, capacity, self)
        return {"buffer_id": entry.buffer_id, "path": entry.buffer.path}

    def _free_buffer(self, buffer_id: int) -> Response:
        self._store.delete_buffers(lambda entry: entry.buffer_id == buffer_id)
        return {}

    def _publish_record(
        self, run: str, buffer_id: int, retained_steps: list[int], durable_step: int | None
    ) -> Response:
        """Copy a rank record to the backup worker, and return the seconds that this costs the training."""
        started_at, started_cpu_seconds = time.perf_counter(), time.thread_time()
        buffer = self._store.get_buffer(buffer_id)
        self._delete_superseded_records(run, durable_step)
        if self._backup_node_rank is None:
            return {"seconds": 0}
        try:
            if not self._backup_connection:
                self._backup_connection = self._client.connect(self._backup_node_rank)
                started_at, started_cpu_seconds = time.perf_counter(), time.thread_time()
            push_record(
                self._backup_connection, run, buffer, retained_steps=retained_steps, durable_step=durable_step
            )
        except OSError as error:
            self._close_backup_connection()
            raise StateError(
                f"it cannot be copied to node rank {self._backup_node_rank} ({error})"
            ) from error
        if buffer.capacity >= BANDWIDTH_BOUND_BYTES:
            return {"seconds": time.perf_counter() - started_at}
        return {"seconds": 2 * (time.thread_time() - started_cpu_seconds)}  # Includes the receiver.

    def _delete_superseded_records(self, run: str, durable_step: int | None) -> None:
        if durable_step is None:
            return
        generation = self._client.plan.generation

        def is_superseded(entry: StoredBuffer) -> bool:
            if entry.run != run or not (header := entry.buffer.read_header()):
                return False
            # The session of a pod on a lost node may never end.
            return header.generation < generation or (not entry.owner and header.step < durable_step)

        self._store.delete_buffers(is_superseded)

    def _store_record(
        self,
        run: str,
        header: list[Any],
        capacity: int,
        retained_steps: list[int] | None = None,
        durable_step: int | None = None,
    ) -> Response:
        """Receive a record. It may overwrite one of this session whose step is not in `retained_steps`."""
        record = RecordHeader(*header)
        self._delete_superseded_records(run, durable_step)
        try:
            buffer = self._acquire_buffer(run, capacity, retained_steps)
        except StateError:
            self._connection.discard_range(record.end_offset - DATA_OFFSET)
            raise
        buffer.invalidate()
        self._connection.receive_range(memoryview(buffer.memory)[DATA_OFFSET : record.end_offset])
        buffer.write_header(record)
        # Checked last, so that a record is either rejected or included in this launcher's own transfer.
        if self._closing.is_set() or buffer.is_evicted:
            raise StateError(
                f"the pod of node rank {self._client.node_rank} is exiting or under memory pressure"
            )
        return {}

    def _acquire_buffer(self, run: str, capacity: int, retained_steps: list[int] | None) -> SharedBuffer:
        for entry in self._store.list_entries():
            if entry.owner is not self or retained_steps is None:
                continue
            header = entry.buffer.read_header()
            if header and header.step in retained_steps:
                continue
            if entry.buffer.capacity >= capacity:
                return entry.buffer
            self._free_buffer(entry.buffer_id)
        return self._store.allocate_buffer(run, capacity, self).buffer

    def _close_backup_connection(self) -> None:
        if self._backup_connection:
            self._backup_connection.close()
            self._backup_connection = None
