"""Generates candidate placements for clusters that are too large for exhaustive search.

The slowest link determines the time of a collective, so a good placement stays in a narrow scope and above
a high bandwidth threshold at every level. Thresholds trade off against each other, so they are raised in
several orders.
"""

import functools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from rackline.planner.packing import (
    INFEASIBLE_COUNT,
    Allocation,
    Slots,
    count_required_domains,
    find_fitting_domains,
    select_best_fit,
    select_most_free,
    split_evenly,
    split_packed,
)
from rackline.planner.topology import Domain

type Thresholds = tuple[float, ...]
"""Minimum values: a node's slots, its NIC's bandwidth, then each uplink's bandwidth from the rack's up."""
SLOTS_INDEX, NIC_INDEX, FIRST_UPLINK_INDEX = 0, 1, 2
RAISE_ORDER_COUNT = 4

MAX_THRESHOLD_VALUES = 12
MIN_THRESHOLD_RATIO = 1.1
"""The ratio within which thresholds are merged if there are more than MAX_THRESHOLD_VALUES distinct ones."""


class Candidate(NamedTuple):
    """The parameters from which `CandidateGenerator.allocate` builds a placement."""

    level: int
    """The level of the single domain that contains the gang."""
    thresholds: Thresholds
    max_racks: int


class PackingPolicy(NamedTuple):
    select: Callable[[Sequence[Domain], Slots, int], list[Domain]]
    split: Callable[[Sequence[Domain], Slots, int], Allocation]


BALANCED_POLICY = PackingPolicy(select_most_free, split_evenly)
BEST_FIT_POLICIES = (
    PackingPolicy(select_best_fit, split_evenly),
    PackingPolicy(select_best_fit, split_packed),
)


