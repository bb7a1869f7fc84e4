"""The formats, schedules and cost model of the control plane and the workers. Standard library only."""

from rackline.plan.document import DocumentError
from rackline.plan.model import Aggregator, Fabric, Level, Member, Plan, Route, RouteRequest
from rackline.plan.progress import Progress, RankProgress, Sample, Traffic

__all__ = [
    "Aggregator",
    "DocumentError",
    "Fabric",
    "Level",
    "Member",
    "Plan",
    "Progress",
    "RankProgress",
    "Route",
    "RouteRequest",
    "Sample",
    "Traffic",
]
