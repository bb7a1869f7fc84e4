"""Reads a trainer.kubeflow.org/v1alpha1 TrainJob, and merges it with its runtime as Kubeflow Trainer does."""

import copy
import functools
import re
from collections.abc import Iterator, Sequence

from pydantic import ConfigDict, Field

from rackline.cli.kubeflow.builder import JobBuilder
from rackline.cli.kubeflow.fields import Metadata, PartialModel, Resource, merge_patch
from rackline.spec.base import Model, Object
from rackline.spec.loading import validate_model

RUNTIME_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")

_TRAINER_NAME = "node"
"""The name of the training container, and by convention that of its Job."""
_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
_DEFAULT_CONTROLLER = "trainer.kubeflow.org/trainjob-controller"
_TRAINER_PORT = 29500
_DEFAULT_RUNTIME = "torch-distributed"
_DEFAULT_POD = {"spec": {"containers": [{"name": _TRAINER_NAME}]}}
_DEFAULT_JOBS = [{"name": _TRAINER_NAME, "template": {"spec": {"template": _DEFAULT_POD}}}]


class JobSpec(PartialModel):
    template: Object = Field(default_factory=dict)
    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None
    pod_failure_policy: Object | None = None


class JobTemplate(PartialModel):
    metadata: Metadata = Metadata()
    spec: JobSpec = JobSpec()


class ReplicatedJob(PartialModel):
    name: str
    replicas: int = 1
    template: JobTemplate = JobTemplate()

    @property
    def is_trainer(self) -> bool:
        return (self.template.metadata.labels or {}).get(
            _STEP_LABEL
        ) == "trainer" or self.name == _TRAINER_NAME


class JobSetFailurePolicy(PartialModel):
    max_restarts: int | None = None


class JobSetSpec(PartialModel):
    replicated_jobs: list[ReplicatedJob] = Field(default_factory=list)
    failure_policy: JobSetFailurePolicy = JobSetFailurePolicy()
    ttl_seconds_after_finished: int | None = None


class JobSet(PartialModel):
    metadata: Metadata = Metadata()
    spec: JobSetSpec = JobSetSpec()


class TorchPolicy(PartialModel):
    num_proc_per_node: int | str | None = None


class MlPolicy(PartialModel):
    num_nodes: int = 1
    torch: TorchPolicy | None = None
    mpi: Object | None = None


class RuntimeSpec(PartialModel):
    ml_policy: MlPolicy = MlPolicy()
    template: JobSet = JobSet()


class Runtime(Resource):
    spec: RuntimeSpec


class RuntimeRef(PartialModel):
    name: str
    kind: str = RUNTIME_KINDS[0]
    api_group: str | None = None


class Trainer(PartialModel):
    image: str | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[Object] | None = None
    resources_per_node: Object | None = None
    num_nodes: int | None = None
    num_proc_per_node: int | str | None = None


class Override(Model):
    """A pod override. The undeclared fields are the patch."""

    model_config = ConfigDict(extra="allow")

    target_jobs: list[dict[str, str]]


class RuntimePatch(PartialModel):
    manager: str | None = None
    time: str | None = None
    training_runtime_spec: RuntimeSpec = RuntimeSpec()


class Spec(PartialModel):
    runtime_ref: RuntimeRef
    trainer: Trainer = Trainer()
    suspend: bool | None = None
    active_deadline_seconds: int | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    managed_by: str = _DEFAULT_CONTROLLER
    # Each of three Kubeflow Trainer releases has its own field for overriding the runtime's pods.
    pod_spec_overrides: list[Override] = Field(default_factory=list)
    pod_template_overrides: list[Override] = Field(default_factory=list)
    runtime_patches: list[RuntimePatch] = Field(default_factory=list)


class TrainJob(Resource):
    spec: Spec


def read_job(document: Object, runtimes: Sequence[Object], builder: JobBuilder) -> None:
    """Apply the TrainJob `document` and its entry in `runtimes` to `builder`. Raises `InputError`."""
    job = validate_model(TrainJob, document, builder.source)
    builder.warn_about_unmapped_fields(job)
    if job.spec.managed_by != _DEFAULT_CONTROLLER:
        builder.warnings.append(
            "spec.managedBy is left out: the job runs in the cluster that it is applied to"
        )
    runtime = _find_runtime(job, runtimes, builder)
    job_set, trainer = runtime.template, job.spec.trainer
    trainer_job = _find_trainer_job(runtime, builder)
    builder.metadata = _merge_metadata(job, job_set, trainer_job)
    builder.spec["workers"] = (trainer.num_nodes or runtime.ml_policy.num_nodes) * trainer_job.replicas
    _read_template(job.spec, trainer_job, builder)
    builder.replace_first_host(f"{trainer_job.name}-0-0", rf"{re.escape(trainer_job.name)}-\d+-\d+")
    torch = runtime.ml_policy.torch
    builder.set_process_count(trainer.num_proc_per_node or (torch.num_proc_per_node if torch else 1))
    builder.set_port(_TRAINER_PORT)

    limits = (job_set.spec.failure_policy.max_restarts, trainer_job.template.spec.backoff_limit)
    builder.spec |= {
        "suspend": job.spec.suspend or None,
        "maxRestarts": max((limit for limit in limits if limit is not None), default=None),
        "failurePolicy": trainer_job.template.spec.pod_failure_policy,
        "activeDeadlineSeconds": job.spec.active_deadline_seconds
        or trainer_job.template.spec.active_deadline_seconds,
        "ttlSecondsAfterFinished": job_set.spec.ttl_seconds_after_finished,
    }


