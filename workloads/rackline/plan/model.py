"""The Plan: the placement of one attempt of a job, and the route of its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rackline.plan.document import Document

Fidelity = Literal["exact", "high", "aggressive"]
Offload = Literal["none", "switch", "nic"]
Role = Literal["worker", "server", "aggregator", "engine"]
Stage = Literal["mesh", "ring", "server", "skip"]
"""The reduction pattern among sibling domains. With `skip`, each joins the next level's stage directly."""

DEFAULT_PORT = 29500
LAUNCHER_PORT_OFFSET = 2


@dataclass(frozen=True)
class Member(Document):
    """A pod of the job. A worker's index in `Plan.workers` is its node rank."""

    node: str
    index: int = 0
    """The pod's index label. It differs from the node rank when another scheduler placed the pods."""
    host: str = ""
    """Its DNS name. Empty until there are pods."""
    domains: tuple[str, ...] = ()
    """Its domain at each of `Plan.levels`. Names are unique within a level."""
    pod: str = field(default="", kw_only=True)
    """The name of its pod. Empty until there are pods, and in the Plans of release 0.1.0."""
    launcher_port: int | None = field(default=None, kw_only=True)
    """The launcher's port. Set only if workers share an address, as in a local run."""


@dataclass(frozen=True)
class Aggregator(Member):
    """A pod that models a programmable switch."""

    memory: int = 0
    """Bytes of slot memory that this job may use."""
    workers: tuple[int, ...] = ()
    """Node ranks of the workers that stream to it."""
    parent: int | None = None
    """The index of its parent in `Plan.aggregators`; None at the root."""


@dataclass(frozen=True)
class Level(Document):
    """The outbound links of one topology level's domains: NICs for `node`, uplinks for `rack`."""

    name: str
    codec: str = "none"
    stage: Stage = "mesh"
    bandwidths: dict[str, float] = field(default_factory=dict)
    """The bit/s per direction available to the job, by domain. A missing domain is unknown."""


@dataclass(frozen=True)
class Fabric(Document):
    """A server-centric network, in which each host has a port (two on a torus) in each dimension."""

    kind: Literal["bcube", "torus"]
    shape: tuple[int, ...]
    coordinates: tuple[tuple[int, ...], ...]
    """The coordinates of each worker."""
    interfaces: tuple[str, ...]
    """The network interface of each dimension, with the same name on every host."""


@dataclass(frozen=True)
class Route(Document):
    """A gradient all-reduce configuration. `codecs` and `stages` have one entry per `Plan.levels`."""

    strategy: str
    codecs: tuple[str, ...]
    stages: tuple[Stage, ...]
    offload: Offload = "none"

    @classmethod
    def exact(cls, strategy: str, level_count: int, offload: Offload = "none") -> "Route":
        """Return the route of `strategy` with no codec and a mesh at every level."""
        mesh: Stage = "mesh"
        return cls(strategy, ("none",) * level_count, (mesh,) * level_count, offload)


@dataclass(frozen=True)
class RouteRequest(Document):
    """The job's constraints on its route: the fields of `spec.sync`."""

    strategy: str = "auto"
    fidelity: str = "high"
    codec: str = "auto"
    offload: str = "auto"
    stages: tuple[tuple[str, Stage], ...] = ()
    """Pairs of a level's name and its stage."""


