"""The pods of one role, with every hard constraint resolved against one snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rackline.planner.capacity import DomainCapacity
from rackline.planner.gang_constraints import GangConstraints
from rackline.planner.inter_pod import add_inter_pod_constraints
from rackline.planner.packing import Allocation, find_fitting_domains
from rackline.planner.pods import PodRequirements, PodTemplate
from rackline.planner.selectors import NODE_NAME, NodeFilter
from rackline.planner.snapshot import Snapshot
from rackline.planner.topology import Domain
from rackline.planner.volumes import add_volume_constraints


@dataclass(frozen=True)
class PodGroup:
    template: PodTemplate
    pod_count: int
    snapshot: Snapshot
    scope_level: int
    """The topology level at which all pods must share one domain."""
    excluded_nodes: frozenset[str] = frozenset()

    @property
    def constraints(self) -> GangConstraints:
        return self._constraints_and_requirements[0]

    @property
    def requirements(self) -> PodRequirements:
        """The template's requirements, with the filters that volumes and other pods imply."""
        return self._constraints_and_requirements[1]

    @cached_property
    def capacity(self) -> DomainCapacity:
        return self.snapshot.get_capacity(self.requirements)

    @property
    def is_unconstrained(self) -> bool:
        """Whether every allocation within `capacity` is known to be valid."""
        constraints = self.constraints
        return not (constraints.is_coupled or constraints.unmodeled or constraints.error)

    def find_scopes(self) -> list[Domain]:
        """Return the domains of `scope_level` with enough slots for all pods."""
        if self.constraints.error:
            return []
        slots, root = self.capacity.slots, self.snapshot.topology.root
        return [
            domain for domain in root.get_descendants(self.scope_level) if slots[domain] >= self.pod_count
        ]

    def can_fit(self) -> bool:
        """Return whether a valid allocation exists."""
        # This cached necessary condition avoids resolving constraints for most queued jobs.
        unfiltered = self.snapshot.get_capacity(self.template.requirements)
        if unfiltered.get_max_slots(self.scope_level) < self.pod_count:
            return False
        scopes = self.find_scopes()
        if not (scopes and self.constraints.is_coupled):
            return bool(scopes)
        return self._solve_in_domains(scopes) is not None

    def is_valid(self, allocation: Allocation) -> bool:
        """Return whether an `allocation` within `capacity` satisfies the coupling constraints."""
        return self.constraints.is_satisfied(allocation, self.snapshot.nodes)

    def solve(self, scopes: Sequence[Domain]) -> Allocation | None:
        """Return a valid allocation in the narrowest and then smallest domain of `scopes` that has one."""
        slots = self.capacity.slots
        levels = find_fitting_domains(scopes, slots, self.pod_count)
        return self._solve_in_domains([*sorted(domains, key=slots.__getitem__) for domains in levels])

    def _solve_in_domains(self, domains: Sequence[Domain]) -> Allocation | None:
        slots, rack_level = self.capacity.slots, self.snapshot.topology.rack_level

        def list_nodes(domain: Domain) -> list[Domain]:
            """Return the usable nodes of `domain`, largest racks first, so that the pods span few racks."""
            racks = domain.get_descendants(min(rack_level, domain.level))
            return [
                *sorted(
                    filter(slots.__getitem__, rack.get_descendants(0)), key=slots.__getitem__, reverse=True
                )
                for rack in sorted(racks, key=slots.__getitem__, reverse=True)
            ]

        return self.constraints.solve(map(list_nodes, domains), slots, self.pod_count, self.snapshot.nodes)

    @cached_property
    def _constraints_and_requirements(self) -> tuple[GangConstraints, PodRequirements]:
        template, snapshot = self.template, self.snapshot
        if snapshot.is_simulated:
            return GangConstraints(), template.requirements
        constraints = GangConstraints(
            unmodeled=list(template.devices.unmodeled_constraints), error=template.devices.error
        )
        if template.requirements.shared_device_requests:
            constraints.colocation_keys.append(NODE_NAME)
            constraints.descriptions.append("a shared ResourceClaim, whose devices are on one node")
        if self.excluded_nodes:
            reason = "excluded after earlier attempts"
            constraints.node_filters.append(
                NodeFilter.create(reason, NODE_NAME, "NotIn", self.excluded_nodes)
            )
        add_volume_constraints(constraints, template, self.pod_count, snapshot)
        add_inter_pod_constraints(constraints, template, snapshot)
        requirements = template.requirements.with_filters(*constraints.node_filters)
        if len(constraints.exclusive_keys) + len(constraints.spreads) > 1:
            slots = snapshot.get_capacity(requirements).slots
            leaves = [leaf for leaf in snapshot.topology.root.get_descendants(0) if slots[leaf]]
            constraints.drop_overlapping_keys(leaves, snapshot.nodes)
        return constraints, requirements
