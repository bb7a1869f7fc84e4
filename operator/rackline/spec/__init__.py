"""The TrainingJob resource. The CRD and docs/trainingjob.md are generated from these models."""

from rackline.spec.base import API_VERSION, GROUP, KIND, PLURAL, VERSION, Model, Object
lazy from rackline.spec.job import MAX_WORKERS, Metadata, Spec, TrainingJob
lazy from rackline.spec.status import Status

__all__ = [
    "API_VERSION",
    "GROUP",
    "KIND",
    "MAX_WORKERS",
    "PLURAL",
    "VERSION",
    "Metadata",
    "Model",
    "Object",
    "Spec",
    "Status",
    "TrainingJob",
]
