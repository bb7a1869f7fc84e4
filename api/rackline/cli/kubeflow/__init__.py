"""Converts Kubeflow PyTorchJobs and TrainJobs to TrainingJobs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rackline.cli.kubeflow import pytorch_job, train_job
from rackline.cli.kubeflow.builder import JobBuilder, find_foreign_label_warnings
from rackline.spec.base import Object
from rackline.spec.loading import InputError

_JOB_KINDS = ("PyTorchJob", "TrainJob")


@dataclass(frozen=True)
class Conversion:
    document: Object
    warnings: Sequence[str]
    """The fields that were dropped, and the changes in behavior."""


def convert_documents(files: Mapping[str, Sequence[Object]]) -> Iterator[Conversion]:
    """Convert the jobs in `files` (documents by file name), each merged with the runtime that it names.

    Other objects are yielded unchanged. Raises `InputError` if there is no job, or a job is invalid.
    """
    documents = [document for documents in files.values() for document in documents]
    if not any(document.get("kind") in _JOB_KINDS for document in documents):
        kinds = ", ".join(sorted({str(document.get("kind"))[:40] for document in documents})[:5])
        raise InputError(f"{', '.join(files)}: no PyTorchJob or TrainJob; found {kinds or 'nothing'}")
    runtimes = [document for document in documents if document.get("kind") in train_job.RUNTIME_KINDS]
    for file, contents in files.items():
        for document in contents:
            if document.get("kind") not in train_job.RUNTIME_KINDS:
                yield _convert_document(document, f"{file}: {_describe_object(document)}", runtimes)


def _convert_document(document: Object, source: str, runtimes: Sequence[Object]) -> Conversion:
    builder = JobBuilder(source)
    match document.get("kind"):
        case "PyTorchJob":
            pytorch_job.read_job(document, builder)
        case "TrainJob":
            train_job.read_job(document, runtimes, builder)
        case _:
            warnings = list(find_foreign_label_warnings(document))
            if "kubeflow.org/" in str(document.get("apiVersion")):
                warnings.append("Rackline has no equivalent of this kind; it is printed unchanged")
            return Conversion(document, [f"{source}: {warning}" for warning in warnings])
    manifest = builder.build()
    return Conversion(manifest, [f"{source}: {warning}" for warning in builder.warnings])


def _describe_object(document: Object) -> str:
    match document:
        case {"metadata": {"name": str(name)} | {"generateName": str(name)}}:
            return f"{document.get('kind')} {name}"
    return str(document.get("kind"))
