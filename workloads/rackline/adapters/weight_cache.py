"""Keeps a copy of a sharded model's weights in each domain, so that they cross a slow link once a step.

That copy is sharded over the domain's ranks. With k ranks in the smallest domain, the ranks are partitioned
into k cache groups. A rank caches the shards of its cache group, and a gather concatenates the groups within
the domain.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from rackline.adapters.sharded_parameter import ShardedParameter
from rackline.adapters.weight_bucket import WeightBucket, WeightChange
from rackline.plan import Plan, Route, Traffic
from rackline.plan.codec_registry import CODECS, get_lowest_ratio_codec
from rackline.sync import CommContext, Communicator

MAX_PREFETCHED_BUCKETS = 3
"""The number of bucket updates prefetched ahead of the forward pass. Each needs a buffer of its size."""
LOWEST_RATIO_WEIGHT_CODEC = "adaptive"


def select_weight_route(route: Route) -> Route:
    """Return the route for weight deltas, given the gradients' `route`. Sparse codecs suit only gradients."""
    codec = get_lowest_ratio_codec(route.codecs)
    if CODECS[codec].ratio < CODECS[LOWEST_RATIO_WEIGHT_CODEC].ratio:
        codec = LOWEST_RATIO_WEIGHT_CODEC
    return replace(route, codecs=(codec,) * len(route.codecs))


def list_domains(plan: Plan, level: int) -> list[list[int]]:
    """Return the ranks of each domain of `level`."""
    domains = defaultdict(list)
    for rank in range(plan.world_size):
        domains[plan.get_worker(rank).domains[level]].append(rank)
    return list(domains.values())


def list_cache_groups(plan: Plan, level: int) -> list[list[int]]:
    """Return the ranks of each cache group. Every group has a rank in every domain of `level`."""
    domains = list_domains(plan, level)
    group_count = min(map(len, domains))
    return [
        [rank for domain in domains for rank in domain[index::group_count]] for index in range(group_count)
    ]