class CandidateGenerator:
    """Generates candidates for `pod_count` pods in `scopes`.

    A scope that is no wider than a rack is treated as a single rack.
    """

    def __init__(
        self,
        scopes: Sequence[Domain],
        slots: Slots,
        pod_count: int,
        rack_level: int,
        get_bandwidth: Callable[[Domain], float],
    ) -> None:
        self._slots, self._pod_count, self._rack_level = slots, pod_count, rack_level
        self._get_bandwidth = get_bandwidth
        self._racks_by_level = {
            level: {
                scope: [rack for rack in scope.get_descendants(min(rack_level, level)) if slots[rack]]
                for scope in domains
            }
            for level, domains in enumerate(find_fitting_domains(scopes, slots, pod_count))
            if level and any(self._has_multiple_usable_children(scope) for scope in domains)
        }
        self._get_node_types = functools.cache(self._count_node_types)
        self._get_rack_slots = functools.cache(self._compute_rack_slots)
        self._get_required_racks = functools.cache(self._count_required_racks)

    def generate_compact_candidates(self) -> Iterator[Candidate]:
        """Yield the candidate with the fewest racks at each level, regardless of bandwidth."""
        for level in self._racks_by_level:
            thresholds = (0.0,) * (FIRST_UPLINK_INDEX + max(level - self._rack_level, 0))
            yield Candidate(level, thresholds, self._get_required_racks(level, thresholds))

    def generate_high_bandwidth_candidates(self) -> Iterator[Candidate]:
        """Yield candidates with raised thresholds, in order of expected quality. Duplicates are possible."""
        bases = [(base, self._list_threshold_values(base)) for base in self.generate_compact_candidates()]
        extra_rack_counts = (INFEASIBLE_COUNT // 2, 0, 1)
        for order_index, extra_racks, (base, values) in product(
            range(RAISE_ORDER_COUNT), extra_rack_counts, bases
        ):
            relaxed = base._replace(max_racks=base.max_racks + extra_racks)
            thresholds = self._raise_thresholds(relaxed, _list_raise_orders(len(values))[order_index], values)
            yield Candidate(base.level, thresholds, self._get_required_racks(base.level, thresholds))
            if base.level > self._rack_level + 1:
                # Using fewer wide domains can require more racks.
                yield Candidate(base.level, thresholds, INFEASIBLE_COUNT - 1)

    def allocate(self, candidate: Candidate, policy: PackingPolicy) -> Allocation:
        """Return the pod count of each node for `candidate`, packed by `policy`."""
        slots, pod_count = self._slots, self._pod_count
        rack_slots = self._get_rack_slots(*candidate.thresholds[:FIRST_UPLINK_INDEX])
        selections = [
            policy.select(
                self._restrict_to_fewest_domains(racks, rack_slots, candidate), rack_slots, pod_count
            )
            for racks in self._filter_racks(candidate.level, candidate.thresholds)
            if count_required_domains(map(rack_slots.__getitem__, racks), pod_count) <= candidate.max_racks
        ]
        racks = min(
            selections,
            key=lambda racks: (
                len(racks),
                sorted((slots[rack] for rack in racks), reverse=True),
                slots[racks[0].get_ancestor(candidate.level)],
            ),
        )
        allocation: Allocation = {}
        min_slots, min_bandwidth = max(candidate.thresholds[SLOTS_INDEX], 1), candidate.thresholds[NIC_INDEX]
        for rack, count in policy.split(racks, rack_slots, pod_count).items():
            leaves = [
                leaf
                for leaf in rack.get_descendants(0)
                if slots[leaf] >= min_slots and self._get_bandwidth(leaf) >= min_bandwidth
            ]
            leaves.sort(key=self._get_bandwidth, reverse=True)
            allocation |= policy.split(policy.select(leaves, slots, count), slots, count)
        return allocation

    def _has_multiple_usable_children(self, domain: Domain) -> bool:
        return len([child for child in domain.children if self._slots[child]]) > 1

    def _raise_thresholds(
        self, base: Candidate, order: list[tuple[int, ...]], values: list[list[float]]
    ) -> Thresholds:
        """Return the highest thresholds that `base.max_racks` allows, raising each index group in `order`."""
        thresholds = base.thresholds
        for indices in order:
            options = [
                tuple(
                    _round_up_threshold(values[index], max(value, current)) if index in indices else current
                    for index, current in enumerate(thresholds)
                )
                for value in sorted({*values[index] for index in indices})
            ]
            first_infeasible = bisect_left(
                options,
                True,
                key=lambda option: self._get_required_racks(base.level, option) > base.max_racks,
            )
            if first_infeasible:
                thresholds = options[first_infeasible - 1]
        return thresholds

    def _list_threshold_values(self, base: Candidate) -> list[list[float]]:
        racks = [*racks for racks in self._racks_by_level[base.level].values()]
        node_types = {*self._get_node_types(rack) for rack in racks}
        slot_counts = {min(slot_count, self._pod_count) for slot_count, _ in node_types}
        nic_bandwidths = {bandwidth for _, bandwidth in node_types}
        uplink_bandwidths = [
            {self._get_bandwidth(rack.get_ancestor(level)) for rack in racks}
            for level in range(self._rack_level, base.level)
        ]
        return [
            _merge_close_values(slot_counts),
            *map(_merge_close_values, [nic_bandwidths, *uplink_bandwidths]),
        ]

    def _count_node_types(self, rack: Domain) -> Counter[tuple[int, float]]:
        """Count the rack's usable nodes by slot count and NIC bandwidth."""
        slots = self._slots
        return Counter(
            [(slots[leaf], self._get_bandwidth(leaf)) for leaf in rack.get_descendants(0) if slots[leaf]]
        )

    def _compute_rack_slots(self, min_slots: float, min_bandwidth: float) -> Slots:
        """Return each rack's slots on the nodes that meet both thresholds."""
        if not (min_slots or min_bandwidth):
            return self._slots
        racks = {*racks for scopes in self._racks_by_level.values() for racks in scopes.values()}
        return {
            rack: sum(
                [
                    slot_count * node_count
                    for (slot_count, bandwidth), node_count in self._get_node_types(rack).items()
                    if slot_count >= min_slots and bandwidth >= min_bandwidth
                ]
            )
            for rack in racks
        }

    def _filter_racks(self, level: int, thresholds: Thresholds) -> Iterator[list[Domain]]:
        """Yield, for each scope of `level`, the racks whose uplinks meet `thresholds`."""
        for racks in self._racks_by_level[level].values():
            for link_level, threshold in enumerate(thresholds[FIRST_UPLINK_INDEX:], self._rack_level):
                if threshold:
                    racks = [
                        rack
                        for rack in racks
                        if self._get_bandwidth(rack.get_ancestor(link_level)) >= threshold
                    ]
            yield racks

    def _count_required_racks(self, level: int, thresholds: Thresholds) -> int:
        rack_slots = self._get_rack_slots(*thresholds[:FIRST_UPLINK_INDEX])
        return min(
            count_required_domains(map(rack_slots.__getitem__, racks), self._pod_count)
            for racks in self._filter_racks(level, thresholds)
        )

    def _restrict_to_fewest_domains(
        self, racks: list[Domain], rack_slots: Slots, candidate: Candidate
    ) -> list[Domain]:
        """Return the racks of as few wider domains as `candidate.max_racks` allows, fastest first."""
        for level in range(candidate.level - 1, self._rack_level, -1):
            racks_by_domain: dict[Domain, list[Domain]] = {}
            for rack in racks:
                racks_by_domain.setdefault(rack.get_ancestor(level), []).append(rack)
            groups = sorted(
                racks_by_domain.values(), key=lambda group: -sum(map(rack_slots.__getitem__, group))
            )

            def is_sufficient(group_count: int, groups: list[list[Domain]] = groups) -> bool:
                capacities = (rack_slots[rack] for group in groups[:group_count] for rack in group)
                return count_required_domains(capacities, self._pod_count) <= candidate.max_racks

            racks = [*group for group in groups[: bisect_left(range(len(groups)), True, key=is_sufficient)]]
        if candidate.level > self._rack_level:
            return sorted(racks, key=self._get_bandwidth, reverse=True)
        return racks


def _list_raise_orders(threshold_count: int) -> list[list[tuple[int, ...]]]:
    """Return RAISE_ORDER_COUNT orders. Each is a list of groups of indices that are raised together."""
    all_links = tuple(range(NIC_INDEX, threshold_count))
    bottom_up: list[tuple[int, ...]] = [(index,) for index in all_links]
    top_down = bottom_up[::-1]
    return [
        [all_links, *top_down, (SLOTS_INDEX,)],
        [*top_down, (SLOTS_INDEX,)],
        [*bottom_up, (SLOTS_INDEX,)],
        [(SLOTS_INDEX,), all_links, *top_down],
    ]


def _merge_close_values(values: Iterable[float]) -> list[float]:
    ordered = sorted(values)
    merged = ordered[:1]
    for value in ordered[1:]:
        if len(ordered) <= MAX_THRESHOLD_VALUES or value >= merged[-1] * MIN_THRESHOLD_RATIO:
            merged.append(value)
    return merged


def _round_up_threshold(values: list[float], minimum: float) -> float:
    """Return the first of `values` that reaches `minimum`. The lowest becomes 0, to skip filtering."""
    index = min(bisect_left(values, minimum), len(values) - 1)
    return values[index] if index else 0.0
