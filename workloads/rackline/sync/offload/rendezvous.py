"""Connects workers and roles through a TCPStore that is separate from the script's.

Rank 0 hosts the store from the time that a model first needs a role. Servers and aggregators then join a
gloo group with the workers, in which the roles' ranks follow those of the workers.
"""

import itertools
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from rackline.plan import Member, Plan
from rackline.plan.model import Role
from rackline.sync.context import CommContext
from rackline.sync.executor import SyncError
from rackline.sync.gloo import GlooTransport
from rackline.sync.transport import Transport

NO_TIMEOUT = timedelta(days=3650)
"""The timeout of roles, effectively infinite. They exit when a timed-out worker closes its connections."""
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.2, 5
_REQUESTED_KEY = "requested"

_Connection = TypeVar("_Connection")


@dataclass
class Rendezvous(Generic[_Connection]):
    """A worker process's connection to the roles of one kind."""

    store: dist.Store
    connection: _Connection
    model_ids: Iterator[int] = field(default_factory=itertools.count)
    """The id generator. Each strategy takes one id, so a model gets a new id when its route changes."""
    closed_model_ids: deque[int] = field(default_factory=deque)
    """The ids of closed models that have not been sent to the roles yet."""


class RendezvousRegistry:
    """Keeps connections open until the process exits, so that roles outlive each model and route."""

    def __init__(self) -> None:
        self._by_role: dict[tuple[str, int, Role], Rendezvous[Any]] = {}

    def connect(
        self,
        plan: Plan,
        role: Role,
        context: CommContext,
        role_indexes: Iterable[int],
        open_connection: Callable[[dist.Store], _Connection],
    ) -> Rendezvous[_Connection]:
        """Return the rendezvous with `role`. The first call requests it and waits for `role_indexes`.

        Raises SyncError if `plan` has no such role, or if one does not register within the timeout.
        """
        key = (plan.token, plan.port, role)
        if key not in self._by_role:
            store = _request_roles(plan, role, context, role_indexes)
            self._by_role[key] = Rendezvous(store, open_connection(store))
        return self._by_role[key]


def get_role_rank(plan: Plan, role_index: int) -> int:
    """Return the rank of a server or aggregator in its group with the workers."""
    return plan.world_size + role_index


def wait_until_requested(plan: Plan, role: Role) -> dist.Store | None:
    """Return the store once a worker needs `role`, or None if the workers exit without needing it."""
    # A store that closes during a request logs a stack trace. This idle connection detects that first.
    with _connect_to_store(plan) as idle_connection, suppress(RuntimeError):
        store = open_store(plan, role, NO_TIMEOUT, is_host=False)
        while not store.check([_REQUESTED_KEY]):
            if wait([idle_connection], MIN_POLL_SECONDS):
                return None
        return store
    return None


def register_role(store: dist.Store, role_index: int) -> None:
    """Announce to the workers that the role with `role_index` accepts connections."""
    store.set(f"registered/{role_index}", "")


def join_group(plan: Plan, role: Role, store: dist.Store, rank: int, timeout: timedelta) -> Transport:
    """Return the transport among all workers and all roles of one kind. It blocks until all have joined."""
    workers = map(plan.get_worker, range(plan.world_size))
    context = CommContext(rank, dist.PrefixStore("group", store), timeout)
    return GlooTransport(context, dict(enumerate([*workers, *_list_role_members(plan, role)])))


def open_store(plan: Plan, role: Role, timeout: timedelta, is_host: bool) -> dist.Store:
    """Return a new connection to the store, with a prefix for this attempt and `role`."""
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        plan.store_port,
        is_master=is_host,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
    )
    return dist.PrefixStore(f"{plan.token}/{role}", store)


def _request_roles(plan: Plan, role: Role, context: CommContext, role_indexes: Iterable[int]) -> dist.Store:
    members = _list_role_members(plan, role)
    if not members:
        raise SyncError(f"The route needs the role {role}, but the plan has no such member.")
    store = open_store(plan, role, context.timeout, is_host=context.rank == 0)
    store.set(_REQUESTED_KEY, "")
    for index in role_indexes:
        try:
            store.wait([f"registered/{index}"])
        except RuntimeError as error:
            raise SyncError(
                f"Rendezvous timed out after {context.timeout.total_seconds():g} s: {role} {index} on node "
                f"{members[index].node} did not register at {os.environ['MASTER_ADDR']}:{plan.store_port}."
            ) from error
    return store


def _list_role_members(plan: Plan, role: Role) -> tuple[Member, ...]:
    if role == "engine":
        return plan.workers if plan.engine_cores else ()
    return plan.servers if role == "server" else plan.aggregators


def _connect_to_store(plan: Plan) -> socket.socket:
    """Poll the store's port and return a connected socket.

    TCPStore's own retries flood the log, and back off for too long.
    """
    start_time = time.monotonic()
    while True:
        with suppress(OSError):
            return socket.create_connection((os.environ["MASTER_ADDR"], plan.store_port), timeout=5)
        # Without the backoff, a role that is never requested would query the cluster's DNS for days.
        backoff_seconds = (time.monotonic() - start_time) / 100
        time.sleep(min(max(MIN_POLL_SECONDS, backoff_seconds), MAX_POLL_SECONDS))
