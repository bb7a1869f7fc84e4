"""A software model of an aggregating switch: it adds integers in a fixed pool of slots.

It keeps no values from one step to the next, so its memory does not depend on the model.
"""

from collections.abc import Generator, Sequence
from itertools import pairwise

import torch.distributed as dist
from torch import Tensor

from rackline.codecs import Compressor, ErrorFeedback, Layout
from rackline.plan import Plan
from rackline.sync.executor import Exchange
from rackline.sync.offload.protocol import BucketHeader, BucketMetadata, Channel, Tag
from rackline.sync.offload.reply import get_reply_bytes, split_reply, write_reply
from rackline.sync.offload.service import BucketService, ExitCallback
from rackline.sync.offload.slot_pool import SlotPool
from rackline.sync.offload.tree import AggregatorTree, create_compressors
from rackline.sync.transport import Work


class Aggregator(BucketService):
    """Sums its workers and its children. The root compresses the total once, and all forward those bytes."""

    role = "aggregator"
    max_in_flight_chunks = 64

    def __init__(self, plan: Plan, index: int, store: dist.Store, request_exit: ExitCallback) -> None:
        super().__init__(plan, index, store, request_exit)
        self._tree = AggregatorTree(plan)
        self._node = node = self._tree.nodes[index]
        self.client_ranks, self.parent_rank = [*node.child_ranks, *node.worker_ranks], node.parent_rank
        self._pool = SlotPool(node.pool_bytes)

    def start_exchanges(
        self, header: BucketHeader, metadata: BucketMetadata, channel: Channel
    ) -> Sequence[Exchange]:
        codec = self._tree.get_codec(metadata.route)
        boundaries = self._tree.get_chunk_boundaries(codec, metadata.layout)
        return [
            self._reduce_chunk(channel, codec, metadata.layout.slice(start, stop))
            for start, stop in pairwise((0, *boundaries, metadata.layout.numel))
        ]

    def _reduce_chunk(self, channel: Channel, codec: str, layout: Layout) -> Exchange:
        # Cached compressors would fragment the heap, which would then grow with the model.
        compressor, reply_compressor = create_compressors(codec, layout)
        result_bytes = max(get_reply_bytes(compressor), get_reply_bytes(reply_compressor))
        with self._pool.acquire_slot(result_bytes + self._get_upload_bytes(compressor)) as slot:
            result, buffer = slot.tensor_split([result_bytes])
            reply = result[: get_reply_bytes(reply_compressor)]
            # The parent replies only after it has received the partial sum, so its reply can overwrite that.
            pulls = [] if self.parent_rank is None else [channel.receive(reply, self.parent_rank, Tag.PULL)]
            total, child_statistics = yield from self._sum_client_uploads(channel, compressor, buffer)
            sum_compressor = reply_compressor if self.parent_rank is None else compressor
            compressed_sum = result[: get_reply_bytes(sum_compressor)]
            write_reply(ErrorFeedback(sum_compressor), total, compressed_sum)
            del total
            if codec != "topk":  # The uploads' error is not that of a selection.
                split_reply(compressor, compressed_sum)[1].add_(child_statistics)
            if self.parent_rank is not None:
                yield [channel.send(compressed_sum, self.parent_rank, Tag.PUSH), *pulls]
            yield channel.broadcast(reply, self.client_ranks, Tag.PULL)

    def _get_upload_bytes(self, compressor: Compressor) -> int:
        node = self._node
        worker_bytes = len(node.worker_ranks) * node.create_summation(compressor).payload_bytes
        return worker_bytes + len(node.child_ranks) * get_reply_bytes(compressor)

    def _sum_client_uploads(
        self, channel: Channel, compressor: Compressor, buffer: Tensor
    ) -> Generator[Sequence[Work], None, tuple[Tensor, Tensor]]:
        """Return the sum over this aggregator's subtree, and the error statistics of its descendants."""
        node, summation = self._node, self._node.create_summation(compressor)
        uploads, partial_sums = buffer.tensor_split([len(node.worker_ranks) * summation.payload_bytes])
        partial_sums = partial_sums.view(len(node.child_ranks), get_reply_bytes(compressor))
        child_receives = channel.gather(partial_sums, node.child_ranks, Tag.PUSH)
        uploads = uploads.view(len(node.worker_ranks), summation.payload_bytes)
        total = yield from summation.gather(channel, node.worker_ranks, uploads)
        yield child_receives
        payloads, statistics = split_reply(compressor, partial_sums)
        return compressor.decompress_reduce(payloads, total), statistics.sum(0)