class WeightCache:
    """The cached weights of one sharded model.

    All ranks of `group` must call `refresh`, `gather` and `wait_for_updates` in the same order.
    """

    def __init__(
        self,
        plan: Plan,
        level: int,
        group: dist.ProcessGroup,
        device: torch.device,
        units: Iterable[Sequence[ShardedParameter]],
    ) -> None:
        """Create the cache.

        `units` are the parameters that are updated together, in the order of the forward pass.
        """
        self.level, self._group = level, group
        rank, global_ranks = dist.get_rank(group), dist.get_process_group_ranks(group)

        def create_communicator(ranks: list[int]) -> Communicator:
            context = CommContext.from_process_group(group, device, [global_ranks[peer] for peer in ranks])
            return Communicator(plan.select_ranks(ranks), context)

        self._cache_groups = list_cache_groups(plan, level)
        cache_group = next(cache_group for cache_group in self._cache_groups if rank in cache_group)
        self._domain = next(domain for domain in list_domains(plan, level) if rank in domain)
        self._is_gather_source = self._domain.index(rank) < len(self._cache_groups)
        self._cache_communicator = create_communicator(cache_group)
        self._domain_communicator = create_communicator(self._domain)
        grouped_ranks = [peer for cache_group in self._cache_groups for peer in cache_group]
        self._own_rows = slice(start := grouped_ranks.index(cache_group[0]), start + len(cache_group))
        self._row_by_rank = None
        """Each rank's row in the concatenated cache groups. None if they are in rank order."""
        if grouped_ranks != sorted(grouped_ranks):
            self._row_by_rank = torch.tensor(grouped_ranks).argsort().to(device)
        self._buckets = [
            WeightBucket(parameters, cache_group, rank, device)
            for unit in units
            for parameters in _split_unit(unit)
        ]
        self._bucket_by_key = {key: bucket for bucket in self._buckets for key in bucket.copies_by_key}
        self._queued: deque[WeightBucket] = deque()
        self._in_flight: list[WeightBucket] = []
        self.configure(plan.route)

    def configure(self, route: Route) -> None:
        """Compress later deltas with the weight codec for `route`. No update may be in flight."""
        weight_route = select_weight_route(route)
        self._should_compress = set(weight_route.codecs) != {"none"}
        self._cache_communicator.configure(weight_route)

    def has_parameters(self, parameters: Iterable[ShardedParameter]) -> bool:
        """Return whether `gather` can serve all of `parameters`."""
        return all(
            parameter.key in self._bucket_by_key or not parameter.shard_numel for parameter in parameters
        )

    def list_buckets(self, keys: Iterable[int] | None = None) -> list[WeightBucket]:
        """Return the buckets of the parameters with `keys`, or all buckets."""
        if keys is None:
            return self._buckets
        return list(dict.fromkeys(self._bucket_by_key[key] for key in keys if key in self._bucket_by_key))

    def refresh(self, require_exact: bool, keys: Iterable[int] | None = None) -> None:
        """Agree on which buckets of `keys` have changed, and start their updates.

        With `require_exact` on any rank, later gathers return bit-exact shards.
        """
        self.wait_for_updates()
        buckets = self.list_buckets(keys)
        if not buckets:
            return
        flags = torch.stack([bucket.detect_change() for bucket in buckets])
        flags = torch.cat([flags, flags.new_full((1,), int(require_exact))])
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        *changes, is_exact_required = flags.tolist()
        for bucket, change in zip(buckets, changes, strict=True):
            bucket.change = WeightChange(max(bucket.change, change))
            if is_exact_required and (bucket.change or not bucket.is_exact):
                bucket.change = WeightChange.MODIFIED
        self._queued = deque(buckets)
        self._prefetch_updates()

    def gather(self, output: Tensor, parameters: Sequence[ShardedParameter]) -> Callable[[], None]:
        """Start to write all ranks' shards of `parameters` to `output`. Return the completion callback."""
        keys = [parameter.key for parameter in parameters if parameter.shard_numel]
        buckets = self.list_buckets(keys)
        for bucket in buckets:
            if bucket.change:
                self._start_update(bucket)
        for bucket in buckets:
            bucket.finish_update()
        self._in_flight = [bucket for bucket in self._in_flight if bucket not in buckets]
        # Parameters of several dtypes are gathered as bytes.
        copies = [self._bucket_by_key[key].copies_by_key[key].view(output.dtype) for key in keys]
        row_numel = sum(copy.shape[1] for copy in copies)
        output_rows = output.view(-1, row_numel)
        rows = output_rows if self._row_by_rank is None else torch.empty_like(output_rows)
        own_rows, future = rows[:0], None
        if self._is_gather_source:
            own_rows = torch.cat(copies, dim=1, out=rows[self._own_rows])
        if len(self._domain) > 1:
            shards = [len(cache_group) * row_numel for cache_group in self._cache_groups]
            shards += [0] * (len(self._domain) - len(shards))
            future = self._domain_communicator.all_gather(
                rows.view(-1), own_rows.view(-1), shards=shards, key=f"{output.dtype}/{row_numel}/{keys[0]}"
            )
        self._prefetch_updates()

        def finish_gather() -> None:
            if future:
                future.wait()
            if self._row_by_rank is not None:
                torch.index_select(rows, 0, self._row_by_rank, out=output_rows)

        return finish_gather

    def wait_for_updates(self) -> None:
        """Apply the updates that were prefetched and never gathered."""
        while self._in_flight:
            self._in_flight.pop(0).finish_update()

    def get_traffic(self) -> list[Traffic]:
        """Return the bytes that this rank has sent."""
        return [*self._cache_communicator.get_traffic(), *self._domain_communicator.get_traffic()]

    def close(self) -> None:
        """Close both Communicators."""
        self._cache_communicator.close()
        self._domain_communicator.close()

    def _start_update(self, bucket: WeightBucket) -> None:
        bucket.start_update(self._cache_communicator, self._should_compress)
        self._in_flight.append(bucket)

    def _prefetch_updates(self) -> None:
        while self._queued and len(self._in_flight) < MAX_PREFETCHED_BUCKETS:
            if (bucket := self._queued.popleft()).change == WeightChange.STEPPED:
                self._start_update(bucket)


def _split_unit(unit: Sequence[ShardedParameter]) -> Iterable[list[ShardedParameter]]:
    """Group the parameters of `unit` into buckets by dtype and trainability, so frozen ones are sent once."""
    buckets = defaultdict(list)
    for parameter in unit:
        if parameter.get_shard and parameter.shard_numel:
            buckets[parameter.dtype, parameter.is_trainable].append(parameter)
    return buckets.values()
