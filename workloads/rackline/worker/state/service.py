"""Stores snapshots in the launcher, and serves them only to the job's pods.

Pods hold no credentials, and the Plan's token is public. So each launcher generates a secret, and accepts
another pod's once the launcher at that pod's address in the Plan has confirmed it.
"""

import contextlib
import hashlib
import hmac
import http.client
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from rackline.plan import Plan
from rackline.worker.runtime_directory import Event, RuntimeDirectory
from rackline.worker.state.connection import (
    CONNECT_PATH,
    CONNECT_TIMEOUT_SECONDS,
    NODE_RANK_HEADER,
    RETRY_SECONDS,
    SECRET_FILE_NAME,
    SECRET_HEADER,
    Connection,
    StateClient,
)
from rackline.worker.state.records import RecordHeader, StateError
from rackline.worker.state.session import Session, push_record
from rackline.worker.state.store import BufferStore

_VERIFY_PATH = "/state/verify/"


class StateService:
    """The LauncherService that stores snapshots and serves them to authenticated pods."""

    path_prefix = "/state/"

    def __init__(self, directory: RuntimeDirectory) -> None:
        self._directory, self._store = directory, BufferStore()
        self._secret = secrets.token_hex(32)
        self._verified_digests = {_hash_secret(self._secret)}
        self._client: StateClient | None = None
        self._closing = threading.Event()
        (directory.root / SECRET_FILE_NAME).write_text(self._secret, encoding="ascii")

    @property
    def has_snapshot(self) -> bool:
        """Whether this launcher holds a record of any snapshot."""
        return bool(self._store.list_records())

    def start_generation(self, plan: Plan, node_rank: int, generation: int) -> None:
        """Update the job's pod addresses from `plan`."""
        self._client = StateClient(plan, node_rank, self._secret)

    def handle_request(self, request: BaseHTTPRequestHandler) -> None:
        """Confirm this launcher's secret to another, or serve a Session."""
        client = self._client
        with contextlib.suppress(OSError):
            if request.path != CONNECT_PATH:
                own_path = _VERIFY_PATH + _hash_secret(self._secret)
                is_confirmed = hmac.compare_digest(request.path.encode(), own_path.encode())
                _write_status(request, HTTPStatus.NO_CONTENT if is_confirmed else HTTPStatus.NOT_FOUND)
            elif client and self._is_from_job(request, client.plan):
                _write_status(request, HTTPStatus.SWITCHING_PROTOCOLS)
                request.connection.settimeout(None)
                connection = Connection(request.connection, request.rfile)
                Session(connection, self._store, client, self._closing).serve_requests()
            else:
                _write_status(request, HTTPStatus.FORBIDDEN)

    def transfer_state(self) -> None:
        """Copy all records to a worker that is not departing, whose address may not be in DNS yet."""
        self._transfer_runs(RETRY_SECONDS)

    def close(self) -> None:
        """If the pod is being stopped, transfer its records to a remaining pod."""
        self._closing.set()
        if self._directory.has_event(Event.POD_STOPPING):
            self._transfer_runs(retry_seconds=0)

    def _transfer_runs(self, retry_seconds: float) -> None:
        """Transfer each run's records to the first following worker that remains and accepts them."""
        if not (client := self._client):
            return
        workers, departing_indexes = client.plan.workers, client.plan.departing_indexes
        following_ranks = [(client.node_rank + offset) % len(workers) for offset in range(1, len(workers))]
        target_ranks = [rank for rank in following_ranks if workers[rank].index not in departing_indexes]
        for run in {entry.run for entry, _ in self._store.list_records()}:
            for node_rank in target_ranks:
                with contextlib.suppress(OSError, StateError):
                    with contextlib.closing(client.connect(node_rank, retry_seconds)) as connection:
                        self._transfer_records(connection, run)
                    break

    def _transfer_records(self, connection: Connection, run: str) -> None:
        """Push the records of `run` that the peer lacks.

        If the peer then exits too, it transfers them again.
        """
        response = connection.call_operation("list", run=run)
        if response["is_closing"]:
            raise StateError("the pod is exiting")
        present_headers = {RecordHeader(*fields) for _, fields in response["records"]}
        records = [(header, entry) for entry, header in self._store.list_records() if entry.run == run]
        # The latest first, in case the grace period ends.
        for header, entry in sorted(records, key=lambda record: record[0], reverse=True):
            if header not in present_headers:
                push_record(connection, run, entry.buffer)
                present_headers.add(header)

    def _is_from_job(self, request: BaseHTTPRequestHandler, plan: Plan) -> bool:
        digest = _hash_secret(request.headers.get(SECRET_HEADER, ""))
        if digest in self._verified_digests:
            return True
        node_rank = request.headers.get(NODE_RANK_HEADER, "")
        if node_rank not in map(str, range(len(plan.workers))):
            return False
        host, port = plan.get_launcher_address(int(node_rank))
        try:
            connection = http.client.HTTPConnection(host, port, timeout=CONNECT_TIMEOUT_SECONDS)
            with contextlib.closing(connection):
                connection.request("GET", _VERIFY_PATH + digest)
                if connection.getresponse().status != HTTPStatus.NO_CONTENT:
                    return False
        except (OSError, http.client.HTTPException):
            return False
        self._verified_digests.add(digest)
        return True


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _write_status(request: BaseHTTPRequestHandler, status: HTTPStatus) -> None:
    request.send_response(status)
    if status == HTTPStatus.SWITCHING_PROTOCOLS:
        request.send_header("Connection", "Upgrade")
        request.send_header("Upgrade", "rackline-state")
    else:
        request.send_header("Content-Length", "0")
    request.end_headers()
