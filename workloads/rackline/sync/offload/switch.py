"""The worker's side of the switch: it streams integers to its rack's aggregator.

The top-k mode is based on SwitchTop-k. An aggregator keeps no residual, so the workers keep the part of the
sum that its reply omits.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rackline.codecs import Layout, create_compressor
from rackline.plan import Plan
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.chunk import Chunk
from rackline.sync.executor import Exchange
from rackline.sync.offload.client import RoleClientStrategy
from rackline.sync.offload.tree import LEVEL_UPLOAD_CODECS, AggregatorTree, create_compressors
from rackline.sync.strategy import ChunkExchange

MAX_IN_FLIGHT_QUANTIZED_CHUNKS = 64
"""The limit on quantized chunks in flight. It is high because scales queue behind earlier chunks' data."""
RESIDUAL_DECAY = 0.5
"""The decay factor of the top-k residual per step. An old gradient is stale, and its delay adds to that of
the optimizer's momentum."""
MAX_RESIDUAL_RATIO = 20
"""The ratio of residual norm to gradient norm above which a residual is discarded as an outlier's. With
`RESIDUAL_DECAY`, a steady gradient gives about 2."""


class SwitchStrategy(RoleClientStrategy):
    """Uploads quantization levels, or fixed point for a codec that has none."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        self._tree = tree = AggregatorTree(plan)
        rank = backend.context.rank
        index, self._node = next(
            (index, node) for index, node in enumerate(tree.nodes) if rank in node.worker_ranks
        )
        super().__init__(plan, backend, "aggregator", [index])
        (self._aggregator_rank,) = self.role_ranks
        self._codec = tree.get_codec(plan.route)
        if self._codec in LEVEL_UPLOAD_CODECS:
            self.max_in_flight_chunks = MAX_IN_FLIGHT_QUANTIZED_CHUNKS
        else:
            self.max_in_flight_chunks = tree.max_in_flight_fixed_point_chunks

    def get_chunk_boundaries(self, bucket: Bucket) -> Sequence[int]:
        return self._tree.get_chunk_boundaries(self._codec, Layout.from_parameters(bucket.parameters))

    def create_role_exchange(self, chunk: Chunk) -> ChunkExchange:
        if self._codec == "topk":
            return self._create_top_k_exchange(chunk)
        feedback = chunk.get_shard(self._codec).feedback
        compressor = feedback.compressor if feedback else create_compressor(self._codec, chunk.layout)
        summation = self._node.create_summation(compressor, feedback)
        return functools.partial(self.reduce_shard, self._aggregator_rank, summation, compressor)

    def _create_top_k_exchange(self, chunk: Chunk) -> ChunkExchange:
        upload_compressor, reply_compressor = create_compressors(self._codec, chunk.layout)
        summation, residual = self._node.create_summation(upload_compressor), chunk.get_residual()
        blocks = zip(chunk.layout.offsets, chunk.layout.blocks, strict=False)
        exact_residuals = [
            residual.narrow(0, offset, block.length) for offset, block in blocks if block.is_exact
        ]

        def run_exchange(gradients: Tensor) -> Exchange:
            _accumulate_residual(residual, gradients)
            yield from self.reduce_shard(
                self._aggregator_rank, summation, reply_compressor, gradients, residual
            )
            # Only the sum of the ranks' residuals matters, so each subtracts an equal part of the reply.
            residual.sub_(gradients, alpha=1 / self.plan.world_size)
            for exact_residual in exact_residuals:
                exact_residual.zero_()

        return run_exchange


def _accumulate_residual(residual: Tensor, gradients: Tensor) -> None:
    """Add `gradients` to the decayed `residual`."""
    gradient_norm = float(torch.linalg.vector_norm(gradients.float()))
    if 0 < MAX_RESIDUAL_RATIO * gradient_norm < float(torch.linalg.vector_norm(residual)):
        residual.zero_()
    torch.add(gradients, residual, alpha=RESIDUAL_DECAY, out=residual)
