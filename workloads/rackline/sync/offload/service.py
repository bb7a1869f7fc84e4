"""The base classes of the services that run in server, aggregator and engine processes."""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from rackline.plan import Plan
from rackline.plan.model import Role
from rackline.sync.executor import Exchange, SyncError, ThreadedExecutor
from rackline.sync.offload.protocol import BucketHeader, BucketMetadata, Channel, Tag
from rackline.sync.offload.rendezvous import NO_TIMEOUT, get_role_rank, join_group
from rackline.sync.transport import Transport, Work

METADATA_CACHE_SIZE = 4096
POSTED_HEADER_COUNT = 32
"""The number of pre-posted header receives. Gloo sends only once a receive is posted, and that notification
would otherwise queue behind the gradients."""

ExitCallback = Callable[[BaseException | None], None]


class PeerLostError(SyncError):
    """Some of a role's peers have disconnected while others continue."""


class Service(ABC):
    """The service of one role process, identified by its `index` among the members with that role."""

    def __init__(self, plan: Plan, index: int, store: dist.Store, request_exit: ExitCallback) -> None:
        """Create the service. `request_exit` ends the process, and may be called from any thread."""
        self.plan, self.index, self.store, self.request_exit = plan, index, store, request_exit

    @abstractmethod
    def run(self) -> None:
        """Serve until the workers have disconnected."""


class BucketService(Service):
    """The peer of `RoleClientStrategy`: receives headers, and runs the exchanges of their buckets."""

    role: Role
    client_ranks: Sequence[int]
    """The workers and roles that send it headers."""
    max_in_flight_chunks: int
    parent_rank: int | None = None
    """The role to which it forwards the headers."""

    def __init__(self, plan: Plan, index: int, store: dist.Store, request_exit: ExitCallback) -> None:
        super().__init__(plan, index, store, request_exit)
        self._get_metadata = functools.lru_cache(METADATA_CACHE_SIZE)(self._read_metadata)
        self._posted_headers: deque[list[tuple[Work, Tensor]]] = deque()

    @abstractmethod
    def start_exchanges(
        self, header: BucketHeader, metadata: BucketMetadata, channel: Channel
    ) -> Sequence[Exchange]:
        """Return the exchanges that reduce one bucket."""

    def release_model(self, model_id: int) -> None:
        """Free the state of a model. It may be called again, or for an unknown `model_id`."""

    def run(self) -> None:
        rank = get_role_rank(self.plan, self.index)
        transport = join_group(self.plan, self.role, self.store, rank, NO_TIMEOUT)
        executor = ThreadedExecutor([transport], self.max_in_flight_chunks)
        while headers := self._receive_headers(transport):
            header = max(headers, key=lambda header: header.overflow_count)
            channel = Channel(transport, header.model_id)
            exchanges = self.start_exchanges(header, self._get_metadata(header.digest), channel)
            closed_model_ids = {header.closed_model_id for header in headers}
            executor.submit(exchanges, functools.partial(self._end_bucket, closed_model_ids))
            if self.parent_rank is not None:
                transport.send(header.to_tensor(), self.parent_rank, Tag.HEADER).wait()

    def _end_bucket(self, closed_model_ids: set[int], error: SyncError | None) -> None:
        if error:
            self.request_exit(error)
            return
        for model_id in closed_model_ids:
            self.release_model(model_id)

    def _receive_headers(self, transport: Transport) -> list[BucketHeader]:
        """Return every client's next header, or an empty list if all have disconnected.

        A disconnection is an error only once another client continues: the first may have finished normally.
        """
        while len(self._posted_headers) < POSTED_HEADER_COUNT:
            self._posted_headers.append(self._post_header_receives(transport))
        headers = {}
        for work, buffer in self._posted_headers.popleft():
            with suppress(RuntimeError):
                work.wait()
                headers[work.peer] = BucketHeader(*buffer.tolist())
        if headers and (lost_ranks := set(self.client_ranks) - headers.keys()):
            raise PeerLostError(
                f"its peer on node {transport.members[min(lost_ranks)].node} has disconnected"
            )
        if len({(header.model_id, header.digest) for header in headers.values()}) > 1:
            raise SyncError("the ranks differ in their models, or in the order in which they train them")
        return list(headers.values())

    def _post_header_receives(self, transport: Transport) -> list[tuple[Work, Tensor]]:
        posted = []
        for rank in self.client_ranks:
            buffer = torch.empty(len(BucketHeader._fields), dtype=torch.int64)
            with suppress(RuntimeError):
                posted.append((transport.receive(buffer, rank, Tag.HEADER), buffer))
        return posted

    def _read_metadata(self, digest: int) -> BucketMetadata:
        return BucketMetadata.from_json(self.store.get(f"metadata/{digest}"))
