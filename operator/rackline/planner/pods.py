"""Builds a job's pod templates, with the fields that kube-scheduler evaluates."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from rackline.plan import Plan
from rackline.plan.model import Role
from rackline.plan.progress import get_progress_port
from rackline.planner.amounts import compute_pod_requests, get_container_limits
from rackline.planner.constraints import NodeConstraints
from rackline.planner.device_claims import ResolvedDevices, count_container_gpus, resolve_devices
from rackline.planner.devices import DeviceRequest
from rackline.planner.objects import NAMESPACE_KIND, ClusterObjects
from rackline.planner.pod_identity import PodIdentity
from rackline.planner.resources import get_engine_resources, get_server_resources, get_trainer
from rackline.planner.selectors import HOSTNAME_LABEL, NodeFilter
from rackline.planner.usage import HostPort, Usage, get_host_ports, sum_usages
from rackline.spec import Object, TrainingJob, labels


@dataclass(frozen=True)
class PodRequirements:
    """The pod attributes that determine how many copies fit on one node. They key the capacity cache."""

    amounts: tuple[tuple[str, int], ...]
    """The requests, extended resources first, so that a failure reason names GPUs before CPUs."""
    ports: frozenset[HostPort]
    node_constraints: NodeConstraints
    is_one_per_node: bool
    device_requests: tuple[DeviceRequest, ...] = ()
    shared_device_requests: tuple[DeviceRequest, ...] = ()
    node_filters: tuple[NodeFilter, ...] = ()

    def with_filters(self, *node_filters: NodeFilter) -> PodRequirements:
        return replace(self, node_filters=self.node_filters + node_filters) if node_filters else self


@dataclass(frozen=True)
class PodTemplate:
    """The spec and scheduling requirements that the pods of one role share."""

    spec: Object
    identity: PodIdentity
    devices: ResolvedDevices
    requirements: PodRequirements
    """The requirements without the filters that depend on volumes or on other pods."""

    @cached_property
    def usage(self) -> Usage:
        """The usage of one pod."""
        requirements = self.requirements
        device_requests = tuple(request for request in requirements.device_requests if request.count != 0)
        return Usage(dict(requirements.amounts), tuple(requirements.ports), (self.identity,), device_requests)

    def with_request(self, resource: str, amount: int) -> PodTemplate:
        amounts = ((resource, amount), *self.requirements.amounts)
        return replace(self, requirements=replace(self.requirements, amounts=amounts))


@dataclass(frozen=True)
class JobPods:
    """Builds the pod template of each role. A malformed job template raises on access to any of them."""

    job: TrainingJob
    objects: ClusterObjects
    admitted_spec: Object | None = None
    """The worker's pod spec after admission, if a dry run has returned it."""

    @property
    def spec(self) -> Object:
        return self.admitted_spec or self.job.spec.template["spec"]

    @cached_property
    def trainer(self) -> Object:
        """The training container. It is found by name, because a webhook may insert a container before it."""
        declared = get_trainer(self.job)
        return next(
            (entry for entry in self.spec["containers"] if entry["name"] == declared["name"]), declared
        )

    @cached_property
    def gpu_count(self) -> int:
        return count_container_gpus(self.trainer, self.spec, self.job.namespace, self.objects)

    @property
    def processes_per_worker(self) -> int:
        return self.job.spec.processes_per_worker or self.gpu_count or 1

    @cached_property
    def cpu_share(self) -> float:
        """The CPU limit of each training process, in cores and at most 1. A request does not throttle."""
        limit = get_container_limits(self.trainer).get("cpu", 0)
        return min(limit / 1000 / self.processes_per_worker, 1.0) if limit > 0 else 1.0

    @cached_property
    def worker(self) -> PodTemplate:
        return self._build_template("worker", self.spec)

    @cached_property
    def server(self) -> PodTemplate:
        return self._build_helper_template("server")

    def build_worker_with_engine(self, core_count: int) -> PodTemplate:
        """Return the worker with a NIC engine of `core_count` cores as a sidecar; 0 means no engine."""
        if not core_count:
            return self.worker
        engine = {"restartPolicy": "Always", "resources": get_engine_resources(self.job, core_count)}
        spec = self.spec | {"initContainers": [*(self.spec.get("initContainers") or ()), engine]}
        return self._build_template("worker", spec).with_request(labels.NIC_OFFLOAD_CORES, core_count)

    def build_aggregator(self, memory_bytes: int) -> PodTemplate:
        return self._build_helper_template("aggregator").with_request(labels.AGGREGATOR_MEMORY, memory_bytes)

    def compute_plan_usage(self, plan: Plan) -> dict[str, Usage]:
        """Return the usage of all pods of `plan`, by node name."""
        usages: dict[str, list[Usage]] = defaultdict(list)
        worker = self.build_worker_with_engine(plan.engine_cores)
        for node, count in Counter(member.node for member in plan.workers).items():
            usages[node] += [worker.usage] * count
        if shared_requests := worker.requirements.shared_device_requests:
            usages[plan.workers[0].node].append(Usage({}, device_requests=shared_requests))
        for server in plan.servers:
            usages[server.node].append(self.server.usage)
        for aggregator in plan.aggregators:
            usages[aggregator.node].append(self.build_aggregator(aggregator.memory).usage)
        return {node: sum_usages(node_usages) for node, node_usages in usages.items()}

    def _build_helper_template(self, role: Role) -> PodTemplate:
        containers = [{"resources": get_server_resources(self.job)}]
        overrides = {"containers": containers, "initContainers": [], "resources": {}, "resourceClaims": []}
        return self._build_template(role, self.spec | overrides)

    def _build_template(self, role: Role, spec: Object) -> PodTemplate:
        job = self.job
        ports = frozenset(get_host_ports(spec))
        if spec.get("hostNetwork"):
            ports |= set(map(HostPort, range(job.spec.port, get_progress_port(job.spec.port) + 1)))
        pod_labels = ((job.spec.template.get("metadata") or {}).get("labels") or {}) | {
            labels.JOB: job.name,
            labels.JOB_UID: job.metadata.uid or "",
            labels.ROLE: role,
            labels.ATTEMPT: str(job.status.attempt),
        }
        identity = PodIdentity.from_pod(job.namespace, {"labels": pod_labels}, spec)
        has_node_anti_affinity = any(
            term.topology_key == HOSTNAME_LABEL
            and term.matches(identity, self.objects.get_all(NAMESPACE_KIND))
            for term in identity.anti_affinity
        )
        devices = resolve_devices(spec, job.namespace, self.objects)
        amounts = sorted(compute_pod_requests(spec).items(), key=lambda item: ("/" not in item[0], item[0]))
        requirements = PodRequirements(
            tuple(amounts),
            ports,
            NodeConstraints.from_pod_spec(spec),
            is_one_per_node=bool(ports) or has_node_anti_affinity,
            device_requests=tuple(devices.pod_requests),
            shared_device_requests=tuple(devices.shared_requests),
            node_filters=tuple(devices.node_filters),
        )
        return PodTemplate(spec, identity, devices, requirements)
