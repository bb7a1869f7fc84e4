"""The planner's optional inputs, and its results other than an ordinary Plan."""

from collections.abc import Mapping
from dataclasses import dataclass

from rackline.plan import Plan
from rackline.spec import Object


@dataclass(frozen=True)
class Hints:
    previous: Plan | None = None
    """The Plan of the previous attempt, whose nodes are reused where possible."""
    avoid: frozenset[str] = frozenset()
    """Nodes to use only if the job does not fit without them."""
    helper_failed: bool = False
    """Whether a helper pod has failed, which disables optional servers and offloads."""
    may_use_idle_nodes: bool = True
    """Whether `strategy: auto` may add parameter servers on idle nodes, as no other job is queued."""
    must_keep_nodes: bool = False
    """Whether the pods of `previous` still run, so that their nodes are reused at any size or cost."""
    pod_spec: Object | None = None
    """The template's spec after admission: with LimitRange defaults, overhead and tolerations."""


@dataclass(frozen=True, kw_only=True)
class UnpinnedPlan(Plan):
    """A Plan for a job with a constraint that only kube-scheduler can evaluate.

    Its capacity is reserved, but its pods must be created without node affinity. The Plan that the job runs
    with comes from `plan_bound_pods`.
    """


@dataclass(frozen=True)
class Unschedulable:
    message: str
    permanent: bool = False
    """Whether the job is unschedulable regardless of any change to the cluster."""
    victims: tuple[str, ...] = ()
    """The keys of the jobs to preempt, after which this job fits."""
    shrunk_plans: Mapping[str, Plan] = frozendict()
    """The new Plans of the jobs that scale down instead of being preempted, by job key."""


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, such as "2 nodes"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
