"""Reads a kubeflow.org/v1 PyTorchJob."""

from typing import Any, Literal

from pydantic import Field, model_validator

from rackline.cli.kubeflow.builder import JobBuilder
from rackline.cli.kubeflow.fields import PartialModel, Resource, find_differences
from rackline.spec.base import Object
from rackline.spec.loading import validate_model

_CONTAINER_NAME = "pytorch"
_PORT_NAME = "pytorchjob-port"
_DEFAULT_PORT = 23456


class Replicas(PartialModel):
    replicas: int = Field(default=1, ge=0)
    restart_policy: Literal["Always", "OnFailure", "Never", "ExitCode"] = "OnFailure"
    template: Object


class ReplicaSpecs(PartialModel):
    """The Master and Worker replicas."""

    master: Replicas | None = Field(None, alias="Master")
    worker: Replicas | None = Field(None, alias="Worker")

    @model_validator(mode="before")
    @classmethod
    def _normalize_roles(cls, data: Any) -> Any:
        """Accept a role in any letter case and reject an unknown one, as Kubeflow does."""
        if not isinstance(data, dict):
            return data
        replicas_by_role = {role.capitalize(): replicas for role, replicas in data.items()}
        if len(replicas_by_role) < len(data) or replicas_by_role.keys() - {"Master", "Worker"}:
            raise ValueError(f"expected at most one Master and one Worker, found {list(data)!r:.80}")
        return replicas_by_role


class SchedulingPolicy(PartialModel):
    min_available: int | None = None
    queue: str | None = None
    priority_class: str | None = None


class RunPolicy(PartialModel):
    clean_pod_policy: Literal["All", "Running", "None"] | None = None
    ttl_seconds_after_finished: int | None = None
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None
    suspend: bool | None = None
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()


class ElasticPolicy(PartialModel):
    min_replicas: int | None = None
    max_replicas: int | None = None
    max_restarts: int | None = None
    n_proc_per_node: int | None = None


class Spec(PartialModel):
    pytorch_replica_specs: ReplicaSpecs
    run_policy: RunPolicy = RunPolicy()
    elastic_policy: ElasticPolicy | None = None
    nproc_per_node: int | str | None = None


class PyTorchJob(Resource):
    spec: Spec


def read_job(document: Object, builder: JobBuilder) -> None:
    """Apply the PyTorchJob `document` to `builder`. Raises `InputError` if it is invalid."""
    job = validate_model(PyTorchJob, document, builder.source)
    builder.metadata = job.metadata.to_object_meta()
    builder.warn_about_unmapped_fields(job)
    replicas = _read_replicas(job.spec.pytorch_replica_specs, builder)
    elastic = job.spec.elastic_policy or ElasticPolicy()
    if elastic.min_replicas and elastic.min_replicas < builder.spec["workers"]:
        builder.spec["minWorkers"] = elastic.min_replicas
    if elastic.max_replicas and elastic.max_replicas > builder.spec["workers"]:
        builder.warnings.append(
            f"the job grows to at most {builder.spec['workers']} workers; for maxReplicas, raise workers to "
            f"{elastic.max_replicas}, which `kubectl scale` can do while it runs"
        )
    first_role = "master" if job.spec.pytorch_replica_specs.master else "worker"
    builder.replace_first_host(f"{first_role}-0", r"(?:master|worker)-\d+")
    builder.set_process_count(job.spec.nproc_per_node or elastic.n_proc_per_node)
    if job.spec.pytorch_replica_specs.master and str(job.spec.nproc_per_node).isdecimal():
        pod_count = builder.spec["workers"]
        builder.warn_about_changed_variable(
            "WORLD_SIZE", pod_count * int(str(job.spec.nproc_per_node)), pod_count
        )
    ports = {entry.get("name"): entry["containerPort"] for entry in builder.trainer.get("ports") or ()}
    builder.set_port(ports.get(_PORT_NAME, _DEFAULT_PORT))
    _read_restarts(replicas, job.spec.run_policy.backoff_limit, elastic.max_restarts, builder)
    _read_run_policy(job.spec.run_policy, builder)
    _read_scheduling(job.spec.run_policy.scheduling_policy, builder)


def _read_replicas(specs: ReplicaSpecs, builder: JobBuilder) -> Replicas:
    """Set the worker count and the one template that all workers share. The Worker's takes precedence."""
    roles = {"Master": specs.master, "Worker": specs.worker}
    replicas_by_role = {role: replicas for role, replicas in roles.items() if replicas and replicas.replicas}
    if not replicas_by_role:
        raise builder.build_error(
            "spec.pytorchReplicaSpecs", "needs a Master or a Worker with at least one replica"
        )
    for role, replicas in replicas_by_role.items():
        builder.check_template(replicas.template, f"spec.pytorchReplicaSpecs.{role}.template")
    first, selected = next(iter(replicas_by_role.values())), next(reversed(replicas_by_role.values()))
    paths = list(find_differences(first.template, selected.template, "template"))
    if first.restart_policy != selected.restart_policy:
        paths.append("restartPolicy")
    builder.warnings += [f"Master and Worker differ in {path}; every pod gets the Worker's" for path in paths]
    builder.spec["workers"] = sum(replicas.replicas for replicas in replicas_by_role.values())
    builder.set_template(selected.template, _CONTAINER_NAME)
    return selected


def _read_restarts(
    replicas: Replicas, backoff_limit: int | None, elastic_limit: int | None, builder: JobBuilder
) -> None:
    if replicas.restart_policy == "Never":
        builder.spec["maxRestarts"] = elastic_limit or 0
        return
    limits = [limit for limit in (backoff_limit, elastic_limit) if limit is not None]
    builder.spec["maxRestarts"] = max(limits, default=None)
    if backoff_limit is None:
        builder.warnings.append(
            "with no backoffLimit, Kubeflow restarts pods indefinitely; Rackline stops at maxRestarts"
        )
    if replicas.restart_policy == "ExitCode":
        permanent_exit_codes = {"operator": "In", "values": list(range(1, 128))}
        builder.spec["failurePolicy"] = {
            "rules": [{"action": "FailJob", "onExitCodes": permanent_exit_codes}]
        }


def _read_run_policy(policy: RunPolicy, builder: JobBuilder) -> None:
    builder.spec["suspend"] = policy.suspend or None
    builder.spec["activeDeadlineSeconds"] = policy.active_deadline_seconds
    builder.spec["ttlSecondsAfterFinished"] = policy.ttl_seconds_after_finished
    if policy.clean_pod_policy == "None":
        builder.warnings.append(
            "cleanPodPolicy is now Running: finished pods are kept, and any others are stopped"
        )
    else:
        builder.spec["cleanPodPolicy"] = policy.clean_pod_policy


def _read_scheduling(policy: SchedulingPolicy, builder: JobBuilder) -> None:
    if policy.queue:
        builder.spec["placement"] = {"delegate": "volcano", "queue": policy.queue}
    if policy.priority_class:
        pod = builder.spec["template"]["spec"]
        if pod.setdefault("priorityClassName", policy.priority_class) != policy.priority_class:
            builder.warnings.append(
                "schedulingPolicy.priorityClass is left out: the template's own class applies"
            )
    if policy.min_available not in (None, builder.spec["workers"]):
        builder.warnings.append(
            "schedulingPolicy.minAvailable is left out: all workers start together or not at all"
        )
