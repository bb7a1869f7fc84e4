"""The interface between the Communicator and a route's all-reduce algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

from torch import Tensor

from rackline.codecs import Layout
from rackline.plan import Plan, Traffic
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.chunk import Chunk, get_even_boundaries
from rackline.sync.executor import Exchange, Executor

ChunkExchange = Callable[[Tensor], Exchange]
"""Starts one step's exchange of a chunk's values."""


class Strategy(ABC):
    """Sums one chunk over the ranks. The Communicator supplies chunking, weighting and residual handling.

    A minimal strategy, for two ranks:

        class SwapStrategy(Strategy):
            def create_exchange(self, chunk):
                transport, peer = self.backend.connect(), 1 - self.context.rank
                shard = chunk.get_shard("none")

                def exchange(values):
                    payloads = shard.allocate_recv_buffer()
                    yield [transport.receive(payloads[0], peer), transport.send(shard.compress(values), peer)]
                    shard.decompress_reduce(payloads, values)

                return exchange
    """

    chunk_numel = 2**18
    """The approximate number of values in a chunk."""
    max_in_flight_chunks = 8
    rounds_per_thread = 1
    """The consecutive rounds that one thread runs. Increase it if an exchange has dozens of rounds."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend, self.context = plan, backend, backend.context

    @abstractmethod
    def create_exchange(self, chunk: Chunk) -> ChunkExchange:
        """Return the function that replaces the chunk's weighted values by their sum, identical on all ranks.

        It is called once for each layout of a chunk. The exchange posts messages and yields those that must
        be complete before it continues; it must yield each message eventually. Each round runs on its own
        thread, for one chunk after another, so a tag that only one round uses needs no chunk number.
        """

    def get_chunk_boundaries(self, bucket: Bucket) -> Sequence[int]:
        """Return the offsets at which `bucket` is split into chunks."""
        numel = bucket.values.numel()
        return get_even_boundaries(numel, round(numel / self.chunk_numel))

    def on_forward(self, input_dimensions: Sequence[int]) -> None:  # noqa: B027
        """Observe the concatenated input shapes of one forward pass.

        Called for each pass, before `begin_step`.
        """

    def begin_step(self) -> None:  # noqa: B027
        """Prepare for a step. Called before its first bucket, on the caller's thread."""

    def begin_bucket(self, bucket: Bucket, layout: Layout, weight: float) -> float:
        """Return the weight to apply to a bucket. Called before it is submitted, on the caller's thread."""
        return weight

    def end_bucket(self, bucket: Bucket) -> None:  # noqa: B027
        """Finish a bucket. Called when its exchanges have ended, on the executor's thread."""

    def collect_error_statistics(self) -> Sequence[tuple[int, Sequence[float]]]:
        """Return the (key, (squared error, squared norm)) that helper processes measured since the last call.

        All ranks call it between the same two steps, and their results are summed.
        """
        return ()

    def get_traffic(self) -> Sequence[Traffic]:
        """Return the bytes sent for this rank that no transport of the backend has counted."""
        return ()

    def close(self) -> None:
        """Release the threads. It does not wait for the peers, and may be called again."""
        if "executor" in vars(self):
            self.executor.close()

    @cached_property
    def executor(self) -> Executor:
        """The executor of this strategy's exchanges."""
        return self.backend.create_executor(self.max_in_flight_chunks, self.rounds_per_thread)
