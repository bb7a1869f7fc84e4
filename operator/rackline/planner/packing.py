"""Bin-packing heuristics that distribute pods among domains. They do not use the cost model."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from rackline.planner.topology import Domain

type Allocation = dict[Domain, int]
"""The pod count of each domain."""
type Slots = Mapping[Domain, int]
"""The number of additional pods that fit in each domain."""

INFEASIBLE_COUNT = 10**9


def count_required_domains(capacities: Iterable[int], pod_count: int) -> int:
    """Return the minimum number of `capacities` that sum to at least `pod_count`, or INFEASIBLE_COUNT."""
    prefix_sums = list(accumulate(sorted(capacities, reverse=True)))
    last_index = bisect_left(prefix_sums, pod_count)
    return last_index + 1 if last_index < len(prefix_sums) else INFEASIBLE_COUNT


def select_most_free(domains: Sequence[Domain], slots: Slots, pod_count: int) -> list[Domain]:
    """Return the fewest `domains` that fit `pod_count`, largest first. Ties go to the earlier domain."""
    ordered = sorted(domains, key=slots.__getitem__, reverse=True)
    return ordered[: count_required_domains(map(slots.__getitem__, ordered), pod_count)]


def select_best_fit(domains: Sequence[Domain], slots: Slots, pod_count: int) -> list[Domain]:
    """Return the fewest `domains` that fit `pod_count`, preferring small ones.

    Ties go to the earlier domain.
    """
    ordered = sorted(domains, key=slots.__getitem__)
    prefix_sums = [0, *accumulate(map(slots.__getitem__, ordered))]
    selected = []
    for width in range(count_required_domains(map(slots.__getitem__, ordered), pod_count), 0, -1):
        # The first window of `width` domains that fits ends in the smallest domain that can be the largest.
        def sum_window(start: int, width: int = width) -> int:
            return prefix_sums[start + width] - prefix_sums[start]

        last_index = bisect_left(range(len(ordered) - width + 1), pod_count, key=sum_window) + width - 1
        selected.append(ordered[last_index])
        pod_count -= slots[selected[-1]]
        del ordered[last_index:]
    return selected


def split_evenly(domains: Sequence[Domain], slots: Slots, pod_count: int) -> Allocation:
    """Distribute `pod_count` pods among `domains` as evenly as their slots allow."""
    allocation = {}
    for index, domain in enumerate(sorted(domains, key=slots.__getitem__)):
        allocation[domain] = min(slots[domain], pod_count // (len(domains) - index))
        pod_count -= allocation[domain]
    return allocation


def split_packed(domains: Sequence[Domain], slots: Slots, pod_count: int) -> Allocation:
    """Distribute `pod_count` pods by filling `domains` in order."""
    allocation = {}
    for domain in domains:
        if count := min(slots[domain], pod_count):
            allocation[domain] = count
            pod_count -= count
    return allocation


def find_fitting_domains(scopes: Sequence[Domain], slots: Slots, pod_count: int) -> list[list[Domain]]:
    """Return, for each level up to that of `scopes`, the domains in them that each fit `pod_count` pods."""
    levels = [list(scopes)]
    for _ in range(scopes[0].level):
        levels.append(
            [child for domain in levels[-1] for child in domain.children if slots[child] >= pod_count]
        )
    return levels[::-1]


def allocate_best_fit(scopes: Sequence[Domain], slots: Slots, pod_count: int) -> Allocation:
    """Return the allocation of `pod_count` pods in `scopes` by Kueue's best-fit algorithm.

    Select the smallest of the narrowest domains that fit all pods. At each level below it, select the domains
    with the most slots first, and the smallest sufficient one last.
    """
    narrowest = next(filter(None, find_fitting_domains(scopes, slots, pod_count)))
    selected = [min(narrowest, key=slots.__getitem__)]
    while selected[0].level:
        children = sorted([*domain.children for domain in selected], key=lambda child: child.order)
        selected = select_most_free(children, slots, pod_count)[:-1]
        remainder, used = pod_count - sum(map(slots.__getitem__, selected)), set(selected)
        sufficient = (child for child in children if slots[child] >= remainder and child not in used)
        selected.append(min(sufficient, key=slots.__getitem__))
    return split_packed(selected, slots, pod_count)


def enumerate_allocations(leaves: Sequence[Domain], slots: Slots, pod_count: int) -> Iterator[Allocation]:
    """Yield every distribution of `pod_count` pods among `leaves`."""
    if not pod_count:
        yield {}
    elif sum(map(slots.__getitem__, leaves)) >= pod_count:
        for count in range(min(slots[leaves[0]], pod_count), -1, -1):
            for remainder in enumerate_allocations(leaves[1:], slots, pod_count - count):
                yield {leaves[0]: count, **remainder} if count else remainder


def expand_in_rank_order(allocation: Allocation) -> list[Domain]:
    """Return the node of each pod, in topology order."""
    return [*[leaf] * allocation[leaf] for leaf in sorted(allocation, key=lambda leaf: leaf.order)]


def aggregate_allocation(allocation: Allocation, level: int) -> Allocation:
    """Return the pod count of each domain of `level`."""
    counts: Allocation = {}
    for leaf, count in allocation.items():
        domain = leaf.get_ancestor(level)
        counts[domain] = counts.get(domain, 0) + count
    return counts


def compute_distances(used_leaves: Iterable[Domain], leaves: Iterable[Domain]) -> dict[Domain, int]:
    """Return, for each of `leaves`, the narrowest level at which it shares a domain with `used_leaves`."""
    used = {*(leaf, *leaf.ancestors) for leaf in used_leaves}
    return {
        leaf: next(domain.level for domain in (leaf, *leaf.ancestors) if domain in used) for leaf in leaves
    }
