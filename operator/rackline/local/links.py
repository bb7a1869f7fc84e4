"""Emulates a Plan's links: relays connections on loopback at the bandwidths between their nodes.

A relay is an unprivileged TCP proxy. `rackline.worker.link_emulation` directs gloo's connections to it.
"""

import asyncio
import contextlib
import json
import math
import resource
import select
import socket
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rackline.local.machine import LOOPBACK_ADDRESS
from rackline.plan import Plan
from rackline.worker.link_emulation import CONTROL_PATH_VARIABLE, NODE_VARIABLE

MAX_EMULATED_PROCESS_COUNT = 16
"""The process limit. Each pair of processes has several connections, each with two threads."""
_CHUNK_SECONDS = 0.004
"""The transmission time of one chunk, which is the unit in which flows share a link."""
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 1 << 10, 1 << 20
_MAX_COMPENSATED_DELAY_SECONDS = 0.02
"""The maximum thread wake-up delay that a flow compensates for, so that CPU load does not lower its rate."""


@dataclass
class Link:
    """One direction of a NIC or an uplink. All flows that cross it share its rate."""

    bytes_per_second: float
    idle_at: float = 0.0
    """The monotonic time at which all reserved bytes will have been sent."""

    def reserve_bytes(self, byte_count: int, ready_at: float) -> float:
        """Queue `byte_count` bytes that are available from `ready_at`, and return when they are sent."""
        self.idle_at = max(self.idle_at, ready_at) + byte_count / self.bytes_per_second
        return self.idle_at


def find_emulation_error(plan: Plan) -> str | None:
    """Return why the links of `plan` cannot be emulated, or None if they can."""
    if sys.platform != "linux":
        return f"that needs Linux, not {sys.platform}"
    if plan.accelerated:
        return "the workers have GPUs, and NCCL's traffic does not pass through the relays"
    if plan.fabric:
        return f"the nodes form a {plan.fabric.kind} fabric, and only NICs and uplinks are emulated"
    process_count = plan.world_size + len(plan.servers) + len(plan.aggregators)
    if process_count > MAX_EMULATED_PROCESS_COUNT:
        return f"the limit is {MAX_EMULATED_PROCESS_COUNT} processes, and the job has {process_count}"
    emulator, nodes = LinkEmulator(lambda: plan), {member.node for member in plan.members}
    if len(nodes) == 1:
        return "all pods are on one node; raise their resource requests, so that they need several"
    if not any(emulator.list_links(source, destination) for source in nodes for destination in nodes):
        return "no link between its nodes has a bandwidth; pass --nodes with bandwidth labels"
    return None


class LinkEmulator:
    """The relays of one run. `get_plan` returns the current Plan, whose nodes change with the job's size."""

    def __init__(self, get_plan: Callable[[], Plan]) -> None:
        self.relayed_bytes = 0
        self._get_plan = get_plan
        self._links: dict[tuple[str, str, str], Link] = {}
        self._lock = threading.Lock()
        self._accept_tasks: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serve_relays(self) -> AsyncIterator[None]:
        """Serve the pods' relay requests until the context exits."""
        _, max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_file_count, max_file_count))
        # The directory is private: a relay connects as this user, whom the dashboard trusts.
        with tempfile.TemporaryDirectory(prefix="rackline-links-") as directory:
            self._control_path = Path(directory, "control")
            async with await asyncio.start_unix_server(self._handle_request, self._control_path):
                try:
                    yield
                finally:
                    for task in self._accept_tasks:
                        task.cancel()

    def build_environment(self, node: str) -> dict[str, str]:
        """Return the variables that make a pod on `node` use the relays. Call it inside `serve_relays`."""
        return {CONTROL_PATH_VARIABLE: str(self._control_path), NODE_VARIABLE: node}

    def list_links(self, source_node: str, destination_node: str) -> list[Link]:
        """Return the links of known bandwidth that traffic from `source_node` to `destination_node` uses."""
        plan = self._get_plan()
        domains = {member.node: member.domains for member in plan.members}
        links = []
        for level, source, destination in zip(
            plan.levels, domains[source_node], domains[destination_node], strict=True
        ):
            for domain, direction in ((source, "egress"), (destination, "ingress")):
                if source != destination and (bandwidth := level.bandwidths.get(domain)):
                    links.append(self._links.setdefault((level.name, domain, direction), Link(bandwidth / 8)))
        return links

    async def _handle_request(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            if not (request := await reader.readline()):
                return
            node, peer_node, peer_port = json.loads(request)
            paths = self.list_links(node, peer_node), self.list_links(peer_node, node)
            listener = socket.create_server((LOOPBACK_ADDRESS, 0))
            listener.setblocking(False)
            task = asyncio.create_task(self._accept_connection(listener, peer_port, *paths))
            self._accept_tasks.add(task)
            task.add_done_callback(self._accept_tasks.discard)
            task.add_done_callback(lambda _: listener.close())
            writer.write(b"%d\n" % listener.getsockname()[1])

    async def _accept_connection(
        self, listener: socket.socket, peer_port: int, *paths: Sequence[Link]
    ) -> None:
        client, _ = await asyncio.get_running_loop().sock_accept(listener)
        client.setblocking(True)
        # Threads sleep more precisely than the event loop, whose timers have a resolution of 1 ms.
        threading.Thread(target=self._relay_connection, args=(client, peer_port, *paths), daemon=True).start()

    def _relay_connection(
        self, client: socket.socket, peer_port: int, outbound: Sequence[Link], inbound: Sequence[Link]
    ) -> None:
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection((LOOPBACK_ADDRESS, peer_port)) as peer,
        ):
            for endpoint in (client, peer):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            inbound_thread = threading.Thread(target=self._copy_stream, args=(peer, client, inbound))
            inbound_thread.start()
            self._copy_stream(client, peer, outbound)
            inbound_thread.join()

    def _copy_stream(self, source: socket.socket, destination: socket.socket, links: Sequence[Link]) -> None:
        """Forward each chunk of `source` once all `links` have sent it, and then the end of the stream."""
        rate = min((link.bytes_per_second for link in links), default=math.inf)
        chunk_bytes = int(min(max(rate * _CHUNK_SECONDS, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES))
        poller, has_backlog, sent_at = select.poll(), False, 0.0
        poller.register(source, select.POLLIN)
        with contextlib.suppress(OSError):
            while chunk := source.recv(chunk_bytes):
                # Only a flow with a backlog compensates for wake-up delay, so an idle flow cannot burst.
                now = time.monotonic()
                ready_at = max(sent_at, now - _MAX_COMPENSATED_DELAY_SECONDS) if has_backlog else now
                with self._lock:
                    sent_at = max((link.reserve_bytes(len(chunk), ready_at) for link in links), default=now)
                    self.relayed_bytes += len(chunk)
                has_backlog = bool(poller.poll(0))
                if sent_at > now:
                    time.sleep(sent_at - now)
                destination.sendall(chunk)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_WR)
