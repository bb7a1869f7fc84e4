"""The decentralized all-reduce.

The ranks share a few timings in every step. When exchanges slow down, they measure the links and rebuild
their trees; when a rank is slow, a `BalancedSampler` gives it less of the batch. All decide from the same
numbers, so they switch at the same step without a coordinator.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

from rackline.codecs import Layout
from rackline.plan import Plan
from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.chunk import Chunk
from rackline.sync.decentralized import trees
from rackline.sync.decentralized.batch_sizes import InputRecorder, SamplerRegistry, find_sample_counts
from rackline.sync.decentralized.link_measurement import MeasurementTrigger, all_gather_row, measure_links
from rackline.sync.decentralized.partitioner import BatchPartitioner
from rackline.sync.executor import Exchange
from rackline.sync.scheduled_exchange import ScheduledExchange
from rackline.sync.strategy import ChunkExchange, Strategy

MIN_REBUILD_SPEEDUP = 1.15
"""The estimated speedup that new trees need. A smaller one may be measurement noise."""
NUMEL_PER_TREE = 2**16
"""The values per tree in each chunk. A deep tree's pipeline needs more chunks than a hierarchy's."""
TIMINGS_TAG, INPUTS_TAG = 2**28, 2**28 + 1


class _RankTimings(NamedTuple):
    exchange_seconds: float
    """The previous step's exchange time, from its last bucket. For the slowest rank it is pure network
    time."""
    measurement_seconds: float
    compute_seconds: float
    sample_count: float
    """Zero unless this step trains on a batch that the rank has just drawn from its sampler."""
    first_undrawn_batch: float


class DecentralizedStrategy(Strategy):
    """Sums an equal shard of each chunk along each of several trees."""

    max_in_flight_chunks = 12

    def __init__(self, plan: Plan, backend: Backend) -> None:
        super().__init__(plan, backend)
        self._transport = backend.connect()
        self.set_trees(trees.build_stars(plan.world_size))
        self.chunk_numel = NUMEL_PER_TREE * len(self._trees)
        self._trigger = MeasurementTrigger()
        self._last_bucket_index: int | None = None
        self._compute_start_time = self._submit_time = time.perf_counter()
        self._exchange_seconds = self._measurement_seconds = 0.0
        self._samplers = self.context.process_state.get_instance(SamplerRegistry)
        self._inputs = InputRecorder(self._samplers, self.context.rank)
        self._pass_count = 0
        self._unsent_inputs: Sequence[int] | None = None
        self._sample_counts: Sequence[int] | None = None
        """Each rank's samples in this step, if its inputs came from a `BalancedSampler`."""
        self._partitioner: BatchPartitioner | None = None
        """The partitioner that this step may rebalance."""

    def set_trees(self, forest: list[trees.Tree]) -> None:
        """Use `forest` from the next step. All ranks must call it between the same two steps."""
        self._trees = forest
        codec = get_lowest_ratio_codec(self.plan.route.codecs)
        self._schedule = trees.build_schedule(forest, self.context.rank, codec)

    def on_forward(self, input_dimensions: Sequence[int]) -> None:
        self._inputs.record_pass(input_dimensions)

    def begin_step(self) -> None:
        self._last_bucket_index = None
        self._pass_count = self._inputs.pass_count
        self._unsent_inputs = self._inputs.pop_row()
        self._partitioner = self._samplers.acquire_partitioner(self, self.plan.world_size)
        if self.plan.world_size > 2 and self._trigger.is_due():
            self._rebuild_trees()

    def begin_bucket(self, bucket: Bucket, layout: Layout, weight: float) -> float:
        if bucket.is_last:
            if self._partitioner:
                self._partitioner.can_draw.clear()
                if self.context.device.type == "cuda":
                    # The host runs ahead, so its clock would time the kernel launches and not the GPU.
                    torch.cuda.current_stream(self.context.device).synchronize()
            self._last_bucket_index, self._submit_time = bucket.index, time.perf_counter()
        return weight

    def create_exchange(self, chunk: Chunk) -> ChunkExchange:
        schedule = self._schedule
        tree_exchange = ScheduledExchange(chunk, schedule, [self._transport])

        def run_exchange(values: Tensor) -> Exchange:
            nonlocal schedule, tree_exchange
            if schedule is not self._schedule:
                schedule = self._schedule
                tree_exchange = ScheduledExchange(chunk, schedule, [self._transport])
            yield from self._weight_by_sample_count(values)
            if (chunk.bucket_index, chunk.index) != (self._last_bucket_index, 0):
                yield from tree_exchange(values)
                return
            table, works = all_gather_row(self._transport, self._get_timings(), TIMINGS_TAG)
            yield from tree_exchange(values)
            yield works
            self._apply_timings([_RankTimings(*row) for row in table.tolist()])

        return run_exchange

    def end_bucket(self, bucket: Bucket) -> None:
        if bucket.is_last:
            self._compute_start_time = time.perf_counter()
            self._exchange_seconds = self._compute_start_time - self._submit_time
            if self._partitioner:
                self._partitioner.can_draw.set()

    def _weight_by_sample_count(self, values: Tensor) -> Exchange:
        """Scale `values` by this rank's share of the samples.

        A step's first chunk all-gathers the input shapes. All chunks yield once, to use the same threads.
        """
        row, self._unsent_inputs = self._unsent_inputs, None
        if row is None:
            yield []
        else:
            table, works = all_gather_row(self._transport, row, INPUTS_TAG)
            yield works
            self._sample_counts = find_sample_counts(table.long().tolist(), self._samplers.drawn_sizes)
        counts = self._sample_counts
        if counts and len(set(counts)) > 1:
            values.mul_(counts[self.context.rank] * len(counts) / sum(counts))

    def _get_timings(self) -> _RankTimings:
        sample_count = first_undrawn_batch = 0
        if self._partitioner and self._sample_counts:
            sample_count = self._sample_counts[self.context.rank]
            # A step has one weight for each rank, so new sizes must not start within an accumulation.
            request_count = self._partitioner.request_count
            first_undrawn_batch = request_count + -request_count % self._pass_count
        return _RankTimings(
            self._exchange_seconds,
            self._measurement_seconds,
            self._submit_time - self._compute_start_time,
            sample_count,
            first_undrawn_batch,
        )

    def _apply_timings(self, timings: list[_RankTimings]) -> None:
        exchange_seconds = min(row.exchange_seconds for row in timings)
        step_seconds = exchange_seconds + max(row.compute_seconds for row in timings)
        self._trigger.record_step(
            exchange_seconds, step_seconds, min(row.measurement_seconds for row in timings)
        )
        if self._partitioner and all(row.sample_count for row in timings):
            speeds = [row.sample_count / row.compute_seconds for row in timings]
            self._partitioner.rebalance_sizes(speeds, int(max(row.first_undrawn_batch for row in timings)))

    def _rebuild_trees(self) -> None:
        start_time = time.perf_counter()
        links = measure_links(self._transport, self.plan.gradient_bytes or 0, self._run_blocking_exchange)
        forest = trees.build_trees(links)
        if (
            trees.estimate_seconds(self._trees, links)
            > trees.estimate_seconds(forest, links) * MIN_REBUILD_SPEEDUP
        ):
            self.set_trees(forest)
        self._trigger.reset()
        self._measurement_seconds = time.perf_counter() - start_time
        self._compute_start_time += self._measurement_seconds
        self._exchange_seconds = 0.0

    def _run_blocking_exchange(self, exchange: Exchange) -> None:
        """Run `exchange` on the executor, whose watchdog detects dead peers."""
        done: Future[Exception | None] = Future()
        self.executor.submit([exchange], done.set_result)
        if error := done.wait():
            raise error
