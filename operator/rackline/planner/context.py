"""The scheduling context of one job and one snapshot."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rackline.plan import Level, Member, Plan, RouteRequest
from rackline.plan.routes import select_route
from rackline.planner.nccl import find_bypass_network
from rackline.planner.outcomes import Hints, pluralize
from rackline.planner.packing import Allocation
from rackline.planner.pod_group import PodGroup
from rackline.planner.pods import JobPods, PodTemplate
from rackline.planner.settings import RACK_LEVEL_NAME
from rackline.planner.snapshot import Snapshot
from rackline.planner.topology import Domain, Topology
from rackline.planner.usage import Usage, sum_usages
from rackline.spec import TrainingJob

type BandwidthFunction = Callable[[Domain], float | None]
"""Returns the bit/s available to the job on a domain's uplink."""


@dataclass(frozen=True)
class SchedulingContext:
    pods: JobPods
    snapshot: Snapshot
    hints: Hints
    excluded_nodes: frozenset[str] = frozenset()

    @property
    def job(self) -> TrainingJob:
        return self.pods.job

    @property
    def topology(self) -> Topology:
        return self.snapshot.topology

    @property
    def worker_count(self) -> int:
        return self.job.spec.workers

    @property
    def within(self) -> str | None:
        return None if self.snapshot.is_simulated else self.job.spec.placement.within

    @cached_property
    def scope_level(self) -> int:
        """The topology level at which all pods of the gang must share one domain."""
        if not self.within:
            return self.topology.root.level
        # A single node is within any level, even one that no label defines.
        return self.topology.find_level(self.within) or 0

    @cached_property
    def route_request(self) -> RouteRequest:
        sync = self.job.spec.sync
        if sync.strategy == "none":
            return RouteRequest("allreduce", "exact", "none", "none")
        strategy = "parameter-server" if sync.requires_servers else sync.strategy
        stages = tuple(
            (self.topology.levels[level], stage)
            for name, stage in sync.stages.items()
            if (level := self.topology.find_level(name)) is not None
        )
        return RouteRequest(strategy, sync.fidelity, sync.codec, "none", stages)

    @cached_property
    def workers(self) -> PodGroup:
        return self.build_group(self.pods.worker, self.worker_count)

    @cached_property
    def servers(self) -> PodGroup:
        return self.build_group(self.pods.server, self.job.spec.sync.servers or 1)

    @property
    def no_helpers_reason(self) -> str | None:
        """The reason that this job cannot use offloads or optional servers at any capacity, or None."""
        if not self.job.has_launcher:
            return "it needs the runtime"
        if self.hints.helper_failed:
            return "a helper of an earlier attempt failed or was rejected"
        if not (self.workers.is_unconstrained and self.servers.is_unconstrained):
            return "the template's volumes or inter-pod constraints would apply to the helpers too"
        return None

    def build_group(self, template: PodTemplate, pod_count: int) -> PodGroup:
        return PodGroup(template, pod_count, self.snapshot, self.scope_level, self.excluded_nodes)

    def with_snapshot(self, snapshot: Snapshot) -> SchedulingContext:
        return replace(self, snapshot=snapshot)

    def with_pods(self, template: PodTemplate, allocation: Mapping[Domain, int]) -> SchedulingContext:
        """Return a context in which the pods of `allocation` are already placed."""
        usage: dict[str, Usage] = {
            leaf.name: sum_usages([template.usage] * count) for leaf, count in allocation.items()
        }
        return self.with_snapshot(self.snapshot.with_pods(usage))

    def get_bandwidth(self, domain: Domain) -> float | None:
        """Return the job's share of the domain's uplink, if known. The jobs on a link share it equally."""
        return domain.bandwidth and domain.bandwidth / (1 + self.snapshot.link_job_counts.get(domain, 0))

    def estimate_bandwidth(self, domain: Domain) -> float:
        """Return the job's share of the domain's uplink, estimating an unknown bandwidth.

        The estimate is the lowest known bandwidth of the level. If none is known it is infinite, so that
        spreading a job over such links enables no route.
        """
        bandwidth = domain.bandwidth or self.topology.min_bandwidths[domain.level] or math.inf
        return bandwidth / (1 + self.snapshot.link_job_counts.get(domain, 0))

    def find_bypass_network(self, leaves: Iterable[Domain]) -> str | None:
        """Return the name of the network other than the pod network that workers on `leaves` would use."""
        return find_bypass_network(self.pods, [self.snapshot.nodes[leaf.name].node for leaf in leaves])

    def describe_shortage(self) -> str:
        """Return why the workers do not fit."""
        workers, needs = self.workers, f"needs {pluralize(self.worker_count, 'worker')}"
        if not self.topology.leaves:
            return f"{needs}; the cluster has no nodes"
        if workers.constraints.error:
            return f"{needs}; {workers.constraints.error}"
        slots = workers.capacity.slots
        best = max(self.topology.root.get_descendants(self.scope_level), key=slots.__getitem__)
        if not self.within:
            parts = [needs, f"the cluster fits {slots[best]}"]
        elif self.topology.find_level(self.within) is None:
            levels = ", ".join(self.topology.levels)
            parts = [
                f"{needs} in one {self.within}, but no node is labeled with one",
                f"the levels are {levels}",
            ]
        else:
            level = self.topology.levels[self.scope_level]
            parts = [f"{needs} in one {level}", f"the best, {best.name}, fits {slots[best]}"]
        if slots[best] >= self.worker_count:
            parts[1:] = [f"no placement satisfies {' and '.join(workers.constraints.descriptions)}"]
        return "; ".join(filter(None, [*parts, workers.capacity.describe_failures()]))

    def build_plan(
        self,
        workers: Sequence[Domain],
        servers: Sequence[Domain] = (),
        get_bandwidth: BandwidthFunction | None = None,
    ) -> Plan:
        """Return a plan with members and links, but no route. `workers` and `servers` list pods' nodes."""
        leaves = list(dict.fromkeys([*workers, *servers]))
        if get_bandwidth is None:
            # Bandwidth labels describe the pod network. Helpers always use it, but workers may bypass it.
            is_bypassed = not servers and self.find_bypass_network(leaves)
            get_bandwidth = (lambda _: None) if is_bypassed else self.get_bandwidth
        chains = [(leaf, *leaf.ancestors[:-1]) for leaf in leaves]
        spanned_domains = [list(dict.fromkeys(domains)) for domains in zip(*chains, strict=True)]
        levels = [
            level
            for level, domains in enumerate(spanned_domains)
            if self._should_include_level(level, domains, len(leaves))
        ]
        paths = {chain[0]: tuple([chain[level].name for level in levels]) for chain in chains}
        spec = self.job.spec
        return Plan(
            job=self.job.name,
            port=spec.port,
            staleness=spec.sync.staleness,
            processes_per_worker=self.pods.processes_per_worker,
            independent_workers=spec.independent_workers,
            accelerated=self.pods.gpu_count > 0,
            cpu_share=self.pods.cpu_share,
            gradient_bytes=spec.sync.gradient_bytes,
            levels=tuple(
                Level(
                    self.topology.levels[level],
                    bandwidths={
                        domain.name: bandwidth
                        for domain in spanned_domains[level]
                        if (bandwidth := get_bandwidth(domain))
                    },
                )
                for level in levels
            ),
            workers=tuple([Member(leaf.name, index, "", paths[leaf]) for index, leaf in enumerate(workers)]),
            servers=tuple([Member(leaf.name, index, "", paths[leaf]) for index, leaf in enumerate(servers)]),
        )

    def add_route(self, plan: Plan, offload: str = "none") -> Plan:
        """Return `plan` with its best permitted route. Raise NoFeasibleRouteError if there is none."""
        routed = select_route(plan, replace(self.route_request, offload=offload))
        if self.job.spec.sync.strategy == "none":
            reason = "The workers exchange their own data, because sync.strategy is none."
            return replace(routed, has_gradient_route=False, reasons=(*plan.reasons, reason))
        return routed

    def get_allocation(self, members: Iterable[Member]) -> Allocation:
        """Return the pod count of each node, omitting members whose nodes no longer exist."""
        leaves = self.topology.leaves
        return Counter(leaves[member.node] for member in members if member.node in leaves)

    def _should_include_level(self, level: int, domains: list[Domain], node_count: int) -> bool:
        """Return whether a plan whose nodes span `domains` should list `level`."""
        if level == 0 or self.topology.levels[level] == RACK_LEVEL_NAME:
            return True
        groups_nodes = len(domains) < node_count or any(domain.bandwidth for domain in domains)
        return len(domains) > 1 and (level >= self.topology.rack_level or groups_nodes)
