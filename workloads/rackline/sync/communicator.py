"""The collectives that every framework adapter uses."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from rackline.codecs import ErrorFeedback, Layout, reset_residuals_on_overflow
from rackline.plan import Plan, Route, Traffic
from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.plan.progress import sum_traffic
from rackline.plan.strategy_registry import get_strategy_spec
from rackline.sync.backend import Backend
from rackline.sync.bucket import Bucket
from rackline.sync.chunked_collective import BucketCollective, ChunkedCollective
from rackline.sync.context import CommContext
from rackline.sync.device import HostBuffers, SideStream
from rackline.sync.error_statistics import collect_error_statistics
from rackline.sync.executor import Executor, SyncError
from rackline.sync.gloo import GlooBackend
from rackline.sync.nccl import NcclBackend
from rackline.sync.residuals import DeferredResiduals, Residual, add_residuals, list_residuals
from rackline.sync.sharded_collective import (
    AllGatherCollective,
    ReduceScatterCollective,
    ShardedCollective,
    ShardedKind,
    Shards,
    create_sharded_collective,
    resolve_shards,
)
from rackline.sync.strategy import Strategy

MAX_IN_FLIGHT_SHARDED_CHUNKS = 8
_ALL_REDUCE_NAME = "all_reduce"


class Communicator:
    """Runs collectives among the ranks of `plan`, on its route.

    All ranks must call the collectives, `configure` and `set_precisions` in the same order. A collective
    returns a Future of its output at once, which raises SyncError if it fails. All ranks that receive a
    value receive the same bits, at any fidelity.
    """

    def __init__(self, plan: Plan, context: CommContext, backend: Backend | None = None) -> None:
        """Create a Communicator for the ranks of `plan`.

        `backend` replaces gloo and NCCL. For a subgroup, pass `plan.select_ranks(...)`.
        """
        self.plan, self.context = plan, context
        self.precisions: dict[int, int] = {}
        """The precision of the `adaptive` codec, by parameter key."""
        self._host_backend = backend or GlooBackend(plan, context)
        self._device_backend = NcclBackend(plan, context) if context.device_group else self._host_backend
        self._side_stream, self._host_buffers = SideStream(context.device), HostBuffers()
        self._strategy: Strategy | None = None
        self._sharded_executor: Executor | None = None
        self._buckets: dict[int, BucketCollective] = {}
        self._sharded: dict[str, ShardedCollective] = {}
        self._deferred: defaultdict[str, DeferredResiduals] = defaultdict(DeferredResiduals)
        self._has_residuals = False
        self._checksums: list[Tensor] = []
        """The sums of this step's results, which detect an overflow."""
        self._is_in_step = self._has_last_bucket = False
        self._forward_passes: deque[Sequence[int]] = deque()
        self._closed_strategy_traffic: list[Traffic] = []

    def connect(self) -> Strategy:
        """Return the all-reduce strategy of the current route. The first call waits for the peers."""
        if self._strategy is None:
            spec = get_strategy_spec(self.plan.route)
            backend = self._device_backend if spec.runs_on_device else self._host_backend
            self._strategy = resolve_name(spec.implementation)(self.plan, backend)
        return self._strategy

    def all_reduce(self, bucket: Bucket, weight: float | None = None) -> Future[Tensor]:
        """Replace `bucket.values` by the sum over ranks of `weight * bucket.values`; by default, the mean."""
        if self._has_last_bucket:
            self.end_step()
        strategy, output = self.connect(), bucket.values
        if not self._is_in_step:
            while self._forward_passes:
                strategy.on_forward(self._forward_passes.popleft())
            strategy.begin_step()
        self._is_in_step, self._has_last_bucket = True, bucket.is_last

        self._side_stream.wait_current_stream(output)
        with self._side_stream.activate():
            values, wait_for_values = self._stage_input(strategy.backend, bucket.index, output)
            bucket = replace(bucket, values=values)
            collective = self._get_bucket_collective(bucket)
            weight = strategy.begin_bucket(bucket, collective.layout, self._get_weight(weight))
            on_done, future = self._create_future(
                values, output, functools.partial(strategy.end_bucket, bucket)
            )
            strategy.executor.submit(
                collective.start_exchanges(values, values, weight, wait_for_values), on_done
            )
        return future

    def reduce_scatter(
        self,
        output: Tensor,
        input: Tensor,
        *,
        shards: Shards | None = None,
        weight: float | None = None,
        key: str = "",
        compress: bool = True,
    ) -> Future[Tensor]:
        """Write to `output` this rank's shard of the sum over ranks of `weight * input`, or of the mean.

        `input` is the flat concatenation of `shards`, which are equal by default. `key` names a recurring
        collective, which has its own residuals. Raises ValueError if a size does not match `shards`.
        """
        return self._run_sharded_collective(
            ReduceScatterCollective, input, output, shards, self._get_weight(weight), key, compress
        )

    def all_gather(
        self,
        output: Tensor,
        input: Tensor,
        *,
        shards: Shards | None = None,
        key: str = "",
        compress: bool = False,
    ) -> Future[Tensor]:
        """Write to `output` the concatenation of every rank's `input`. See `reduce_scatter`.

        With `compress`, each shard is compressed once, and its owner also receives the decompressed values.
        No residual is kept: send the difference from the last result, which includes that result's error.
        """
        return self._run_sharded_collective(AllGatherCollective, input, output, shards, 1, key, compress)

    def on_forward(self, input_dimensions: Sequence[int]) -> None:
        """Record a forward pass and its inputs' concatenated shapes, for the strategy. It does not block."""
        self._forward_passes.append(input_dimensions)

    def end_step(self) -> None:
        """Reset all residuals if a result of this step overflowed. The step's futures must be complete.

        A bucket that follows one with `is_last` ends the step too.
        """
        checksums, self._checksums = self._checksums, []
        self._is_in_step = self._has_last_bucket = False
        with self._side_stream.activate():
            reset_residuals_on_overflow(self.list_feedbacks(), checksums)

    def configure(self, route: Route) -> None:
        """End the step and switch to `route`. The residuals are added to the next values."""
        self.end_step()
        for name, collective in self._list_collectives():
            self._deferred[name].extend(list_residuals(collective.chunks))
        self._close_strategy()
        self.plan = self.plan.with_route(route)

    def flush_residuals(self, bucket: Bucket) -> None:
        """Add to the weighted `bucket.values` the residuals of earlier routes, and release those.

        It is for a bucket that the caller reduces itself.
        """
        if deferred := self._deferred[_ALL_REDUCE_NAME]:
            layout = Layout.from_parameters(bucket.parameters)
            self._side_stream.wait_current_stream(bucket.values)
            with self._side_stream.activate():
                add_residuals(layout, deferred.pop_overlaps([layout])[0], bucket.values)
            self.wait_for_device()

    def set_precisions(self, precisions: Mapping[int, int]) -> None:
        """Change the precision of the `adaptive` codec, by parameter key. Call it between steps."""
        self.precisions.update(precisions)
        with self._side_stream.activate():
            for _, collective in self._list_collectives():
                collective.set_precisions(precisions)

    def wait_for_device(self) -> None:
        """Order the caller's CUDA stream after this Communicator's kernels, so that it may read its state."""
        self._side_stream.block_current_stream()

    def list_feedbacks(self, codec: str | None = None) -> list[ErrorFeedback]:
        """Return the ErrorFeedbacks of the shards in `codec`, or all of them if it is None."""
        chunks = (chunk for _, collective in self._list_collectives() for chunk in collective.chunks)
        return [feedback for chunk in chunks for feedback in chunk.list_feedbacks(codec)]

    def collect_error_statistics(self, keys: Sequence[int]) -> Tensor:
        """Return the squared error and squared norm of the route's lowest-ratio codec, for each of `keys`.

        They include the roundings that helper processes made for this rank. A new measurement starts.
        """
        remote_statistics = self._strategy.collect_error_statistics() if self._strategy else ()
        self.wait_for_device()
        feedbacks = self.list_feedbacks(get_lowest_ratio_codec(self.plan.route.codecs))
        return collect_error_statistics(keys, feedbacks, remote_statistics, self.context.device)

    def state_dict(self) -> dict[str, Any]:
        """End the step and return this rank's precisions and views of its residuals. Any route loads it."""
        self.end_step()
        self.wait_for_device()
        residuals = defaultdict(list, {name: list(deferred) for name, deferred in self._deferred.items()})
        for name, collective in self._list_collectives():
            residuals[name] += list_residuals(collective.chunks)
        return {
            "precisions": dict(self.precisions),
            "residuals": {name: list(map(tuple, entries)) for name, entries in residuals.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the precisions and residuals by those of `state_dict`. Call it between steps."""
        self.precisions = dict(state_dict["precisions"])
        self._buckets, self._sharded = {}, {}
        self._deferred.clear()
        for name, entries in state_dict["residuals"].items():
            self._deferred[name].extend(
                Residual(key, offset, values.to("cpu", copy=True)) for key, offset, values in entries
            )

    def get_traffic(self) -> tuple[Traffic, ...]:
        """Return the bytes that this rank has sent over each level's links, on all routes so far."""
        transports = {*self._host_backend.transports, *self._device_backend.transports}
        counted = [
            Traffic(level.name, *transport.count_bytes(index))
            for index, level in enumerate(self.plan.levels)
            for transport in transports
        ]
        strategy = self._strategy
        return sum_traffic(
            [*counted, *self._closed_strategy_traffic, *(strategy.get_traffic() if strategy else ())]
        )

    def abort(self) -> None:
        """Close the connections, so that running and later collectives fail on every rank."""
        for transport in self._host_backend.transports:
            transport.abort()
        self.close()

    def close(self) -> None:
        """Release the threads and residuals. It does not wait for the peers, and may be called again."""
        self._close_strategy()
        self._deferred.clear()
        if self._sharded_executor:
            self._sharded_executor.close()

    def _close_strategy(self) -> None:
        strategy, self._strategy = self._strategy, None
        self._buckets, self._sharded, self._has_residuals = {}, {}, False
        self._host_buffers.clear()
        if strategy:
            strategy.close()
            self._closed_strategy_traffic += strategy.get_traffic()

    def _get_weight(self, weight: float | None) -> float:
        return 1 / self.plan.world_size if weight is None else weight

    def _list_collectives(self) -> Iterator[tuple[str, ChunkedCollective]]:
        yield from ((_ALL_REDUCE_NAME, collective) for collective in self._buckets.values())
        yield from self._sharded.items()

    def _stage_input(
        self, backend: Backend, key: int | str, tensor: Tensor
    ) -> tuple[Tensor, Callable[[], None] | None]:
        if tensor.is_cuda and backend.device.type == "cpu":
            return self._host_buffers.copy_to_host(key, tensor)
        return tensor, None

    def _create_future(
        self, result: Tensor, output: Tensor, on_result: Callable[[], None] | None = None
    ) -> tuple[Callable[[SyncError | None], None], Future[Tensor]]:
        """Return an executor's callback, and the Future that it completes. `result` may be a host copy."""
        future: Future[Tensor] = Future(devices=[output.device] if output.is_cuda else None)

        def complete_future(error: SyncError | None) -> None:
            with self._side_stream.activate():
                try:
                    if error:
                        raise error
                    if self._has_residuals and result.is_floating_point():
                        self._checksums.append(result.sum(dtype=torch.float32))
                    if result is not output:
                        output.copy_(result, non_blocking=True)
                    if on_result:
                        on_result()
                except Exception as failure:
                    future.set_exception(failure)  # type: ignore[arg-type]
                else:
                    future.set_result(output)

        # DDP mistakes an exception that was set on a Future for its result, but not one raised in `then`.
        return complete_future, future.then(lambda done: done.wait())

    def _get_bucket_collective(self, bucket: Bucket) -> BucketCollective:
        collective = self._buckets.get(bucket.index)
        if collective and (collective.parameters, collective.dtype) == (
            bucket.parameters,
            bucket.values.dtype,
        ):
            return collective
        self._evict_overlapping_buckets(bucket)
        collective = self._buckets[bucket.index] = BucketCollective(
            bucket,
            self.precisions,
            self.connect().get_chunk_boundaries(bucket),
            self.connect().create_exchange,
            self._deferred[_ALL_REDUCE_NAME],
        )
        self._has_residuals |= collective.has_residuals
        return collective

    def _evict_overlapping_buckets(self, bucket: Bucket) -> None:
        """Remove the collectives that overlap `bucket` after DDP has regrouped its parameters.

        The residuals are keyed by parameter, so they are preserved.
        """
        parameters = set(bucket.parameters)
        for index, collective in list(self._buckets.items()):
            if index == bucket.index or not parameters.isdisjoint(collective.parameters):
                self._deferred[_ALL_REDUCE_NAME].extend(list_residuals(self._buckets.pop(index).chunks))

    def _run_sharded_collective(
        self,
        kind: ShardedKind,
        input: Tensor,
        output: Tensor,
        shards: Shards | None,
        weight: float,
        key: str,
        compress: bool,
    ) -> Future[Tensor]:
        full, local_shard = (input, output) if kind is ReduceScatterCollective else (output, input)
        layouts = resolve_shards(shards, full, local_shard, self.context.rank, self.plan.world_size)
        name, backend = f"{kind.__name__}/{compress}/{key}", self._device_backend
        if self._sharded_executor is None:
            self._sharded_executor = backend.create_executor(MAX_IN_FLIGHT_SHARDED_CHUNKS)

        self._side_stream.wait_current_stream(input, output)
        with self._side_stream.activate():
            source, wait_for_source = self._stage_input(backend, f"{name}/input", input)
            result = output if source is input else self._host_buffers.get_buffer(f"{name}/output", output)
            collective = self._sharded.get(name)
            if not collective or (collective.shards, collective.dtype) != (layouts, input.dtype):
                collective = self._sharded[name] = create_sharded_collective(
                    kind,
                    self.plan,
                    backend,
                    layouts,
                    source,
                    compress=compress,
                    precisions=self.precisions,
                    deferred=self._deferred[name],
                )
                self._has_residuals |= collective.has_residuals
            on_done, future = self._create_future(result, output)
            exchanges = collective.start_exchanges(source, result, weight, wait_for_source)
            self._sharded_executor.submit(exchanges, on_done)
        return future