@dataclass(frozen=True, kw_only=True)
class Plan(Document):
    """The members, links and routes of one attempt of a job.

    `strategy`, `offload` and the levels' codecs are the best route for `gradient_bytes`.

    The ranks measure the actual size, and may select one of `alternatives` when they attach.
    """

    version: Literal[1] = 1
    job: str = ""
    attempt: int = 0
    generation: int = 0
    """The rendezvous for which the Plan was made. In a worker's runtime directory, the current one."""
    restart_count: int = 0
    """The job's counted restarts before `generation`."""
    can_restart_in_place: bool = False
    """Whether a launcher waits for the operator's Directive after a failure, instead of exiting."""
    base_worker_count: int | None = None
    """The number of workers that the job requested when it first started, before any resize."""
    is_provisional: bool = False
    """Whether the Plan only prepares the pods of the next one. No command runs, and nodes may be stale."""
    departing_indexes: tuple[int, ...] = ()
    """The workers of a provisional Plan that the next Plan replaces. They transfer their snapshots."""
    holder_index: int | None = None
    """The worker of a provisional Plan whose pod only holds snapshots, and requests no resources."""
    token: str = ""
    """An identifier unique to one attempt of one job, so that pods of different attempts reject each
    other."""
    port: int = DEFAULT_PORT
    """The rendezvous port on the first worker. The runtime's store uses the next port."""
    strategy: str = "allreduce"
    has_gradient_route: bool = True
    """False under `sync.strategy: none`. The route is then DDP's native all-reduce, and is not shown."""
    offload: Offload = "none"
    fidelity: Fidelity = "exact"
    staleness: int = 0
    processes_per_worker: int = 1
    independent_workers: bool = False
    """Whether the pods form no common process group. The runtime then skips the world size check."""
    accelerated: bool = False
    """Whether the workers have GPUs, which changes the codec costs."""
    cpu_share: float = 1.0
    """The fraction of a core that each process gets, where a CPU limit makes that less than one."""
    gradient_bytes: int | None = None
    levels: tuple[Level, ...] = ()
    """The topology levels, narrowest first, from `node`. Processes on one node always exchange exact
    values."""
    workers: tuple[Member, ...]
    """The workers in rank order: the members of each domain are consecutive."""
    servers: tuple[Member, ...] = ()
    aggregators: tuple[Aggregator, ...] = ()
    engine_cores: int = 0
    """Cores of the NIC engine that runs beside each worker; 0 for no engine."""
    fabric: Fabric | None = None
    alternatives: tuple[Route, ...] = ()
    tuning: RouteRequest | None = None
    """The constraints within which the ranks may tune the route. None disables tuning."""
    env: dict[str, str] = field(default_factory=dict)
    """Defaults for the workers' environment. Values that the user sets take precedence."""
    reasons: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.workers or self.processes_per_worker < 1:
            raise ValueError(
                f"a plan needs at least one worker and one process, not {len(self.workers)} workers "
                f"with processesPerWorker {self.processes_per_worker}"
            )
        if not 0 < self.cpu_share <= 1:
            raise ValueError(f"cpuShare must be above 0 and at most 1, not {self.cpu_share}")
        if any(len(member.domains) != len(self.levels) for member in self.members):
            raise ValueError(f"each member needs one domain for each level, {len(self.levels)} in all")

    def without_holder(self) -> "Plan":
        """Return a copy without the worker `holder_index`."""
        workers = tuple(worker for worker in self.workers if worker.index != self.holder_index)
        return replace(self, workers=workers, holder_index=None)

    @property
    def members(self) -> tuple[Member, ...]:
        return self.workers + self.servers + self.aggregators

    @property
    def world_size(self) -> int:
        return len(self.workers) * self.processes_per_worker

    @property
    def has_helpers(self) -> bool:
        """Whether the job has servers, aggregators or NIC engines."""
        return bool(self.servers or self.aggregators or self.engine_cores)

    @property
    def store_port(self) -> int:
        return self.port + 1

    @property
    def route(self) -> Route:
        codecs = tuple(level.codec for level in self.levels)
        return Route(self.strategy, codecs, tuple(level.stage for level in self.levels), self.offload)

    def get_worker(self, rank: int) -> Member:
        """Return the worker that runs `rank`."""
        return self.workers[rank // self.processes_per_worker]

    def get_launcher_address(self, node_rank: int) -> tuple[str, int]:
        """Return the host and port of the endpoint of the worker with `node_rank`."""
        worker = self.workers[node_rank]
        return worker.host, worker.launcher_port or self.port + LAUNCHER_PORT_OFFSET

    def as_engine_plan(self) -> "Plan":
        """Return the plan of the NIC engines: each is a worker with one process, on a CPU."""
        return replace(self, processes_per_worker=1, accelerated=False)

    def select_ranks(self, ranks: Sequence[int]) -> "Plan":
        """Return the plan of a process group that consists of `ranks`, renumbered in that order.

        Helpers serve only the whole job, so a subgroup gets the hierarchy in place of a route through them.
        """
        if list(ranks) == list(range(self.world_size)):
            return self
        workers = tuple(map(self.get_worker, ranks))
        routes = dict.fromkeys(
            route
            if route.strategy == "allreduce"
            else replace(route, strategy="hierarchical", offload="none")
            for route in (self.route, *self.alternatives)
        )
        route, *alternatives = routes
        return replace(
            self.with_route(route),
            workers=workers,
            processes_per_worker=1,
            servers=(),
            aggregators=(),
            engine_cores=0,
            fabric=None,
            staleness=0,
            alternatives=tuple(alternatives),
            tuning=self.tuning and replace(self.tuning, strategy="auto", offload="none"),
        )

    def with_route(self, route: Route) -> "Plan":
        """Return this plan with `route` as its selected route."""
        levels = tuple(
            replace(level, codec=codec, stage=stage)
            for level, codec, stage in zip(self.levels, route.codecs, route.stages, strict=True)
        )
        return replace(self, strategy=route.strategy, offload=route.offload, levels=levels)
