"""A software model of a compressing NIC: it sums a pod's buckets, then exchanges the sum in compressed form.

The engines run the hierarchical strategy among themselves, each as a worker with one process.
"""

import functools
import json
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from rackline.plan import Plan
from rackline.sync.bucket import Bucket
from rackline.sync.communicator import Communicator
from rackline.sync.context import CommContext
from rackline.sync.gloo import GlooTransport
from rackline.sync.offload.engine_socket import (
    HANDSHAKE_FORMAT,
    Operation,
    Request,
    RequestReader,
    get_engine_address,
    get_response_format,
    receive_exactly,
    send_message,
)
from rackline.sync.offload.protocol import NO_MODEL, BucketMetadata, Channel, Tag
from rackline.sync.offload.rendezvous import NO_TIMEOUT, open_store
from rackline.sync.offload.service import ExitCallback, PeerLostError, Service


class Engine(Service):
    """Serves each model of its pod's processes on a dedicated thread."""

    def __init__(self, plan: Plan, index: int, store: dist.Store, request_exit: ExitCallback) -> None:
        super().__init__(plan, index, store, request_exit)
        self._listener = socket.create_server(get_engine_address(plan, index), family=socket.AF_UNIX)
        self._response_format = get_response_format(plan)
        self._closed_communicators: deque[Communicator] = deque(maxlen=2)
        """Recently closed Communicators. Freeing one resets its sockets, and slower engines may still be
        reading its last step."""

    def run(self) -> None:
        context = CommContext(self.index, dist.PrefixStore("engines", self.store), NO_TIMEOUT)
        self._transport = GlooTransport(context, dict(enumerate(self.plan.workers)))
        accepted: defaultdict[int, dict[int, socket.socket]] = defaultdict(dict)
        while True:
            connection, _ = self._listener.accept()
            local_rank, model_id = HANDSHAKE_FORMAT.unpack(receive_exactly(connection, HANDSHAKE_FORMAT.size))
            accepted[model_id][local_rank] = connection
            if len(accepted[model_id]) == self.plan.processes_per_worker:
                connections = [connection for _, connection in sorted(accepted.pop(model_id).items())]
                target = (
                    (self._wait_for_processes,) if model_id == NO_MODEL else (self._serve_model, model_id)
                )
                threading.Thread(target=self._exit_on_error, args=(*target, connections), daemon=True).start()

    def _exit_on_error(self, function: Callable[..., None], *arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self.request_exit(error)

    def _wait_for_processes(self, liveness_connections: Sequence[socket.socket]) -> None:
        for connection in liveness_connections:
            connection.recv(1)
        self.request_exit(None)

    def _serve_model(self, model_id: int, connections: Sequence[socket.socket]) -> None:
        readers = [RequestReader(connection) for connection in connections]
        communicator = None
        while requests := [request for reader in readers if (request := reader.read_request())]:
            if len(requests) < len(readers):
                raise PeerLostError("a training process of its pod has disconnected")
            if bucket := requests[0].bucket:
                communicator = communicator or self._create_communicator(model_id, bucket.metadata)
                self._reduce_bucket(communicator, requests, connections)
            else:
                _send_statistics(communicator, connections)
        for connection in connections:
            connection.close()
        if communicator:
            communicator.close()
            self._closed_communicators.append(communicator)

    def _reduce_bucket(
        self, communicator: Communicator, requests: Sequence[Request], connections: Sequence[socket.socket]
    ) -> None:
        buckets = [request.bucket for request in requests if request.bucket]
        (metadata, total), weight = buckets[0], requests[0].weight
        if requests[0].operation == Operation.REDUCE_FIRST_BUCKET:
            communicator.end_step()
        # Other buckets' exchanges may be running, but they hold none of these parameters.
        if changed_precisions := {
            block.key: block.precision
            for block in metadata.layout.blocks
            if communicator.precisions.get(block.key) != block.precision
        }:
            communicator.set_precisions(changed_precisions)
        copies = [bucket.values for bucket in buckets[1:]]
        if copies:
            total.mul_(weight)
            for values, request in zip(copies, requests[1:], strict=True):
                total.add_(values, alpha=request.weight)
            weight = 1
        future = communicator.all_reduce(
            Bucket(total, metadata.parameters, metadata.index, metadata.is_last), weight
        )
        future.add_done_callback(
            functools.partial(self._exit_on_error, self._send_responses, communicator, copies, connections)
        )

    def _send_responses(
        self,
        communicator: Communicator,
        copies: Sequence[Tensor],
        connections: Sequence[socket.socket],
        future: Future[Tensor],
    ) -> None:
        total = future.wait()
        for values in copies:
            values.copy_(total)
        traffic = communicator.get_traffic()
        response = self._response_format.pack(
            *(count for level in traffic for count in (level.raw_bytes, level.sent_bytes))
        )
        for connection in connections:
            connection.sendall(response)

    def _create_communicator(self, model_id: int, metadata: BucketMetadata) -> Communicator:
        self._run_barrier(model_id)
        plan = self.plan.with_route(replace(metadata.route, offload="none"))
        # A wait blocks its whole store connection, and the engines may reach two models in either order.
        store = dist.PrefixStore(f"model/{model_id}", open_store(plan, "engine", NO_TIMEOUT, is_host=False))
        context = CommContext(self.index, store, timedelta(seconds=metadata.timeout_seconds))
        return Communicator(plan.as_engine_plan(), context)

    def _run_barrier(self, model_id: int) -> None:
        """Block until all engines reach the barrier of `model_id`.

        It raises if an engine has failed, whereas a store rendezvous would block until its timeout.
        """
        peers = sorted(self._transport.members.keys() - {self.index})
        channel = Channel(self._transport, model_id)
        receives = channel.gather(torch.empty(len(peers), 1), peers, Tag.HEADER)
        for work in receives + channel.broadcast(torch.zeros(1), peers, Tag.HEADER):
            work.wait()


def _send_statistics(communicator: Communicator | None, connections: Sequence[socket.socket]) -> None:
    """Send the error statistics to the pod's first process only, since the ranks sum theirs."""
    rows = []
    if communicator:
        keys = list(communicator.precisions)
        statistics = communicator.collect_error_statistics(keys).tolist()
        rows = list(zip(keys, statistics, strict=True))
    for local_rank, connection in enumerate(connections):
        send_message(connection, json.dumps(rows if local_rank == 0 else []).encode())
