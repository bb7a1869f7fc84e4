"""The chunks of a recurring collective, which persist from step to step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from rackline.codecs import Layout
from rackline.sync.bucket import Bucket
from rackline.sync.chunk import Chunk
from rackline.sync.executor import Exchange
from rackline.sync.residuals import DeferredResiduals, add_residuals
from rackline.sync.strategy import ChunkExchange


class ChunkedCollective(ABC):
    """Creates each chunk's exchange once, and starts them all for a step's tensors."""

    def __init__(
        self,
        chunks: list[Chunk],
        create_exchange: Callable[[Chunk], ChunkExchange],
        deferred: DeferredResiduals,
    ) -> None:
        """Create the chunks. Their residuals are removed from `deferred`, and added in the first step."""
        self.chunks = chunks
        self._create_exchange = create_exchange
        self._exchanges = [create_exchange(chunk) for chunk in chunks]
        self._inherited_residuals = deferred.pop_overlaps([chunk.layout for chunk in chunks])

    @property
    def has_residuals(self) -> bool:
        """Whether any chunk keeps a residual."""
        return any(
            feedback.compressor.needs_error_feedback or feedback.residual is not None
            for chunk in self.chunks
            if chunk.keeps_residuals
            for feedback in chunk.list_feedbacks()
        )

    def set_precisions(self, precisions: Mapping[int, int]) -> None:
        """Apply `precisions`, by parameter key. No exchange may be running."""
        for index, chunk in enumerate(self.chunks):
            if chunk.set_precisions(precisions):
                self._exchanges[index] = self._create_exchange(chunk)

    def start_exchanges(
        self, source: Tensor, destination: Tensor, weight: float, wait_for_source: Callable[[], None] | None
    ) -> list[Exchange]:
        """Return the exchanges that read `weight * source` and write `destination`."""
        inherited, self._inherited_residuals = self._inherited_residuals, [[] for _ in self.chunks]

        def run_chunk(index: int, exchange: ChunkExchange) -> Exchange:
            if wait_for_source:
                wait_for_source()
            values = self._read_chunk(index, source)
            # Weighting first keeps half-precision sums from overflowing.
            if weight != 1:
                values.mul_(weight)
            add_residuals(self.chunks[index].layout, inherited[index], values)
            yield from exchange(values)
            # The mode is per thread, and `destination` may have been allocated in inference mode.
            with torch.inference_mode():
                self._write_chunk(index, values, destination)

        return [run_chunk(index, exchange) for index, exchange in enumerate(self._exchanges)]

    @abstractmethod
    def _read_chunk(self, index: int, source: Tensor) -> Tensor: ...

    @abstractmethod
    def _write_chunk(self, index: int, values: Tensor, destination: Tensor) -> None: ...


class BucketCollective(ChunkedCollective):
    """The all-reduce of one bucket, in place. Chunks are consecutive ranges."""

    def __init__(
        self,
        bucket: Bucket,
        precisions: Mapping[int, int],
        boundaries: Sequence[int],
        create_exchange: Callable[[Chunk], ChunkExchange],
        deferred: DeferredResiduals,
    ) -> None:
        self.parameters, self.dtype = bucket.parameters, bucket.values.dtype
        self.layout = Layout.from_parameters(bucket.parameters).with_precisions(precisions)
        self._ranges = list(pairwise((0, *boundaries, self.layout.numel)))
        device = bucket.values.device
        chunks = [
            Chunk(self.layout.slice(*bounds), self.dtype, device, index=index, bucket_index=bucket.index)
            for index, bounds in enumerate(self._ranges)
        ]
        super().__init__(chunks, create_exchange, deferred)

    def set_precisions(self, precisions: Mapping[int, int]) -> None:
        self.layout = self.layout.with_precisions(precisions)
        super().set_precisions(precisions)

    def _read_chunk(self, index: int, source: Tensor) -> Tensor:
        return source[slice(*self._ranges[index])]

    def _write_chunk(self, index: int, values: Tensor, destination: Tensor) -> None:
        """Skip the copy, because `values` is a view of `destination`."""
