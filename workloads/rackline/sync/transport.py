"""Point-to-point messages between ranks, with byte counters."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from rackline.plan import Member


class Work(NamedTuple):
    """A posted send or receive. Its tensor must not be accessed until `wait` has returned."""

    handle: Any
    transport: "Transport"
    peer: int

    def wait(self) -> None:
        """Block until the message is complete. Raises RuntimeError if the connection fails."""
        self.handle.wait()


class Transport(ABC):
    """Sends and receives messages between `members`, which it addresses by their keys.

    Between two ranks, messages with one tag are matched in the order in which they were posted.
    """

    def __init__(self, rank: int, members: Mapping[int, Member]) -> None:
        self.rank = rank
        self.members = members
        self._raw_bytes: Counter[int] = Counter()
        self._sent_bytes: Counter[int] = Counter()
        self._counter_lock = threading.Lock()

    def send(self, tensor: Tensor, peer: int, tag: int = 0, raw_bytes: int | None = None) -> Work:
        """Post a send of `tensor`. `raw_bytes` is its size without compression, if that differs."""
        with self._counter_lock:
            self._sent_bytes[peer] += tensor.nbytes
            self._raw_bytes[peer] += tensor.nbytes if raw_bytes is None else raw_bytes
        return Work(self._send(tensor, peer, tag), self, peer)

    def receive(self, tensor: Tensor, peer: int, tag: int = 0) -> Work:
        """Post a receive into `tensor`. Post it early: the peer does not transmit until it is posted."""
        return Work(self._receive(tensor, peer, tag), self, peer)

    def count_bytes(self, level: int) -> tuple[int, int]:
        """Return the raw and the sent bytes that have left this rank's domain at `level`."""
        own_domain = self.members[self.rank].domains[level]
        with self._counter_lock:
            peers = [peer for peer in self._sent_bytes if self.members[peer].domains[level] != own_domain]
            return sum(self._raw_bytes[peer] for peer in peers), sum(self._sent_bytes[peer] for peer in peers)

    def check_peer(self, peer: int) -> None:  # noqa: B027 - NCCL has its own watchdog
        """Raise RuntimeError if the connection to `peer` is closed."""

    def abort(self) -> None:  # noqa: B027
        """Close every connection, so that the peers fail immediately and not at their timeout."""

    @abstractmethod
    def _send(self, tensor: Tensor, peer: int, tag: int) -> Any: ...

    @abstractmethod
    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Any: ...
