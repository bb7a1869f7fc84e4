"""The Backend interface: it owns one Communicator's transports and creates matching executors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch

from rackline.plan import Member, Plan
from rackline.sync.context import CommContext
from rackline.sync.executor import Executor
from rackline.sync.transport import Transport


class Backend(ABC):
    """Creates and caches transports. They outlive strategies, so a route change opens no connection twice."""

    device = torch.device("cpu")
    """The device of the tensors that its transports send."""

    def __init__(self, plan: Plan, context: CommContext) -> None:
        self.context = context
        self.transports: list[Transport] = []
        """The transports whose bytes are counted as traffic, and which are aborted after an error."""
        self._plan = plan
        self._connections: dict[tuple[tuple[int, ...], str | None], Transport] = {}

    def connect(self, ranks: Iterable[int] | None = None, interface: str | None = None) -> Transport:
        """Return the transport among `ranks`, by default all. The first call blocks until all have called."""
        key = (tuple(range(self._plan.world_size) if ranks is None else ranks), interface)
        if key not in self._connections:
            members = {rank: self._plan.get_worker(rank) for rank in key[0]}
            self._connections[key] = self._create_transport(members, interface)
            self.transports.append(self._connections[key])
        return self._connections[key]

    @abstractmethod
    def create_executor(self, max_in_flight: int, rounds_per_thread: int = 1) -> Executor:
        """Return an executor that runs at most `max_in_flight` exchanges at once."""

    @abstractmethod
    def _create_transport(self, members: dict[int, Member], interface: str | None) -> Transport: ...
