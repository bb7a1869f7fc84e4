"""The transport for tensors in host memory."""

import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rackline.plan import Member
from rackline.sync.backend import Backend
from rackline.sync.context import CommContext
from rackline.sync.executor import Executor, ThreadedExecutor
from rackline.sync.transport import Transport

UNUSED_TAG = 2**31 - 1
"""A tag that no send uses, for receives that must never match."""


class GlooBackend(Backend):
    """A backend that uses dedicated gloo groups from background threads."""

    def create_executor(self, max_in_flight: int, rounds_per_thread: int = 1) -> Executor:
        return ThreadedExecutor(self.transports, max_in_flight, rounds_per_thread)

    def _create_transport(self, members: dict[int, Member], interface: str | None) -> Transport:
        prefix = f"{min(members)}/{interface}/{zlib.crc32(repr(list(members)).encode())}"
        context = replace(self.context, store=dist.PrefixStore(prefix, self.context.store))
        return GlooTransport(context, members, interface)


class GlooTransport(Transport):
    """A transport over gloo groups.

    All members must construct it, with stores that have the same prefix.

    Each direction between two ranks has its own connection. On a shared one, gloo's ready-to-receive
    notification queues behind the data of the other direction, and the two directions delay each other.
    """

    def __init__(
        self, context: CommContext, members: Mapping[int, Member], interface: str | None = None
    ) -> None:
        super().__init__(context.rank, members)
        self._group_ranks = {key: index for index, key in enumerate(sorted(members))}
        arguments = (self._group_ranks[context.rank], len(members), context.timeout)
        with _bind_to_interface(interface):
            self._to_higher = create_gloo_group(dist.PrefixStore("to-higher", context.store), *arguments)
            self._to_lower = create_gloo_group(dist.PrefixStore("to-lower", context.store), *arguments)

    def check_peer(self, peer: int) -> None:
        # Gloo never wakes a wait whose peer died in mid-message, but it rejects any new receive.
        for group in (self._to_higher, self._to_lower):
            self._post_unmatched_receive(group, peer)

    def abort(self) -> None:
        # Gloo's abort() does nothing. A wait that times out closes all of the group's sockets.
        for group, peer in product((self._to_higher, self._to_lower), self.members.keys() - {self.rank}):
            with suppress(RuntimeError):
                self._post_unmatched_receive(group, peer).wait(timedelta(milliseconds=1))

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        group = self._to_higher if self.rank < peer else self._to_lower
        return group.send([tensor], self._group_ranks[peer], tag)

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Any:
        group = self._to_higher if peer < self.rank else self._to_lower
        return group.recv([tensor], self._group_ranks[peer], tag)

    def _post_unmatched_receive(self, group: Any, peer: int) -> Any:
        return group.recv([torch.empty(1, device="cpu")], self._group_ranks[peer], UNUSED_TAG)


def create_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a gloo process group whose threads do not preempt others when they wake.

    Gloo's socket thread spins while a sender holds a connection's lock. If it preempted that sender, it
    would spin for a whole time slice.
    """
    with _use_batch_scheduling():
        return dist.ProcessGroupGloo(store, rank, size, timeout)


@contextmanager
def _use_batch_scheduling() -> Iterator[None]:
    """Set SCHED_BATCH in this context.

    Threads that start in it inherit the policy, at an unchanged CPU share.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # Sandboxes such as gVisor have no such policy.
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def _bind_to_interface(interface: str | None) -> Iterator[None]:
    """Set GLOO_SOCKET_IFNAME to `interface` in this context.

    Gloo reads it each time that it creates a group.
    """
    if interface is None:
        yield
        return
    previous = os.environ.get("GLOO_SOCKET_IFNAME")
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        if previous is None:
            del os.environ["GLOO_SOCKET_IFNAME"]
        else:
            os.environ["GLOO_SOCKET_IFNAME"] = previous
