"""Places a gang's workers where the cost model predicts the shortest synchronization time."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import islice

from rackline.plan.routes import estimate_best_route_seconds
from rackline.planner.candidates import BALANCED_POLICY, BEST_FIT_POLICIES, Candidate, CandidateGenerator
from rackline.planner.context import SchedulingContext
from rackline.planner.packing import (
    Allocation,
    aggregate_allocation,
    allocate_best_fit,
    compute_distances,
    enumerate_allocations,
    expand_in_rank_order,
    find_fitting_domains,
    split_packed,
)
from rackline.planner.pod_group import PodGroup
from rackline.planner.topology import Domain

MAX_EXHAUSTIVE_NODES, MAX_EXHAUSTIVE_ALLOCATIONS = 16, 500
"""Up to this many usable nodes and allocations, every allocation is evaluated."""
EVALUATED_WORKER_BUDGET = 4096
"""The limit on candidates times workers, since an evaluation takes time linear in the worker count."""
MIN_CANDIDATES = 4
MAX_CACHED_PREDICTIONS = 2000
MAX_REPAIR_SLOWDOWN = 1.1
"""The maximum slowdown at which a restarted job keeps its nodes, whose caches are warm."""


def place_workers(
    context: SchedulingContext, group: PodGroup, scopes: Sequence[Domain] | None = None
) -> Allocation | None:
    """Return the best allocation of `group` in one of `scopes` (by default, any), or None if none exists."""
    slots = group.capacity.slots
    if scopes is None:
        scopes = group.find_scopes()
    if not (scopes := [scope for scope in scopes if slots[scope] >= group.pod_count]):
        return None
    return _PlacementSearch(context, group, scopes).run()


class _PlacementSearch:
    def __init__(self, context: SchedulingContext, group: PodGroup, scopes: Sequence[Domain]) -> None:
        self._context, self._group, self._scopes = context, group, scopes
        self._slots, self._pod_count = group.capacity.slots, group.pod_count
        self._rack_level = context.topology.rack_level
        self._get_bandwidth = functools.cache(context.estimate_bandwidth)
        self._has_bandwidths = any(context.topology.min_bandwidths) and not context.find_bypass_network(())
        self._route_request = context.route_request
        if context.job.spec.sync.requires_servers:
            # Servers are placed afterward, near workers that are close to each other.
            self._route_request = replace(self._route_request, strategy="auto")
        self._evaluated: dict[frozenset[tuple[Domain, int]], tuple[float, Allocation]] = {}

    def run(self) -> Allocation | None:
        reusable = self._find_reusable_allocation()
        if sum(reusable.values()) == self._pod_count and self._group.is_valid(reusable):
            return reusable
        best = self._find_best_allocation()
        if best and reusable and self._group.is_valid(repaired := self._repair_allocation(reusable)):
            if self._context.hints.must_keep_nodes:
                return repaired
            is_fast_enough = (
                self._evaluate_allocation(repaired) <= self._evaluate_allocation(best) * MAX_REPAIR_SLOWDOWN
            )
            if is_fast_enough and self._count_racks(repaired) <= self._count_racks(best):
                return repaired
        return best

    def _find_best_allocation(self) -> Allocation | None:
        if fitting_nodes := find_fitting_domains(self._scopes, self._slots, self._pod_count)[0]:
            single_node = {min(fitting_nodes, key=self._get_enclosing_slots): self._pod_count}
            if self._group.is_valid(single_node):
                return single_node
        if self._group.constraints.is_coupled:
            if not (solution := self._group.solve(self._scopes)):
                return None
            self._evaluate_allocation(solution)
        self._evaluate_allocation(allocate_best_fit(self._scopes, self._slots, self._pod_count))
        if self._has_bandwidths and (allocations := self._list_all_allocations()):
            for allocation in allocations:
                self._evaluate_allocation(allocation)
        else:
            self._evaluate_candidates()
        valid = [entry for entry in self._evaluated.values() if self._group.is_valid(entry[1])]
        min_seconds = min(seconds for seconds, _ in valid)
        return min(
            (allocation for seconds, allocation in valid if seconds == min_seconds),
            key=self._get_tie_break_key,
        )

    def _list_all_allocations(self) -> list[Allocation]:
        """Return every allocation, or an empty list if the cluster exceeds the exhaustive search limits."""
        slots = self._slots
        if slots[self._scopes[0]] > MAX_EXHAUSTIVE_ALLOCATIONS:
            return []
        leaves_by_scope = [
            [leaf for leaf in scope.get_descendants(0) if slots[leaf]] for scope in self._scopes
        ]
        if sum(map(len, leaves_by_scope)) > MAX_EXHAUSTIVE_NODES:
            return []
        generator = (*enumerate_allocations(leaves, slots, self._pod_count) for leaves in leaves_by_scope)
        allocations = list(islice(generator, MAX_EXHAUSTIVE_ALLOCATIONS + 1))
        return allocations if len(allocations) <= MAX_EXHAUSTIVE_ALLOCATIONS else []

    def _evaluate_candidates(self) -> None:
        generator = CandidateGenerator(
            self._scopes, self._slots, self._pod_count, self._rack_level, self._get_bandwidth
        )
        top_candidates = list(generator.generate_compact_candidates())
        if self._has_bandwidths:
            budget = max(MIN_CANDIDATES, EVALUATED_WORKER_BUDGET // self._pod_count)
            seconds: dict[Candidate, float] = {}
            for candidate in generator.generate_high_bandwidth_candidates():
                if candidate not in seconds:
                    seconds[candidate] = self._evaluate_allocation(
                        generator.allocate(candidate, BALANCED_POLICY)
                    )
                if len(self._evaluated) > budget:
                    break
            ranked = sorted(seconds, key=seconds.__getitem__)
            top_candidates = [*ranked[:2], *top_candidates, *ranked[2:]][: budget // MIN_CANDIDATES]
        for candidate in top_candidates:
            for policy in BEST_FIT_POLICIES:
                self._evaluate_allocation(generator.allocate(candidate, policy))

    def _get_tie_break_key(self, allocation: Allocation) -> tuple[object, ...]:
        """Return the sort key for allocations of equal cost.

        Prefer the fewest racks and wider domains, then small domains, the fewest nodes and even groups.
        """
        counts = [
            aggregate_allocation(allocation, level) for level in range(self._context.topology.root.level + 1)
        ]
        wide_counts = counts[self._rack_level :]
        return (
            [len(domains) for domains in wide_counts],
            [sorted(map(self._slots.__getitem__, domains), reverse=True) for domains in wide_counts],
            [len(domains) for domains in reversed(counts[: self._rack_level])],
            sum(count**2 for count in wide_counts[0].values()),
            sorted(map(self._slots.__getitem__, allocation), reverse=True),
            sum(count**2 for count in allocation.values()),
            sorted(leaf.order for leaf in allocation),
        )

    def _get_enclosing_slots(self, leaf: Domain) -> list[int]:
        """Return the slots of the node's rack, of each wider domain, and of the node."""
        return [self._slots[domain] for domain in (*leaf.ancestors[self._rack_level - 1 :], leaf)]

    def _count_racks(self, allocation: Allocation) -> int:
        return len({leaf.get_ancestor(self._rack_level) for leaf in allocation})

    def _evaluate_allocation(self, allocation: Allocation) -> float:
        """Record `allocation` as a possible result, and return its predicted seconds."""
        key = frozenset(allocation.items())
        if key not in self._evaluated:
            self._evaluated[key] = (
                self._predict_seconds(allocation) if self._has_bandwidths else 0.0,
                allocation,
            )
        return self._evaluated[key][0]

    def _predict_seconds(self, allocation: Allocation) -> float:
        context, pods = self._context, self._context.pods
        cache = context.snapshot.cache.sync_seconds
        key = (
            self._route_request,
            context.job.spec.sync.gradient_bytes,
            pods.processes_per_worker,
            pods.gpu_count > 0,
            pods.cpu_share,
            self._compute_signature(allocation),
        )
        if key not in cache:
            if len(cache) > MAX_CACHED_PREDICTIONS:
                cache.clear()
            plan = context.build_plan(expand_in_rank_order(allocation), get_bandwidth=self._get_bandwidth)
            seconds = estimate_best_route_seconds(replace(plan, staleness=0), self._route_request)
            # Rounded, so that floating-point summation order does not decide a tie.
            cache[key] = float(f"{seconds:.9g}")
        return cache[key]

    def _compute_signature(self, allocation: Allocation) -> Hashable:
        """Return the allocation's tree without domain names. Equal signatures have equal costs."""
        signatures: dict[Domain, Hashable] = dict(allocation)
        for _ in self._context.topology.levels:
            by_parent: dict[Domain, list[Hashable]] = {}
            for domain, signature in signatures.items():
                by_parent.setdefault(domain.ancestors[0], []).append((self._get_bandwidth(domain), signature))
            signatures = {
                parent: frozenset(Counter(children).items()) for parent, children in by_parent.items()
            }
        return signatures[self._context.topology.root]

    def _find_reusable_allocation(self) -> Allocation:
        """Return the largest part of the previous attempt's allocation that still fits in one scope."""
        hints, previous = self._context.hints, self._context.hints.previous
        if not previous or not (hints.must_keep_nodes or len(previous.workers) == self._pod_count):
            return {}
        by_scope: dict[Domain, Allocation] = {scope: {} for scope in self._scopes}
        for leaf, count in self._context.get_allocation(previous.workers).items():
            if self._slots[leaf] and (scope := leaf.get_ancestor(self._scopes[0].level)) in by_scope:
                by_scope[scope][leaf] = min(count, self._slots[leaf])
        reusable = max(by_scope.values(), key=lambda allocation: sum(allocation.values()))
        # A scale-down removes the highest ranks.
        return Counter(islice(Counter(reusable).elements(), self._pod_count))

    def _repair_allocation(self, partial: Allocation) -> Allocation:
        """Allocate the missing workers to the nearest nodes, breaking ties by highest bandwidth."""
        scope = next(iter(partial)).get_ancestor(self._scopes[0].level)
        free = {leaf: self._slots[leaf] - partial.get(leaf, 0) for leaf in scope.get_descendants(0)}
        distances = compute_distances(partial, free)
        leaves = sorted(free, key=lambda leaf: (distances[leaf], -self._get_bandwidth(leaf), -free[leaf]))
        return Counter(partial) + Counter(split_packed(leaves, free, self._pod_count - sum(partial.values())))
