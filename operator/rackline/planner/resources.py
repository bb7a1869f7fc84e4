"""GPU counts, and the resources of the containers that Rackline adds. The pod builder uses these too."""

import math
import re

from rackline.plan import Plan
from rackline.plan.model import Role
from rackline.planner.amounts import Amounts, get_container_limits, get_container_requests
from rackline.spec import Object, TrainingJob

HELPER_BASE_MEMORY = 512 * 2**20
"""Bytes for Python and torch, excluding gradients."""
HELPER_GRADIENT_COPIES = 3

# NICs are registered under nvidia.com/ with arbitrary names, so only known GPU product names count.
_NVIDIA_MODEL_PATTERN = (
    r"a(2|10g?|16|30|40|[18]00|\d000)|h(20|[128]00)|l(4|20|40s?)|t4|v100s?|p(4|40|100)|k80|m60|b[123]00"
    r"|g[hb][23]00|g[abhpv]\d{3}[a-z]*|(ad|tu)\d{3}[a-z]*|(rtx|gtx|tesla|geforce|quadro|titan)[a-z0-9]*"
)
_GPU_RESOURCE_PATTERN = re.compile(
    rf"nvidia\.com/(p?gpu|mig-.+|(gpu[-_.])?({_NVIDIA_MODEL_PATTERN})([-_.].+)?)"
    r"|amd\.com/(mi\d{2,3}[a-z]?|[cdqs]px_nps\d)"
    r"|.+/gpu|gpu\.intel\.com/(i915|xe)|habana\.ai/gaudi|volcano\.sh/vgpu-number|aliyun\.com/gpu-count",
    re.IGNORECASE,
)
_GPU_PERCENTAGE_RESOURCES = ("koordinator.sh/gpu", "koordinator.sh/gpu-core", "tencent.com/vcuda-core")
"""Resources of which 100 units are one GPU."""
_GPU_FRACTION_PATTERN = re.compile(
    r"nvidia\.com/.+\.shared|gpu\.intel\.com/(millicores|memory\.max|tiles)|k8s\.amazonaws\.com/vgpu"
    rf"|.+/(.*gpu|vcuda|{_NVIDIA_MODEL_PATTERN})[-_.]?(mem|core|percent|share).*",
    re.IGNORECASE,
)
"""Matches the resources for a GPU's memory, cores or time slices, whose amounts are not device counts."""


def count_requested_gpus(requests: Amounts) -> int:
    """Return the number of GPUs in one container's `requests`. Fractions of a GPU alone count as one."""
    fractions = {
        name for name, amount in requests.items() if amount and _GPU_FRACTION_PATTERN.fullmatch(name)
    }
    whole_count = sum(
        amount
        for name, amount in requests.items()
        if _GPU_RESOURCE_PATTERN.fullmatch(name)
        and name not in fractions
        and name not in _GPU_PERCENTAGE_RESOURCES
    )
    percentage = max(requests.get(name, 0) for name in _GPU_PERCENTAGE_RESOURCES)
    return whole_count or math.ceil(percentage / 100) or min(len(fractions), 1)


def count_gpus(job: TrainingJob) -> int:
    """Return the number of GPUs that the training container requests as extended resources."""
    return count_requested_gpus(get_container_requests(get_trainer(job)))


def get_processes_per_worker(job: TrainingJob) -> int:
    """Return the process count that the manifest alone implies. A Plan's count also includes DRA claims."""
    return job.spec.processes_per_worker or count_gpus(job) or 1


def get_trainer(job: TrainingJob) -> Object:
    """Return the template's training container."""
    container: Object = job.spec.template["spec"]["containers"][0]
    return container


def get_role_resources(job: TrainingJob, role: Role, plan: Plan | None = None) -> Object:
    """Return the `resources` of the container of a server, an aggregator or (given `plan`) an engine."""
    if plan and role == "engine":
        return get_engine_resources(job, plan.engine_cores)
    return get_server_resources(job)


def get_server_resources(job: TrainingJob) -> Object:
    """Return the `resources` of a parameter server or an aggregator."""
    if configured := job.spec.sync.server_resources:
        return {key: value for key, value in configured.to_object().items() if value}
    millicores = min(1000, get_container_requests(get_trainer(job)).get("cpu") or 1000)
    return _build_helper_resources(job, millicores, {})


def get_engine_resources(job: TrainingJob, core_count: int) -> Object:
    """Return the `resources` of a NIC engine with `core_count` cores."""
    return _build_helper_resources(job, core_count * 1000, {"cpu": core_count * 1000})


def _build_helper_resources(job: TrainingJob, millicores: int, limit_overrides: Amounts) -> Object:
    """Return a helper container's `resources`, with the trainer's limits and `limit_overrides`.

    A quota may require limits, and a helper never needs more than a trainer.
    """
    trainer_limits = get_container_limits(get_trainer(job))
    limits: Amounts = {name: trainer_limits[name] for name in ("cpu", "memory") if name in trainer_limits}
    limits |= limit_overrides
    memory = HELPER_BASE_MEMORY + HELPER_GRADIENT_COPIES * (job.spec.sync.gradient_bytes or 0)
    requests = {"cpu": millicores, "memory": min(memory, limits.get("memory", memory))}
    return {
        key: {name: f"{amount}m" if name == "cpu" else str(amount) for name, amount in amounts.items()}
        for key, amounts in (("requests", requests), ("limits", limits))
        if amounts
    }