def _find_runtime(job: TrainJob, documents: Sequence[Object], builder: JobBuilder) -> RuntimeSpec:
    reference = job.spec.runtime_ref
    for document in documents:
        header = validate_model(Resource, document, f"{builder.source}: a {document['kind']}")
        is_in_other_namespace = header.metadata.namespace not in (
            None,
            job.metadata.namespace or header.metadata.namespace,
        )
        if (header.kind, header.metadata.name) == (
            reference.kind,
            reference.name,
        ) and not is_in_other_namespace:
            runtime = validate_model(Runtime, document, f"{builder.source}: its runtime").spec
            builder.warn_about_unmapped_fields(runtime, "the runtime's spec.")
            return runtime
    hint = f"save `kubectl get {reference.kind.lower()} {reference.name} -o yaml` and name that file too"
    if reference.name != _DEFAULT_RUNTIME or not job.spec.trainer.image:
        raise builder.build_error(
            "spec.runtimeRef", f"{reference.kind} {reference.name} is not in the input; {hint}"
        )
    builder.warnings.append(
        f"{_DEFAULT_RUNTIME} is assumed to be as Kubeflow ships it; if it was changed, {hint}"
    )
    default_spec = {"mlPolicy": {"torch": {}}, "template": {"spec": {"replicatedJobs": _DEFAULT_JOBS}}}
    return RuntimeSpec.model_validate(default_spec)


def _find_trainer_job(runtime: RuntimeSpec, builder: JobBuilder) -> ReplicatedJob:
    if runtime.ml_policy.mpi is not None:
        raise builder.build_error(
            "spec.runtimeRef", "names an MPI runtime; Rackline starts PyTorch processes only"
        )
    jobs = runtime.template.spec.replicated_jobs
    trainer_job = next((job for job in jobs if job.is_trainer), None)
    if trainer_job is None:
        raise builder.build_error(
            "spec.runtimeRef", f"its runtime has no replicated job with {_STEP_LABEL}: trainer"
        )
    builder.warnings += [
        f"the runtime's job {job.name} is left out: run it first as a Job, or as an init container"
        for job in jobs
        if job is not trainer_job
    ]
    return trainer_job


def _merge_metadata(job: TrainJob, job_set: JobSet, trainer_job: ReplicatedJob) -> Object:
    """Merge the metadata of the TrainJob, its JobSet and its Job, all of which the TrainingJob replaces."""
    layers = [job_set.metadata, trainer_job.template.metadata]
    for patch in job.spec.runtime_patches:
        patched = patch.training_runtime_spec.template
        layers.append(patched.metadata)
        layers += [
            patched_job.template.metadata
            for patched_job in patched.spec.replicated_jobs
            if patched_job.name == trainer_job.name
        ]
    layers += [Metadata(labels=job.spec.labels, annotations=job.spec.annotations), job.metadata]
    metadata: Object = functools.reduce(merge_patch, (layer.to_object_meta() for layer in layers))
    metadata.get("labels", {}).pop(_STEP_LABEL, None)
    return {key: metadata[key] for key in job.metadata.to_object_meta() | metadata if metadata[key]}


def _read_template(spec: Spec, trainer_job: ReplicatedJob, builder: JobBuilder) -> None:
    container = spec.trainer.model_dump(include={"image", "command", "args", "env"}, exclude_none=True)
    if spec.trainer.resources_per_node:
        container["resources"] = spec.trainer.resources_per_node
    patches = [
        *_list_template_patches(spec, trainer_job.name),
        {"spec": {"containers": [{"name": _TRAINER_NAME, **container}]}},
    ]
    template = copy.deepcopy(functools.reduce(merge_patch, patches, trainer_job.template.spec.template))
    builder.check_template(template, "its merged pod template")
    builder.set_template(template, _TRAINER_NAME)


def _list_template_patches(spec: Spec, job_name: str) -> Iterator[Object]:
    yield from ({"spec": changes} for changes in _select_overrides(job_name, spec.pod_spec_overrides))
    yield from _select_overrides(job_name, spec.pod_template_overrides)
    for patch in spec.runtime_patches:
        for job in patch.training_runtime_spec.template.spec.replicated_jobs:
            if job.name == job_name:
                yield job.template.spec.template


def _select_overrides(job_name: str, overrides: Sequence[Override]) -> Iterator[Object]:
    for override in overrides:
        if {"name": job_name} in override.target_jobs:
            yield override.model_extra or {}
