"""Selects a job's placement and its gradient synchronization route.

`Inventory` is a cache that its owner updates. The planning functions take an immutable `Snapshot` of it and
return decisions. Only `files` does I/O, and nothing reads a clock.
"""

lazy from rackline.planner.inventory import Inventory, NodeView
lazy from rackline.planner.objects import OBJECT_KINDS, ObjectKind
lazy from rackline.planner.outcomes import Hints, UnpinnedPlan, Unschedulable
lazy from rackline.planner.planning import plan_bound_pods, plan_job
lazy from rackline.planner.queue import admit_jobs
lazy from rackline.planner.queue_order import QueueEntry
lazy from rackline.planner.servers import count_delegated_servers
lazy from rackline.planner.settings import TopologySettings
lazy from rackline.planner.snapshot import Snapshot

__all__ = [
    "OBJECT_KINDS",
    "Hints",
    "Inventory",
    "NodeView",
    "ObjectKind",
    "QueueEntry",
    "Snapshot",
    "TopologySettings",
    "UnpinnedPlan",
    "Unschedulable",
    "admit_jobs",
    "count_delegated_servers",
    "plan_bound_pods",
    "plan_job",
]
