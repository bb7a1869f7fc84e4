"""Connections to a launcher's StateService: an HTTP upgrade, then lines of JSON and raw bytes."""

import json
import select
import socket
import time
from dataclasses import dataclass
from http import HTTPStatus
from io import BufferedIOBase
from typing import Any, NamedTuple

from rackline.plan import Plan
from rackline.worker.state.records import RecordHeader, SharedBuffer, StateError

CONNECT_PATH = "/state/connect"
NODE_RANK_HEADER = "Rackline-Node-Rank"
SECRET_HEADER = "Rackline-Secret"
SECRET_FILE_NAME = "state-secret"
"""In the RuntimeDirectory. Each launcher generates its own."""
CONNECT_TIMEOUT_SECONDS = 5
TRANSFER_TIMEOUT_SECONDS = 60
RETRY_SECONDS = 45
"""Cluster DNS caches the address of a replaced pod for 30 s."""
_RETRY_DELAY_SECONDS = 0.2
_MAX_LINE_BYTES = 16 << 20
_BLOCK_BYTES = 4 << 20


class RecordLocation(NamedTuple):
    """The storage location of a record."""

    node_rank: int
    buffer_id: int
    header: RecordHeader


class Connection:
    """A message stream to a StateService. Its methods raise OSError if the peer has disconnected."""

    def __init__(self, stream: socket.socket, reader: BufferedIOBase) -> None:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket, self._reader = stream, reader

    def send_message(self, **fields: Any) -> None:
        """Send `fields` as one message."""
        self.socket.sendall(json.dumps(fields).encode() + b"\n")

    def receive_message(self) -> dict[str, Any]:
        """Return the next message. Raises StateError if it reports an error."""
        line = self._reader.readline(_MAX_LINE_BYTES)
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection was closed")
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise StateError(message["error"])
        return message

    def call_operation(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """Send a request, and return its response."""
        self.send_message(operation=operation, **arguments)
        return self.receive_message()

    def has_response(self) -> bool:
        """Return whether the response to the only outstanding request has begun to arrive."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(0))

    def send_range(self, buffer: SharedBuffer, start: int, stop: int) -> None:
        """Send a range of `buffer`, then a flag byte that indicates whether it was evicted."""
        view = memoryview(buffer.memory)[start:stop]
        # The timeout of `sendall` is for the whole call.
        for offset in range(0, len(view), _BLOCK_BYTES):
            self.socket.sendall(view[offset : offset + _BLOCK_BYTES])
        self.socket.sendall(b"0" if buffer.is_evicted else b"1")

    def receive_range(self, target: memoryview) -> None:
        """Fill `target` from the other end's `send_range`. Raises StateError if that was evicted."""
        received_bytes, trailer = self._reader.readinto(target), self._reader.read(1)
        if received_bytes != len(target) or not trailer:
            raise ConnectionError(f"the connection was closed after {received_bytes} of {len(target)} bytes")
        if trailer != b"1":
            raise StateError("a snapshot was evicted, because its pod was close to its memory limit")

    def discard_range(self, byte_count: int) -> None:
        """Skip the other end's `send_range` of `byte_count` bytes."""
        for offset in range(0, byte_count + 1, _BLOCK_BYTES):
            self._reader.read(min(_BLOCK_BYTES, byte_count + 1 - offset))

    def close(self) -> None:
        """Close this process's descriptor."""
        self._reader.close()
        self.socket.close()


@dataclass(frozen=True)
class StateClient:
    """Connects to the job's launchers, as the pod with `node_rank` and `secret`."""

    plan: Plan
    node_rank: int
    secret: str

    def connect(self, node_rank: int, retry_seconds: float = 0) -> Connection:
        """Return a connection to the launcher of `node_rank`. Raises OSError after `retry_seconds`."""
        deadline = time.monotonic() + retry_seconds
        while True:
            try:
                return self._open_connection(*self.plan.get_launcher_address(node_rank))
            except OSError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_RETRY_DELAY_SECONDS)

    def _open_connection(self, host: str, port: int) -> Connection:
        stream = socket.create_connection((host, port), CONNECT_TIMEOUT_SECONDS)
        reader = stream.makefile("rb")
        connection = Connection(stream, reader)
        lines = [
            f"POST {CONNECT_PATH} HTTP/1.1",
            f"Host: {host}",
            "Connection: Upgrade",
            "Upgrade: rackline-state",
            f"{NODE_RANK_HEADER}: {self.node_rank}",
            f"{SECRET_HEADER}: {self.secret}",
        ]
        try:
            stream.sendall("\r\n".join([*lines, "", ""]).encode())
            status_line = reader.readline(_MAX_LINE_BYTES).decode("latin-1").strip()
            if f" {HTTPStatus.SWITCHING_PROTOCOLS.value} " not in status_line:
                raise ConnectionError(f"{host}:{port} returned {status_line!r:.80}")
            while reader.readline(_MAX_LINE_BYTES).strip():
                pass
        except OSError:
            connection.close()
            raise
        stream.settimeout(TRANSFER_TIMEOUT_SECONDS)
        return connection
