"""The worker's side of the routes through servers and aggregators."""

import hashlib
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor

from rackline.codecs import Compressor, Layout
from rackline.plan import Plan
from rackline.plan.model import Role
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.chunk import Chunk
from rackline.sync.executor import Exchange, SyncError
from rackline.sync.offload.protocol import NO_MODEL, BucketHeader, BucketMetadata, Channel, Tag
from rackline.sync.offload.rendezvous import RendezvousRegistry, get_role_rank, join_group
from rackline.sync.offload.reply import get_reply_bytes, split_reply
from rackline.sync.offload.summation import Summation
from rackline.sync.strategy import ChunkExchange, Strategy
from rackline.sync.transport import Work


class RoleClientStrategy(Strategy):
    """Sends each bucket's header to the roles at `role_indexes`, then exchanges its chunks with them.

    Headers are sent from the caller's thread. The buckets of all models of a process are therefore announced
    in DDP's order, which is the same on every rank, and a role can serve them from one queue.
    """

    def __init__(self, plan: Plan, backend: Backend, role: Role, role_indexes: Sequence[int]) -> None:
        super().__init__(plan, backend)
        context = self.context
        self._rendezvous = context.process_state.get_instance(RendezvousRegistry).connect(
            plan,
            role,
            context,
            role_indexes,
            lambda store: join_group(plan, role, store, context.rank, context.timeout),
        )
        self._role, self._model_id = role, next(self._rendezvous.model_ids)
        self.role_ranks = [get_role_rank(plan, index) for index in role_indexes]
        self.channel = Channel(self._rendezvous.connection, self._model_id)
        backend.transports.append(self.channel)
        self.overflow_count = self._overflow_count_before_step = 0
        self._digests: dict[tuple[int, bool], tuple[Layout, int]] = {}
        """Each bucket's layout and metadata digest, keyed by bucket index and `is_last`."""
        self._header_sends: deque[list[Work]] = deque()
        self._role_statistics: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        """The squared error and squared norm of the roles' compression, by parameter key."""

    @abstractmethod
    def create_role_exchange(self, chunk: Chunk) -> ChunkExchange:
        """Return the exchange of `chunk` with the roles: `Strategy.create_exchange` without the header."""

    def get_chunk_boundaries(self, bucket: Bucket) -> Sequence[int]:
        return range(self.chunk_numel, bucket.values.numel(), self.chunk_numel)

    def begin_step(self) -> None:
        self._overflow_count_before_step = self.overflow_count

    def begin_bucket(self, bucket: Bucket, layout: Layout, weight: float) -> float:
        closed_model_ids, transport = self._rendezvous.closed_model_ids, self._rendezvous.connection
        try:
            header = BucketHeader(
                self._model_id,
                self._publish_metadata(bucket, layout),
                self._overflow_count_before_step,
                closed_model_ids.popleft() if closed_model_ids else NO_MODEL,
            ).to_tensor()
            self._header_sends.append([transport.send(header, rank, Tag.HEADER) for rank in self.role_ranks])
        except RuntimeError as error:
            self.channel.abort()
            raise SyncError(f"The gradient exchange has lost its {self._role}: {error}") from error
        return weight

    def create_exchange(self, chunk: Chunk) -> ChunkExchange:
        role_exchange = self.create_role_exchange(chunk)

        def run_exchange(values: Tensor) -> Exchange:
            header_sends = self._header_sends.popleft() if chunk.index == 0 else []
            rounds = role_exchange(values)
            yield [*header_sends, *next(rounds)]
            yield from rounds

        return run_exchange

    def reduce_shard(
        self,
        role_rank: int,
        summation: Summation,
        compressor: Compressor,
        values: Tensor,
        upload: Tensor | None = None,
    ) -> Exchange:
        """Push `values` to a role by `summation`, and replace them by its reply in `compressor`'s format.

        If `upload` is given, it is pushed instead of `values`.
        """
        reply = torch.empty(get_reply_bytes(compressor), dtype=torch.uint8, device="cpu")
        pull = self.channel.receive(reply, role_rank, Tag.PULL)
        yield from summation.push(
            self.channel, role_rank, values if upload is None else upload, values.nbytes
        )
        yield [pull]
        payload, statistics = split_reply(compressor, reply)
        compressor.decompress(payload, values)
        if self.context.rank == 0:  # Every rank gets the same statistics, and the ranks' are summed.
            for block, (error, norm) in zip(compressor.layout.blocks, statistics.tolist(), strict=True):
                self._role_statistics[block.key][0] += error
                self._role_statistics[block.key][1] += norm

    def collect_error_statistics(self) -> list[tuple[int, Sequence[float]]]:
        return [(key, self._role_statistics.pop(key)) for key in list(self._role_statistics)]

    def close(self) -> None:
        super().close()
        if self._digests:
            self._digests.clear()
            self._rendezvous.closed_model_ids.append(self._model_id)

    def _publish_metadata(self, bucket: Bucket, layout: Layout) -> int:
        """Return the digest of the bucket's metadata, which is written to the store if it is new."""
        key = (bucket.index, bucket.is_last)
        if key not in self._digests or self._digests[key][0] is not layout:
            metadata = BucketMetadata.from_bucket(
                bucket, layout, self.plan.route, self.context, self.chunk_numel
            ).to_json()
            digest = int(hashlib.blake2b(metadata.encode(), digest_size=7).hexdigest(), 16)
            self._rendezvous.store.set(f"metadata/{digest}", metadata)
            self._digests[key] = (layout, digest)
        return self._digests[key][1]
