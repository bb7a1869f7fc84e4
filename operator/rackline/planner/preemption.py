"""Selects preemption victims: the running jobs whose removal lets a queued job fit."""

from collections.abc import Callable, Mapping, Sequence

from rackline.planner.fair_share import NamespaceShares
from rackline.planner.objects import DISRUPTION_BUDGET_KIND, DisruptionBudget
from rackline.planner.snapshot import QueueSortKey, Snapshot

type FitPredicate = Callable[[Snapshot], bool]


def sort_preemption_candidates(
    candidates: Sequence[QueueSortKey],
    snapshot: Snapshot,
    shares: NamespaceShares,
    unsaved_seconds: Mapping[str, float],
) -> list[str]:
    """Return the keys of `candidates` in preemption order.

    Jobs that violate no PodDisruptionBudget come first. Ties are broken by lowest priority, least lost work
    (unsaved seconds times dominant share), and latest creation time.
    """
    budgets: dict[str, list[DisruptionBudget]] = {}
    for key, budget in snapshot.objects.get_all(DISRUPTION_BUDGET_KIND).items():
        budgets.setdefault(key.partition("/")[0], []).append(budget)

    def get_sort_key(candidate: QueueSortKey) -> tuple[bool, int, float, float]:
        key = candidate.job_key
        reservation = snapshot.jobs[key].reservation
        assert reservation
        lost_work = unsaved_seconds.get(key, 0) * shares.compute_dominant_share(reservation.demand)
        is_protected = any(
            _violates_budget(key, budget, snapshot) for budget in budgets.get(key.partition("/")[0], ())
        )
        return is_protected, -candidate.negated_priority, lost_work, -candidate.creation_time

    return [candidate.job_key for candidate in sorted(sorted(candidates, reverse=True), key=get_sort_key)]


def find_blocking_jobs(snapshot: Snapshot, candidates: Sequence[str], can_fit: FitPredicate) -> list[str]:
    """Return a minimal subset of `candidates` without which `can_fit` holds, preferring earlier ones.

    `can_fit(snapshot)` must be false. The result is empty if removing all candidates is not enough.
    """
    remaining, start, end = snapshot, 0, 1
    while start < len(candidates):
        remaining = remaining.without_jobs(candidates[start:end])
        if can_fit(remaining):
            return _minimize_removal(snapshot, candidates[:end], can_fit)
        start, end = end, 2 * end
    return []


def _minimize_removal(snapshot: Snapshot, candidates: Sequence[str], can_fit: FitPredicate) -> list[str]:
    """Return a minimal subset of `candidates` whose removal satisfies `can_fit`, using QuickXplain.

    `can_fit` must be false for `snapshot`, and true after removing all `candidates`.
    """
    if len(candidates) == 1:
        return list(candidates)
    middle = len(candidates) // 2
    first_half, second_half = candidates[:middle], candidates[middle:]
    without_first_half = snapshot.without_jobs(first_half)
    if can_fit(without_first_half):
        return _minimize_removal(snapshot, first_half, can_fit)
    required = _minimize_removal(without_first_half, second_half, can_fit)
    without_required = snapshot.without_jobs(required)
    if can_fit(without_required):
        return required
    return _minimize_removal(without_required, first_half, can_fit) + required


def _violates_budget(job_key: str, budget: DisruptionBudget, snapshot: Snapshot) -> bool:
    if budget.selector is None:
        return False
    matching_pods = [
        pod
        for name in snapshot.jobs[job_key].node_names
        if name in snapshot.nodes
        for pod in snapshot.nodes[name].usage_by_job[job_key].pods
        if budget.selector.matches(pod.labels)
    ]
    return len(matching_pods) > budget.allowed_disruptions
